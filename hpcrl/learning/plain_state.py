"""Saves what an algorithm changes in its attributes, beyond the weights and optimisers of the registry.

`prepare` builds the same objects at every start, so each is known by its path. A checkpoint holds the new
contents of those that have changed, and they are refilled in place. Objects that were shared thus stay so.
"""

import base64
import hashlib
import io
import json
from typing import Any

import numpy as np
import torch

from hpcrl.comm.collective import Collective
from hpcrl.core.errors import RunError
from hpcrl.envs import Arrays
from hpcrl.learning.attributes import ROOT, walk
from hpcrl.learning.contents import VALUE, Contents, Form, Unsavable, is_generator
from hpcrl.learning.registry import StateRegistry

MAX_BYTES = 256 << 20  # of one rank's data, as it is stored
_PREFIX = "attributes/rank"  # with a rank's number, the name of its array in a checkpoint


class PlainState:
    """What one rank's algorithm has changed since `prepare`. Each rank saves its own, and gets it back.

    What has not changed is left out, so that a value which `prepare` takes from the config follows
    `resume --set`.
    """

    def __init__(
        self, algorithm: Any, registry: StateRegistry, ranks: Collective, device: torch.device
    ) -> None:
        self._ranks = ranks
        self._objects = {ROOT: algorithm} | walk(algorithm)
        self._contents = Contents(self._objects, registry.tensor_ids(), device)
        self._digests = {path: _digests(self._contents.read(path)) for path in self._objects}
        # Of the containers and helpers, so that `restore` can undo changes. Arrays would cost memory.
        self._as_prepared = {path: self._contents.read(path, arrays=False) for path in self._objects}

    def gather(self, *, all_arrays: bool = False) -> Arrays:
        """Returns all ranks' data. Raises RunError if a restart could not bring some state back.

        With `all_arrays`, it can also be loaded into an algorithm that has changed other arrays.
        """
        changed = {path: parts for path in self._objects if (parts := self._changed(path, all_arrays))}
        shards = self._ranks.gather(_to_bytes(changed) if changed else b"", bytes)
        if not any(shards):
            return {}
        return {
            f"{_PREFIX}{rank}": np.frombuffer(data or b"{}", np.uint8) for rank, data in enumerate(shards)
        }

    def _changed(self, path: str, all_arrays: bool) -> dict[str, Form]:
        parts = self._contents.read(path)
        if all_arrays and VALUE in parts:
            return parts
        before = self._digests[path]
        now = _digests(parts)
        changed = {name: form for name, form in parts.items() if now[name] != before.get(name)}
        changed |= dict.fromkeys(before.keys() - parts.keys(), Contents.DELETED)
        saved = {name: form for name, form in changed.items() if not isinstance(form, Unsavable)}
        for name, form in changed.items():
            if isinstance(form, Unsavable) and not self._may_start_anew(path, name, form, bool(saved)):
                raise _refusal(_joined(path, name), form.cause, form.fix)
        return saved

    def _may_start_anew(self, path: str, name: str, form: Unsavable, has_changed_data: bool) -> bool:
        """Returns whether code that worked with the prepared attribute will make this object again."""
        prepared = self._as_prepared[path]
        if form.kind == "state" or not name.isidentifier():
            return False
        if name in prepared:
            return prepared[name] is None or form.kind == "hpcrl"
        # Data beside a new handle may be a flag, which would say that the handle exists.
        return form.kind != "handle" or not has_changed_data

    def restore(self, arrays: Arrays) -> set[str]:
        """Restores `gather`, and returns the paths that no longer fit the code.

        A rank that the checkpoint lacks takes rank 0's data, but keeps its own random generators.
        """
        own = arrays.get(f"{_PREFIX}{self._ranks.rank}")
        data = arrays.get(f"{_PREFIX}0") if own is None else own
        saved = {} if data is None else json.loads(data.tobytes(), object_hook=_array_from_json)
        misfits = saved.keys() - self._objects.keys()
        for path, value in self._objects.items():
            if own is None and is_generator(value):
                continue
            for name, form in (self._undoing(path) | saved.get(path, {})).items():
                try:
                    self._contents.write(path, name, form)
                except KeyError:  # it refers to an object that `prepare` no longer makes
                    misfits.add(_joined(path, name))
        return misfits

    def _undoing(self, path: str) -> dict[str, Form]:
        """Returns the prepared form of each changed part, before another player's or trial's is loaded."""
        parts = self._contents.read(path, arrays=False)
        undoing = {}
        for name, digest in _digests(parts).items():
            prepared = self._as_prepared[path].get(name, Contents.DELETED)
            is_data = not isinstance(prepared, Unsavable) and not isinstance(parts[name], Unsavable)
            if is_data and digest != self._digests[path].get(name):
                undoing[name] = prepared
        return undoing


def _joined(path: str, part: str) -> str:
    return f"{path}.{part}" if part.isidentifier() else path


def _digests(parts: dict[str, Form]) -> dict[str, str]:
    return {name: json.dumps(form, default=_digest) for name, form in parts.items()}


def _digest(value: np.ndarray | Unsavable) -> Any:
    if isinstance(value, Unsavable):
        return {"id": value.identity}
    return {"hash": hashlib.sha1(value.tobytes()).hexdigest(), "shape": value.shape}


def _refusal(path: str, cause: str, fix: str) -> RunError:
    return RunError(
        f"A restart could not bring back the algorithm's {path}, because {cause}. {fix}. If it may start "
        f'anew, give the class the line: unsaved = ("{path.split(".")[1]}",)'
    )


def _to_bytes(changed: dict[str, dict[str, Form]]) -> bytes:
    data = json.dumps(changed, default=_array_to_json, sort_keys=True).encode()
    if len(data) > MAX_BYTES:
        forms = {_joined(path, name): form for path in changed for name, form in changed[path].items()}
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
