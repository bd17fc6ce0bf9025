"""This module holds the base class and the value types of all config sections."""

import enum
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from hpcrl.config.forms import OBJECT, has_keys
from hpcrl.core.errors import InputError

_MAX_DEPTH = 50


class Section(BaseModel):
    """An immutable part of the config, which checks types strictly and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _whole(value: Any) -> Any:
    """Converts a whole float to an int, so that a count may be written as 1e6."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Port = Annotated[int, Field(ge=1024, le=65535)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
REFERENCE_PATTERN = r"^[\w.]+:[\w.]+$"  # module:name
Reference = Annotated[str, Field(pattern=REFERENCE_PATTERN)]


class Mutability(enum.Enum):
    """Marks a key of `algo` that schedules and callbacks cannot change."""

    FIXED = enum.auto()  # it shapes the model or the stored replay, so not even `resume --set` can
    STARTUP = enum.auto()  # it is read only when a process starts


_Value = TypeVar("_Value")
Fixed = Annotated[_Value, Mutability.FIXED]
"""The type of a setting that cannot change during a run, as in `members: Fixed[int] = 5`."""

Startup = Annotated[_Value, Mutability.STARTUP]
"""The type of a setting that is read only once, so that no schedule or callback can change it."""


class CallConfig(Section):
    """A class or function, with the arguments to call it with."""

    name: Reference
    kwargs: dict[str, JsonValue] = Field({})


def _as_call(value: Any) -> Any:
    if not isinstance(value, str | Mapping | CallConfig):
        raise ValueError(
            f"{value!r:.60} cannot be sent to other processes. Give the class itself, or "
            "dict(name=TheClass, kwargs=dict(...))"
        )
    return {"name": value} if isinstance(value, str) else value


Call = Annotated[CallConfig, BeforeValidator(_as_call)]


def as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def is_reference(text: str | None) -> bool:
    return bool(text and re.fullmatch(r"[\w.]+:[\w.]+", text))


def is_script(source: str) -> bool:
    """Returns whether a policy is given as `random` or `module:function`, and not as a weights path."""
    return source == "random" or is_reference(source)


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two nested mappings into a new dict, in which the values of `top` win."""
    result = dict(base)
    for key, value in top.items():
        # An object has all its fields, and a stored tuple or array is one value.
        both = has_keys(value) and OBJECT not in value and has_keys(result.get(key))
        result[key] = merged(result[key], value) if both else value
    return result


def require_finite_tree(value: Any, key: str = "", holders: tuple[int, ...] = ()) -> None:
    """Raises InputError if a dict or list contains itself, or is nested past any real config's depth."""
    if not isinstance(value, Mapping | list | tuple):
        return
    if id(value) in holders or len(holders) > _MAX_DEPTH:
        raise InputError(
            f"The config contains itself at {key:.200}, or is nested more than {_MAX_DEPTH} deep there. "
            "Give that key a value of its own."
        )
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        require_finite_tree(item, f"{key}.{name}".lstrip("."), (*holders, id(value)))
