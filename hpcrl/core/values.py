"""Gives the data that users keep in attributes a form that can be saved without pickling."""

import numbers
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

Special = Callable[[Any], Any]

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, deque)} | _MAPPINGS  # of a defaultdict
_DATA = (
    numbers.Number, np.generic, np.ndarray, str, list, tuple, dict, set, deque, type(None),
    np.random.Generator, np.random.RandomState, random.Random,
)  # fmt: skip


def _is_torch(value: Any, kind: str) -> bool:
    torch = sys.modules.get("torch")  # the coordinator has it only if a callback imports it
    return torch is not None and isinstance(value, getattr(torch, kind))


def is_data(value: Any) -> bool:
    return isinstance(value, _DATA) or _is_torch(value, "Tensor") or _is_torch(value, "Generator")


def encoded(value: Any, special: Special | None = None) -> Any:
    """Returns the value with each container as [its kind, its contents, a detail]. Arrays stay arrays.

    `special` is asked first about each object within, and returns such a form of its own kind, or None.
    """
    if special and (form := special(value)):
        return form
    if isinstance(value, np.ndarray):
        return ["array", value, value.dtype.str]
    if _is_torch(value, "Tensor"):
        dtype = str(value.dtype).removeprefix("torch.")
        exact = value.float() if dtype == "bfloat16" else value  # NumPy lacks that type
        return ["tensor", encoded(exact.numpy(force=True)), [dtype, not value.is_cpu]]
    if _is_torch(value, "Generator"):
        return ["torch.Generator", encoded(value.get_state()), value.device.type]
    if isinstance(value, np.random.RandomState):
        return ["RandomState", encoded(value.get_state(legacy=False)), None]
    if isinstance(value, np.random.Generator):
        return ["Generator", encoded(value.bit_generator.state), None]
    if isinstance(value, random.Random):
        return ["Random", encoded(value.getstate()), None]
    kind = type(value).__name__
    if isinstance(value, dict) and (kind in _MAPPINGS or isinstance(value, defaultdict)):
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return [
            kind,
            [[encoded(key, special), encoded(item, special)] for key, item in value.items()],
            factory,
        ]
    if isinstance(value, list | tuple | set | deque):
        base = next(name for name, base in (_SEQUENCES | {"deque": deque}).items() if isinstance(value, base))
        items = sorted(value, key=repr) if isinstance(value, set) else value
        return [base, [encoded(item, special) for item in items], getattr(value, "maxlen", None)]
    if isinstance(value, dict):
        return encoded(dict(value), special)
    return value.item() if isinstance(value, np.generic) else value


def decoded(form: Any, device: Any = "cpu", special: Special | None = None) -> Any:
    """Inverts `encoded`, with `special` for its own kinds. A tensor that was off the CPU goes to `device`."""
    if not isinstance(form, list):
        return form
    kind, contents, detail = form
    match kind:
        case "array":
            return contents if isinstance(contents, np.ndarray) else np.array(contents, detail)
        case "tensor":
            import torch

            dtype, was_on_device = detail
            tensor = torch.from_numpy(decoded(contents))
            return tensor.to(device if was_on_device else "cpu", getattr(torch, dtype))
        case "torch.Generator":
            import torch

            return torch.Generator(detail).set_state(decoded(contents))
        case "RandomState":
            legacy = np.random.RandomState()
            legacy.set_state(decoded(contents))
            return legacy
        case "Generator":
            state = decoded(contents)
            generator = np.random.Generator(getattr(np.random, state["bit_generator"])())
            generator.bit_generator.state = state
            return generator
        case "Random":
            source = random.Random()
            source.setstate(decoded(contents))
            return source
        case "deque":
            return deque((decoded(item, device, special) for item in contents), detail)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decoded(item, device, special) for item in contents)
    if special and kind not in (*_MAPPINGS, "defaultdict"):
        return special(form)
    items = {decoded(key, device, special): decoded(value, device, special) for key, value in contents}
    return _MAPPINGS[kind](items) if kind in _MAPPINGS else defaultdict(FACTORIES.get(detail), items)
