"""Turns the values that users pass to their own code into JSON and back, with their types.

Nothing is pickled. Reading builds only the kinds of data that are listed here, and calls no stored function.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import json
import math
import re
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from hpcrl.config.forms import KEY, MAPPING, OBJECT, tag_of, untyped
from hpcrl.config.references import reference_to, resolve
from hpcrl.core.errors import InputError

MAX_ELEMENTS = 2_000_000  # of an array
_MAX_DEPTH = 60
_Model = TypeVar("_Model", bound=BaseModel)

# For each exact type: its tag, what is stored of a value, and what builds the value from that.
_KINDS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("!int", str, int),  # beyond what a message holds
    float: ("!float", str, float),  # infinite or NaN
    complex: ("!complex", lambda one: [one.real, one.imag], lambda parts: complex(*parts)),
    bytes: ("!bytes", lambda one: one.decode("latin-1"), lambda text: text.encode("latin-1")),
    tuple: ("!tuple", list, tuple),
    set: ("!set", list, set),
    frozenset: ("!frozenset", list, frozenset),
    deque: ("!deque", lambda one: [list(one), one.maxlen], lambda parts: deque(*parts)),
    range: ("!range", lambda one: [one.start, one.stop, one.step], lambda parts: range(*parts)),
    slice: ("!slice", lambda one: [one.start, one.stop, one.step], lambda parts: slice(*parts)),
    type(Path()): ("!path", str, Path),
    decimal.Decimal: ("!Decimal", str, decimal.Decimal),
    fractions.Fraction: ("!Fraction", str, fractions.Fraction),
    datetime.date: ("!date", str, datetime.date.fromisoformat),
    datetime.datetime: ("!datetime", str, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "!timedelta",
        lambda one: [one.days, one.seconds, one.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    defaultdict: (
        "!defaultdict",
        lambda one: [one.default_factory, dict(one)],
        lambda parts: defaultdict(*parts),
    ),
    functools.partial: (
        "!partial",
        lambda one: [one.func, list(one.args), one.keywords],
        lambda parts: functools.partial(parts[0], *parts[1], **parts[2]),
    ),
}
_BUILDERS = {tag: build for tag, _, build in _KINDS.values()} | {"!dtype": np.dtype}
# The arguments of Gymnasium's spaces, which are also their attributes.
_SPACES = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "dtype", "start"),
    "MultiBinary": ("n",),
    "Tuple": ("spaces",),
    "Dict": ("spaces",),
}


def stored(value: Any, key: str) -> Any:
    """Returns the value as JSON. What is JSON already, as a stored value is, is only copied.

    Raises InputError, naming the dotted `key`, for a value that would not come back as it is.
    """
    kind = type(value)
    if kind is str and not value.isascii() and value.encode(errors="replace").decode() != value:
        raise InputError(f"{key} is {value!r:.60}, which is not valid Unicode. Give it as bytes.")
    is_number = (kind is int and -(2**63) <= value < 2**63) or (kind is float and math.isfinite(value))
    if is_number or kind in (str, bool, types.NoneType):
        return value
    if key.count(".") > _MAX_DEPTH:
        raise InputError(f"{key:.200} contains itself, or is nested too deep. Give it a value of its own.")
    if kind is list:
        return [stored(item, f"{key}.{index}") for index, item in enumerate(value)]
    if kind is dict:
        return {_stored_key(name, key): stored(item, f"{key}.{name}") for name, item in value.items()}
    if kind in _KINDS and getattr(value, "tzinfo", None) in (None, datetime.UTC):
        tag, contents, _ = _KINDS[kind]
        if kind in (int, float):
            return {tag: contents(value)}
        form = stored(contents(value), key)
        return {tag: sorted(form, key=json.dumps) if kind in (set, frozenset) else form}
    if isinstance(value, enum.Enum):
        return {"!enum": stored([kind, value.name if value.name in kind.__members__ else value.value], key)}
    if form := _numeric(value, key) or _record(value, key):
        return form
    if callable(value) and hasattr(value, "__name__"):
        return {"!code": reference_to(value, key)}
    raise InputError(
        f"{key} is a {kind.__name__}, which cannot be sent to other processes. Pass the data that it is made "
        "from, such as numbers, containers, arrays or a dataclass, and build it in your own code."
    )


def _stored_key(name: Any, key: str) -> str:
    return stored(name, key) if type(name) is str else KEY + json.dumps(stored(name, key))


def _numeric(value: Any, key: str) -> dict[str, Any] | None:
    """Returns the form of a value of NumPy or torch."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.dtype | torch.device):
        return {f"!torch.{type(value).__name__}": str(value).removeprefix("torch.")}
    if torch and isinstance(value, torch.Size):
        return {"!torch.Size": list(value)}
    if isinstance(value, np.dtype) and _is_simple(value):
        return {"!dtype": str(value)}
    if isinstance(value, np.generic) and _is_simple(value.dtype):
        return {f"!numpy:{value.dtype}": stored(value.item(), key)}
    is_tensor = torch and type(value) is torch.Tensor and value.layout == torch.strided
    if not (is_tensor or (type(value) is np.ndarray and _is_simple(value.dtype))):
        return None
    if (size := math.prod(value.shape)) > MAX_ELEMENTS:
        raise InputError(
            f"{key} has {size:,} elements, and an array may have {MAX_ELEMENTS:,}. Save it in a file, and "
            "pass the path."
        )
    tag = f"!{'tensor' if is_tensor else 'array'}:{str(value.dtype).removeprefix('torch.')}"
    form = {tag: stored(value.tolist(), key)}
    if not size:  # an empty list does not tell the further axes
        form["shape"] = list(value.shape)
    if is_tensor and not value.is_cpu:
        form["device"] = value.device.type  # each process has a GPU of its own
    return form


