"""Saves and restores the attributes that a callback changes on itself, such as `self.best`."""

import json
import numbers
from collections import deque
from typing import Any

import numpy as np

from hpcrl.callbacks.callback import Callback
from hpcrl.callbacks.state import plain

Saved = dict[str, Any]  # name -> value, in the form that `_encoded` gives

_DATA = numbers.Number | np.generic | np.ndarray | str | list | tuple | dict | set | deque | None


class Attributes:
    """The data in a callback's attributes. Other objects, such as open files, are built anew at a restart."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._as_built = {name: _text(value) for name, value in self._data().items()}

    def _data(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._callback).items() if isinstance(value, _DATA)}

    def changed(self) -> Saved:
        """Returns those that the constructor made otherwise. Raises RunError if JSON cannot hold one."""
        owner = type(self._callback).__name__
        return {
            name: plain(_encoded(value), f"{owner}.{name}")
            for name, value in self._data().items()
            if self._as_built.get(name) != _text(value)
        }

    def restore(self, saved: Saved) -> None:
        for name, encoded in saved.items():
            value, built = _decoded(encoded), getattr(self._callback, name, None)
            if isinstance(built, dict) and isinstance(value, dict):  # it may be a defaultdict or a Counter
                built.clear()
                dict.update(built, value)
            else:
                setattr(self._callback, name, value)


def _text(value: Any) -> str:
    """Returns a text that changes with the value. An object inside it counts by its identity."""
    return json.dumps(_encoded(value), default=id)


def _encoded(value: Any) -> Any:
    """Returns the value with each container as [its kind, its items, a detail], which JSON can hold."""
    if isinstance(value, np.ndarray):
        return ["array", value.tolist(), value.dtype.str]
    if isinstance(value, dict):
        return ["dict", [[_encoded(key), _encoded(item)] for key, item in value.items()], None]
    for kind in list, tuple, set, deque:
        if isinstance(value, kind):
            return [kind.__name__, [_encoded(item) for item in value], getattr(value, "maxlen", None)]
    return _encoded(value.tolist()) if hasattr(value, "tolist") else value  # NumPy's numbers, and tensors


def _decoded(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, items, detail = encoded
    if kind == "array":
        return np.array(items, detail)
    if kind == "dict":
        return {_decoded(key): _decoded(value) for key, value in items}
    values = map(_decoded, items)
    return (
        deque(values, detail) if kind == "deque" else {"list": list, "tuple": tuple, "set": set}[kind](values)
    )
