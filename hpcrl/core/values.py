"""Gives the data that users keep in attributes a form that can be saved without pickling."""

import json
import numbers
import random
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container
from typing import Any

import numpy as np

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set)} | _MAPPINGS  # of a defaultdict
_DATA = (
    numbers.Number, np.generic, np.ndarray, str, list, tuple, dict, set, deque, type(None),
    np.random.Generator, np.random.RandomState, random.Random,
)  # fmt: skip


def _is_torch(value: Any, kind: str) -> bool:
    torch = sys.modules.get("torch")  # the coordinator has it only if a callback imports it
    return torch is not None and isinstance(value, getattr(torch, kind))


def is_data(value: Any) -> bool:
    return isinstance(value, _DATA) or _is_torch(value, "Tensor") or _is_torch(value, "Generator")


def fingerprint(value: Any, opaque: Container[int] = ()) -> str:
    """Returns a text that changes with the value.

    An object inside it counts by its identity, and so does a tensor whose `id` is in `opaque`.
    """
    return json.dumps(encoded(value, opaque), default=_array_checksum)


def _array_checksum(value: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(value).tobytes()) if isinstance(value, np.ndarray) else id(value)


def encoded(value: Any, opaque: Container[int] = ()) -> Any:
    """Returns the value with each container as [its kind, its contents, a detail]. Arrays stay arrays."""
    if isinstance(value, np.ndarray):
        return ["array", value, value.dtype.str]
    if _is_torch(value, "Tensor") and id(value) not in opaque:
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
        return [kind, [[encoded(key), encoded(item, opaque)] for key, item in value.items()], factory]
    if isinstance(value, list | tuple | set | deque):
        base = next(name for name, base in (_SEQUENCES | {"deque": deque}).items() if isinstance(value, base))
        items = sorted(value, key=repr) if isinstance(value, set) else value
        return [base, [encoded(item, opaque) for item in items], getattr(value, "maxlen", None)]
    if isinstance(value, dict):
        return encoded(dict(value), opaque)
    return value.item() if isinstance(value, np.generic) else value


def decoded(form: Any, device: Any = "cpu") -> Any:
    """Inverts `encoded`. A tensor that was not on the CPU goes to the torch device `device`."""
    if not isinstance(form, list):
        return form
    kind, contents, detail = form
    match kind:
        case "array":
            return np.array(contents, detail)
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
            return deque((decoded(item, device) for item in contents), detail)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decoded(item, device) for item in contents)
    items = {decoded(key): decoded(value, device) for key, value in contents}
    return _MAPPINGS[kind](items) if kind in _MAPPINGS else defaultdict(_FACTORIES.get(detail), items)