def _is_simple(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcSU" and dtype.char not in "gG"  # Python has no long double


def _is_space(kind: type) -> bool:
    return kind.__module__.startswith("gymnasium.spaces.") and kind.__name__ in _SPACES


def _is_record(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_namespace = kind in (argparse.Namespace, types.SimpleNamespace)
    is_model = dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel)
    return is_named_tuple or is_namespace or is_model or _is_space(kind)


def _fields(value: Any) -> dict[str, Any]:
    """Returns the arguments with which the value's class should build it again."""
    kind = type(value)
    if _is_space(kind):
        taken = inspect.signature(kind).parameters
        fields = {name: getattr(value, name) for name in _SPACES[kind.__name__] if name in taken}
        # A Dict would sort the keys of a dict.
        return {"spaces": list(value.spaces.items())} if kind.__name__ == "Dict" else fields
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in kind.model_fields} | (value.model_extra or {})
    return value._asdict() if hasattr(kind, "_asdict") else dict(vars(value))


def _record(value: Any, key: str) -> dict[str, Any] | None:
    """Returns the form of an object that consists of its fields, or of a dict of a special class."""
    kind = type(value)
    if not (_is_record(kind) or isinstance(value, Mapping)):
        return None
    marker, entries = (OBJECT, _fields) if _is_record(kind) else (MAPPING, dict)
    form = stored(entries(value), key)
    try:
        again = kind(**entries(value)) if marker == OBJECT else kind(entries(value))
    except Exception as error:
        fault = f"raises {error!r:.200}"
    else:
        if stored(entries(again), key) == form and _derived(again, form) == _derived(value, form):
            return {marker: reference_to(kind, key), **form}
        fault = "gives another value"
    raise InputError(
        f"{key} cannot be sent to other processes, as building a {kind.__name__} again from its fields "
        f"{fault}. Pass a dict, and build it in your own code."
    )


