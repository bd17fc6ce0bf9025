"""Saves and restores the attributes that a callback changes on itself, such as `self.best`."""

import json
import numbers
import random
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from hpcrl.callbacks.callback import Callback
from hpcrl.callbacks.state import plain
from hpcrl.core.errors import RunError

Saved = dict[str, Any]  # name -> value, in the form that `_encoded` gives

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set)} | _MAPPINGS  # of a defaultdict
_DATA = (
    numbers.Number, np.generic, np.ndarray, str, list, tuple, dict, set, deque, type(None),
    np.random.Generator, random.Random,
)  # fmt: skip


class Attributes:
    """The data in a callback's attributes. Other objects, such as open files, are built anew at a restart."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._as_built = {name: _fingerprint(value) for name, value in vars(callback).items()}

    def changed(self) -> Saved:
        """Returns those that the constructor made otherwise. Raises RunError if they cannot be restored."""
        owner, attributes = type(self._callback).__name__, vars(self._callback)
        data = {name: value for name, value in attributes.items() if _is_data(value)}
        changed = {
            name: plain(_encoded(value), f"{owner}.{name}")
            for name, value in data.items()
            if self._as_built.get(name) != _fingerprint(value)
        }
        if changed and (added := sorted(attributes.keys() - data.keys() - self._as_built.keys())):
            raise RunError(
                f"A restart would bring back {owner}.{min(changed)}, but not {owner}.{added[0]}. Make "
                f"self.{added[0]} in __init__, or set it to None there and make it whenever it is None."
            )
        return changed

    def restore(self, saved: Saved) -> None:
        for name, encoded in saved.items():
            value, built = _decoded(encoded), getattr(self._callback, name, None)
            if isinstance(built, defaultdict) and isinstance(value, defaultdict):
                value.default_factory = built.default_factory  # which may be a function of the user's
            setattr(self._callback, name, value)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # the coordinator has it only if a callback imports it
    return torch is not None and isinstance(value, torch.Tensor)


def _is_data(value: Any) -> bool:
    return isinstance(value, _DATA) or _is_tensor(value)


def _fingerprint(value: Any) -> str:
    """Returns a text that changes with the value. An object inside it counts by its identity."""
    return json.dumps(_encoded(value), default=_array_checksum)


def _array_checksum(value: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(value).tobytes()) if isinstance(value, np.ndarray) else id(value)


def _encoded(value: Any) -> Any:
    """Returns the value with each container as [its kind, its contents, a detail]. Arrays stay arrays."""
    if isinstance(value, np.ndarray):
        return ["array", value, value.dtype.str]
    if _is_tensor(value):
        return ["tensor", _encoded(value.numpy(force=True)), None]
    if isinstance(value, np.random.Generator):
        return ["Generator", _encoded(value.bit_generator.state), None]
    if isinstance(value, random.Random):
        return ["Random", _encoded(value.getstate()), None]
    kind = type(value).__name__
    if isinstance(value, dict) and (kind in _MAPPINGS or isinstance(value, defaultdict)):
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return [kind, [[_encoded(key), _encoded(item)] for key, item in value.items()], factory]
    if isinstance(value, list | tuple | set | deque):
        base = next(name for name, base in (_SEQUENCES | {"deque": deque}).items() if isinstance(value, base))
        return [base, [_encoded(item) for item in value], getattr(value, "maxlen", None)]
    if isinstance(value, dict):
        return _encoded(dict(value))
    return value.item() if isinstance(value, np.generic) else value


def _decoded(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, contents, detail = encoded
    match kind:
        case "array":
            return np.array(contents, detail)
        case "tensor":
            import torch

            return torch.from_numpy(_decoded(contents))
        case "Generator":
            state = _decoded(contents)
            generator = np.random.Generator(getattr(np.random, state["bit_generator"])())
            generator.bit_generator.state = state
            return generator
        case "Random":
            source = random.Random()
            source.setstate(_decoded(contents))
            return source
        case "deque":
            return deque(map(_decoded, contents), detail)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(_decoded, contents))
    items = {_decoded(key): _decoded(value) for key, value in contents}
    return _MAPPINGS[kind](items) if kind in _MAPPINGS else defaultdict(_FACTORIES.get(detail), items)
