"""Saves the plain data in an algorithm's attributes: numbers, text, arrays, tensors and generators."""

import base64
import io
import json
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.algos.attributes import ROOT, attributes_of, is_helper, packages_of, walk
from hpcrl.algos.registry import Registrable, StateRegistry
from hpcrl.comm.collective import Collective
from hpcrl.core.errors import RunError
from hpcrl.core.values import decoded, encoded, fingerprint, is_data
from hpcrl.envs import Arrays

MAX_BYTES = 256 << 20  # of one rank's data, as it is stored
_PREFIX = "attributes/rank"  # with a rank's number, the name of its array in a checkpoint
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LATE = "it was made after prepare()"


class PlainState:
    """The plain data that an algorithm and its helpers have changed since `prepare`, on one rank.

    What has not changed is left out, so that a value which `prepare` takes from the config follows
    `resume --set`. Each rank saves its own data, and gets it back.
    """

    def __init__(
        self, algorithm: Any, registry: StateRegistry, ranks: Collective, device: torch.device
    ) -> None:
        self._algorithm = algorithm
        self._registry = registry
        self._ranks = ranks
        self._device = device
        helpers = {path: value for path, value in walk(algorithm).items() if is_helper(value)}
        self._holders = {ROOT: algorithm} | helpers
        registered = registry.held_ids()
        self._as_prepared = {
            (path, name): fingerprint(value, registered)
            for path, holder in self._holders.items()
            for name, value in attributes_of(holder).items()
        }

    def gather(self) -> Arrays:
        """Returns all ranks' data. Raises RunError if a restart could not bring some state back."""
        registered = self._registry.held_ids()
        self._require_known_objects(registered)
        changed = {path: values for path in self._holders if (values := self._changed(path, registered))}
        parts = self._ranks.gather(_to_bytes(changed) if changed else b"", bytes)
        if not any(parts):
            return {}
        return {f"{_PREFIX}{rank}": np.frombuffer(part or b"{}", np.uint8) for rank, part in enumerate(parts)}

    def _require_known_objects(self, registered: set[int]) -> None:
        known = registered | set(map(id, self._holders.values()))
        for path, value in walk(self._algorithm).items():
            if id(value) not in known and _has_state(value):
                raise _refusal(path, _LATE, "Make it in prepare(), and change it in place")

    def _changed(self, path: str, registered: set[int]) -> dict[str, Any]:
        changed = {}
        added = []
        for name, value in attributes_of(self._holders[path]).items():
            before = self._as_prepared.get((path, name))
            if _is_scratch(value) or before == fingerprint(value, registered):
                continue
            if is_data(value) and id(value) not in registered:
                _require_plain(value, f"{path}.{name}", registered)
                changed[name] = encoded(value)
            elif before is None:
                added.append(name)
            elif _has_state(value) or id(value) in registered:
                raise _refusal(f"{path}.{name}", "it was set to another object", "Keep an index instead")
        if changed and added:  # the data may be a flag which says that the object exists
            fix = "Make it in prepare(), or set it to None there and make it whenever it is None"
            raise _refusal(f"{path}.{added[0]}", _LATE, fix)
        return changed

    def restore(self, arrays: Arrays) -> None:
        """Restores `gather`. A rank that the checkpoint lacks takes rank 0's data, less its generators."""
        own = arrays.get(f"{_PREFIX}{self._ranks.rank}")
        saved = arrays.get(f"{_PREFIX}0") if own is None else own
        if saved is None:
            return
        for path, values in json.loads(saved.tobytes(), object_hook=_array_from_json).items():
            if path not in self._holders:  # the code has changed, and has no such helper now
                continue
            for name, form in values.items():
                value = decoded(form, self._device)
                if own is not None or not isinstance(value, _GENERATORS):
                    _assign(self._holders[path], name, value)


def _refusal(path: str, cause: str, fix: str) -> RunError:
    return RunError(
        f"A restart could not bring back the algorithm's {path}, because {cause}. {fix}. If it may start "
        f'anew, give the class the line: unsaved = ("{path.split(".")[1]}",)'
    )


def _has_state(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return bool(value.state_dict())
    return isinstance(value, Registrable) or is_helper(value)


def _is_scratch(value: Any) -> bool:
    """Returns whether the value is a batch, a distribution or the settings, which each update has anew."""
    is_hpcrls = "hpcrl" in packages_of(value) and not isinstance(value, Registrable)
    return is_hpcrls or isinstance(value, torch.distributions.Distribution)


def _require_plain(value: Any, path: str, registered: set[int]) -> None:
    """Raises RunError unless the value would come back as it is. A named tuple would lose its names."""
    has_objects = isinstance(value, np.ndarray) and value.dtype.hasobject
    if not is_data(value) or id(value) in registered or has_objects or hasattr(value, "_fields"):
        cause = f"it has changed and holds a {type(value).__name__}"
        raise _refusal(path, cause, "Keep only numbers, text, arrays and tensors in it")
    if isinstance(value, list | tuple | set | deque | dict):
        for item in value.items() if isinstance(value, dict) else value:
            _require_plain(item, path, registered)


def _to_bytes(changed: dict[str, dict[str, Any]]) -> bytes:
    data = json.dumps(changed, default=_array_to_json, sort_keys=True).encode()
    if len(data) > MAX_BYTES:
        forms = {f"{path}.{name}": form for path in changed for name, form in changed[path].items()}
        largest = max(forms, key=lambda path: len(json.dumps(forms[path], default=_array_to_json)))
        cause = f"the attributes take over {MAX_BYTES >> 20} MiB"
        raise _refusal(largest, cause, "Keep steps in trainer.make_replay(), and register large tensors")
    return data


def _array_to_json(array: np.ndarray) -> dict[str, str]:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return {".npy": base64.b64encode(file.getvalue()).decode()}


def _array_from_json(fields: dict[str, Any]) -> Any:
    if ".npy" not in fields:
        return fields
    return np.load(io.BytesIO(base64.b64decode(fields[".npy"])), allow_pickle=False)


@torch.no_grad()
def _assign(holder: Any, name: str, value: Any) -> None:
    """Gives an attribute the value, in place if it can, because other objects may share the present one."""
    present: Any = attributes_of(holder).get(name)
    if _can_take(present, value):
        present[...] = value
    elif isinstance(present, np.random.Generator) and isinstance(value, np.random.Generator):
        present.bit_generator.state = value.bit_generator.state
    elif isinstance(present, dict) and isinstance(value, dict):  # which also keeps a defaultdict's factory
        present.clear()
        for key, item in value.items():
            present[key] = item
    elif isinstance(present, list) and isinstance(value, list):
        present[:] = value
    else:
        object.__setattr__(holder, name, value)  # as a frozen dataclass refuses setattr()


def _can_take(present: Any, value: Any) -> bool:
    """Returns whether an array or tensor can be overwritten by another."""
    if not (isinstance(present, Tensor | np.ndarray) and isinstance(value, type(present))):
        return False
    return (present.shape, present.dtype) == (value.shape, value.dtype)