def _derived(value: Any, fields: Collection[str]) -> dict[str, str]:
    """Returns the attributes that an object has beyond its fields, as text without addresses."""
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):  # whose fields may be slots
        attributes |= {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, BaseModel):
        attributes |= value.__pydantic_private__ or {}
    else:  # libraries' containers and spaces keep their own workings in attributes
        attributes = {
            name: one for name, one in attributes.items() if isinstance(value, dict) and name[0] != "_"
        }
    return {
        name: re.sub("0x[0-9a-fA-F]+", "", repr(one))
        for name, one in attributes.items()
        if name not in fields and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def restored(form: Any, key: str) -> Any:
    """Inverts `stored`. The result is new, so the code that gets it may change it."""
    if type(form) is list:
        return [restored(item, key) for item in form]
    if type(form) is not dict:
        return form
    if tag := tag_of(form):
        return _whole(tag, form, key)
    entries = {
        _restored_key(name, key): restored(item, f"{key}.{name}")
        for name, item in form.items()
        if name not in (OBJECT, MAPPING)
    }
    if not (name := form.get(OBJECT) or form.get(MAPPING)):
        return entries
    if OBJECT in form:
        return _data_class(resolve(name, key), _is_record, key)(**entries)
    return _data_class(resolve(name, key), lambda one: issubclass(one, Mapping), key)(entries)


def _data_class(kind: Any, is_expected: Callable[[type], bool], key: str) -> Any:
    if not (isinstance(kind, type) and is_expected(kind)):
        raise InputError(f"{key}: {kind!r} is not the class of data that was stored. Put that class back.")
    return kind


def _restored_key(name: Any, key: str) -> Any:
    is_form = isinstance(name, str) and name.startswith(KEY)
    return restored(json.loads(name.removeprefix(KEY)), key) if is_form else name


def _whole(tag: str, form: dict[str, Any], key: str) -> Any:
    contents, (kind, _, dtype) = restored(form[tag], key), tag.partition(":")
    if tag in _BUILDERS:
        return _BUILDERS[tag](contents)
    if tag == "!code":
        return resolve(contents, key)
    if tag == "!enum":
        return _member(
            _data_class(contents[0], lambda one: issubclass(one, enum.Enum), key), contents[1], key
        )
    if kind.startswith("!torch."):
        import torch

        name = kind.removeprefix("!torch.")
        return getattr(torch, contents) if name == "dtype" else getattr(torch, name)(contents)
    array = _array(contents, kind, dtype, form.get("device"))
    if array is None:
        raise InputError(
            f"{key} is an array of {dtype}, which cannot hold what was set. Give it another type."
        )
    return array[()] if kind == "!numpy" else array.reshape(form.get("shape", array.shape))


def _member(kind: type[enum.Enum], given: Any, key: str) -> enum.Enum:
    """Returns the member with that name or value. A combination of flags has only a value."""
    name = given.removeprefix(f"{kind.__name__}.") if isinstance(given, str) else None
    try:
        return kind[name] if name and name in kind.__members__ else kind(given)
    except ValueError:
        raise InputError(f"{key} is {given!r}, but must be one of {', '.join(kind.__members__)}.") from None


def _array(contents: Any, kind: str, dtype: str, device: str | None) -> Any:
    """Returns the array or tensor, or None if --set has given it an element that does not fit."""
    try:
        if kind == "!tensor":
            import torch

            array: Any = torch.tensor(contents, dtype=getattr(torch, dtype))
        else:
            array = np.array(contents, dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return None
    if re.search("f|complex|c8|c16", dtype):  # a float may be rounded, but NumPy would take None for NaN
        fits = np.asarray(contents).dtype != object
    else:
        fits = array.tolist() == contents
    return (array.to(device) if device else array) if fits else None


def validated(kind: type[_Model], data: Mapping[str, Any], key: str) -> _Model:
    """Checks stored settings against a user's class. A tuple also serves for a list, and a path for text."""
    values = restored(dict(data), key)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        refused = {name for one in error.errors() for name in one["loc"][:1]}
        return kind.model_validate(values | {name: untyped(data[name]) for name in data if name in refused})
