"""Saves and restores the attributes that a callback changes on itself, such as `self.best`."""

import json
import zlib
from collections import defaultdict
from typing import Any

import numpy as np

from hpcrl.callbacks.callback import Callback
from hpcrl.callbacks.state import plain
from hpcrl.core.errors import RunError
from hpcrl.core.values import decoded, encoded, is_data

Saved = dict[str, Any]  # name -> value, in the form that `encoded` gives


class Attributes:
    """The data in a callback's attributes. Other objects, such as open files, are built anew at a restart."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._as_built = {name: _fingerprint(value) for name, value in vars(callback).items()}

    def changed(self) -> Saved:
        """Returns those that the constructor made otherwise. Raises RunError if they cannot be restored."""
        owner, attributes = type(self._callback).__name__, vars(self._callback)
        data = {name: value for name, value in attributes.items() if is_data(value)}
        changed = {
            name: plain(encoded(value), f"{owner}.{name}")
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
        for name, form in saved.items():
            value, built = decoded(form), getattr(self._callback, name, None)
            if isinstance(built, defaultdict) and isinstance(value, defaultdict):
                value.default_factory = built.default_factory  # which may be a function of the user's
            setattr(self._callback, name, value)


def _fingerprint(value: Any) -> str:
    """Returns a text that changes with the value. An object inside it counts by its identity."""
    return json.dumps(encoded(value), default=_checksum)


def _checksum(value: Any) -> int:
    if isinstance(value, bytes | complex):  # `encoded` makes these anew from NumPy's scalars
        return zlib.crc32(repr(value).encode())
    return zlib.crc32(np.ascontiguousarray(value).tobytes()) if isinstance(value, np.ndarray) else id(value)
