"""Reads the contents of the objects that an algorithm has prepared, and writes them back in place.

An object's contents are named *parts*: each attribute of a helper, the items of a container, and so on.
"""

import enum
import pkgutil
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.core.values import FACTORIES, decoded, encoded, is_data
from hpcrl.learning.attributes import ROOT, attributes_of, is_from_hpcrl, is_helper
from hpcrl.learning.registry import Registrable

Form = Any  # a value as `encoded` gives it, or an `Unsavable`

# The parts that are not attributes. No attribute has such a name.
_ITEMS = "<items>"
VALUE = "<value>"
_MODES = "<modes>"
_STATE_DICT = "<state_dict>"
_CONTAINERS = (list, tuple, set, deque, dict, Counter, OrderedDict, defaultdict, torch.Size)


@dataclass
class Unsavable(Exception):
    """An object that no checkpoint can hold.

    Its kind is "state" if it holds what the algorithm has learned, "hpcrl" for hpcrl's batches and settings,
    "distribution" for one of torch's, and otherwise "handle", as for a file or a function.
    """

    kind: Literal["state", "hpcrl", "distribution", "handle"]
    identity: int
    cause: str
    fix: str


def is_generator(value: Any) -> bool:
    return isinstance(value, np.random.Generator | np.random.RandomState | random.Random | torch.Generator)


class Contents:
    """The contents of `objects`, by path. Where one of them holds another, only its path is read."""

    DELETED: ClassVar[Form] = ["deleted", None, None]

    def __init__(self, objects: dict[str, Any], registered: set[int], device: torch.device) -> None:
        """`registered` has the `id` of each tensor that the registry saves."""
        self._objects = objects
        self._paths = {id(value): path for path, value in objects.items()}
        self._registered = registered
        self._device = device

    def read(self, path: str, *, arrays: bool = True) -> dict[str, Form]:
        """Returns an object's parts. Without `arrays`, an array, a tensor or a generator has none."""
        value = self._objects[path]
        if isinstance(value, nn.Module):  # code may unfreeze a part once, and keep a flag of that
            modes = [module.training for module in value.modules()]
            return {_MODES: encoded([modes, [weight.requires_grad for weight in value.parameters()]])}
        if isinstance(value, Tensor | np.ndarray) or is_generator(value):
            return {VALUE: encoded(value)} if arrays and self._is_refillable(value) else {}
        parts = {}
        if isinstance(value, list | set | deque | dict):
            items = value.items() if isinstance(value, dict) else value
            parts[_ITEMS] = self._form(sorted(items, key=repr) if isinstance(value, set) else list(items))
        if path == ROOT or is_helper(value):
            parts |= {name: self._form(item) for name, item in attributes_of(value).items()}
        elif hasattr(type(value), "load_state_dict") and not isinstance(value, Registrable):
            parts[_STATE_DICT] = self._form(value.state_dict())
        return parts

    def _is_refillable(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            is_own = id(value) not in self._registered
            return is_own and value.layout == torch.strided and 0 not in value.stride()
        return not isinstance(value, np.ndarray) or (value.flags.writeable and not value.dtype.hasobject)

    def _form(self, value: Any) -> Form:
        try:
            return encoded(value, self._special_form)
        except RecursionError:
            return Unsavable("state", id(value), "it holds itself", "Keep indices instead of links")
        except Unsavable as inner:
            if inner.identity == id(value):
                return inner
            return Unsavable("state", inner.identity, inner.cause, inner.fix)  # among data

    def _special_form(self, value: Any) -> Form:
        """Returns the form of what `encoded` does not know, or None. Raises `Unsavable`."""
        if isinstance(value, enum.Enum) and "<" not in type(value).__qualname__:
            return ["member", f"{type(value).__module__}:{type(value).__qualname__}", value.name]
        if id(value) in self._paths:
            return ["prepared", self._paths[id(value)], None]
        if isinstance(value, torch.device):
            return ["device", value.type == "cpu", None]
        if self._is_plain(value):
            return None
        raise _unsavable(value)

    def _is_plain(self, value: Any) -> bool:
        """Returns whether the value comes back as it is. A named tuple, for one, would lose its names."""
        if isinstance(value, defaultdict) and value.default_factory not in (None, *FACTORIES.values()):
            return False
        if isinstance(value, _CONTAINERS):
            return type(value) in _CONTAINERS
        if isinstance(value, Tensor):
            return value.layout == torch.strided and id(value) not in self._registered
        if isinstance(value, np.ndarray):
            return not value.dtype.hasobject
        is_number = isinstance(value, int | float | np.integer | np.floating | np.bool_)
        return value is None or is_number or isinstance(value, str) or is_generator(value)

    def _special_value(self, form: Form) -> Any:
        kind, contents, detail = form
        if kind == "member":
            return pkgutil.resolve_name(contents)[detail]
        if kind == "device":
            return torch.device("cpu") if contents else self._device
        return self._objects[contents]

    @torch.no_grad()
    def write(self, path: str, part: str, form: Form) -> None:
        target = self._objects[path]
        if isinstance(form, list) and form[0] == self.DELETED[0]:
            if part in attributes_of(target):
                object.__delattr__(target, part)
            return
        value = decoded(form, self._device, self._special_value)
        if part == _MODES:
            _set_modes(target, *value)
        elif part == VALUE:
            _overwrite(target, value)
        elif part == _ITEMS:
            _refill(target, value)
        elif part == _STATE_DICT:
            target.load_state_dict(value)
        else:
            object.__setattr__(target, part, value)  # as a frozen dataclass refuses setattr()


def _unsavable(value: Any) -> Unsavable:
    cause = f"it holds a {type(value).__name__} that was made after prepare()"
    if _holds_state(value):
        fix = "Make objects in prepare(), and later change only their numbers, text, arrays and tensors"
        return Unsavable("state", id(value), cause, fix)
    fix = "Make it in prepare(), or set it to None there and make it whenever it is None"
    if is_from_hpcrl(value):
        return Unsavable("hpcrl", id(value), cause, fix)
    is_distribution = isinstance(value, torch.distributions.Distribution)
    return Unsavable("distribution" if is_distribution else "handle", id(value), cause, fix)


def _holds_state(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return bool(value.state_dict())
    if isinstance(value, Registrable):
        return True
    return is_helper(value) or (is_data(value) and not is_from_hpcrl(value))


def _set_modes(network: nn.Module, modes: list[bool], are_trained: list[bool]) -> None:
    for module, is_training in zip(network.modules(), modes, strict=False):
        module.training = is_training
    for weight, is_trained in zip(network.parameters(), are_trained, strict=False):
        weight.requires_grad_(is_trained)


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.random.Generator):
        target.bit_generator.state = value.bit_generator.state
    elif isinstance(target, random.Random):
        target.setstate(value.getstate())
    elif is_generator(target):
        target.set_state(value.get_state())
    elif isinstance(target, Tensor) and target.shape != value.shape:
        target.data = value
    else:
        target[...] = value


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items:
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
