"""Finds the objects that an algorithm holds in its attributes, at any depth.

A *helper* is an object that groups attributes, such as a user's `RunningMean`.
"""

import argparse
import enum
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from hpcrl.learning.registry import Registrable

ROOT = "self"  # the path of the algorithm itself
# Objects of these packages are settings, services, batches and handles, or else the registry saves them.
_LIBRARIES = {"numpy", "pydantic", "torch", *sys.stdlib_module_names}
_GROUPS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_from_hpcrl(value: Any) -> bool:
    """Returns whether the value's class is or extends one of hpcrl's, such as a batch or a `Config`."""
    return any(_package(kind) == "hpcrl" for kind in type(value).__mro__)


def is_helper(value: Any) -> bool:
    if isinstance(value, Registrable | Tensor | enum.Enum | type) or is_from_hpcrl(value):
        return False
    return isinstance(value, _GROUPS) or _package(type(value)) not in _LIBRARIES


def attributes_of(holder: Any) -> dict[str, Any]:
    """Returns an object's attributes, with those in `__slots__` and without those that it calls `unsaved`."""
    classes = type(holder).__mro__
    slots = [name for kind in classes for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(holder, name) for name in slots if name[:2] != "__" and hasattr(holder, name)}
    found |= getattr(holder, "__dict__", {})
    unsaved = {name for kind in classes for name in vars(kind).get("unsaved", ())}
    return {name: value for name, value in found.items() if name not in unsaved}


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def nearest(algorithm: Any) -> dict[str, Any]:
    """Returns the attributes, with each list, tuple or dict replaced by its items, by their paths."""
    found: dict[str, Any] = {}
    for name, value in attributes_of(algorithm).items():
        if isinstance(value, list | tuple | dict):
            found |= {f"{ROOT}.{name}.{key}": item for key, item in _items(value)}
        else:
            found[f"{ROOT}.{name}"] = value
    return found


def walk(algorithm: Any) -> dict[str, Any]:
    """Returns each object within the attributes by its shortest path, such as `self.helpers.0.network`."""
    found: dict[str, Any] = {}
    seen = {id(algorithm)}
    pending = deque((f"{ROOT}.{name}", value) for name, value in attributes_of(algorithm).items())
    while pending:
        path, value = pending.popleft()
        if id(value) in seen or isinstance(value, int | float | str | np.generic | None):
            continue
        seen.add(id(value))
        found[path] = value
        if isinstance(value, list | tuple | deque | dict):
            pending.extend((f"{path}.{key}", item) for key, item in _items(value))
        if is_helper(value):
            pending.extend((f"{path}.{name}", item) for name, item in attributes_of(value).items())
    return found
