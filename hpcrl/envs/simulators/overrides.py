"""Applies `env.kwargs` to a task's settings, which are nested dataclasses, dicts or ConfigDicts."""

import dataclasses
import difflib
import numbers
from collections.abc import Mapping
from typing import Any

from hpcrl.core.errors import InputError

_RESERVED = {
    "scene.num_envs": "Set learner.envs instead.",
    "sim.device": "Set learner.device instead.",
    "auto_reset": "Leave it out.",
}


def override(settings: Any, changes: Mapping[str, Any], prefix: str = "") -> None:
    """Changes the settings in place. A dotted key and a dict within a dict both reach into a section."""
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        path = prefix + name
        entries = settings if _is_like_a_dict(settings) else vars(settings)
        if path in _RESERVED:
            raise InputError(f"env.kwargs: hpcrl sets the task's {path} itself. {_RESERVED[path]}")
        if name not in entries:
            nearest = difflib.get_close_matches(name, [str(known) for known in entries], n=1)
            hint = (
                f"Did you mean {prefix}{nearest[0]}?" if nearest else f"It has: {_listed(entries, prefix)}."
            )
            raise InputError(f"env.kwargs: the task has no setting {path}. {hint}")
        old = entries[name]
        if _is_section(old) and (rest or isinstance(value, Mapping)):
            override(old, {rest: value} if rest else value, f"{path}.")
        elif rest:
            raise InputError(f"env.kwargs: the task's {path} is {old!r:.60}, which has no setting {rest}.")
        elif not _may_replace(old, value):
            raise _wrong_kind(path, old, value)
        else:
            try:
                entries[name] = tuple(value) if isinstance(old, tuple) and isinstance(value, list) else value
            except TypeError:  # a ConfigDict checks types itself
                raise _wrong_kind(path, old, value) from None


def _wrong_kind(path: str, old: Any, value: Any) -> InputError:
    return InputError(
        f"env.kwargs: the task's {path} is {old!r:.60}, so it cannot be {value!r:.60}. Give a value of the "
        "same kind."
    )


def _listed(entries: Mapping[Any, Any], prefix: str) -> str:
    return ", ".join(f"{prefix}{name}" for name in entries) or "none there"


def _is_like_a_dict(value: Any) -> bool:
    """Returns whether it is a dict, or a ConfigDict of ml_collections, which is not a Mapping."""
    return callable(getattr(type(value), "keys", None)) and hasattr(type(value), "__setitem__")


def _is_section(value: Any) -> bool:
    return _is_like_a_dict(value) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _may_replace(old: Any, new: Any) -> bool:
    """Refuses only the plain slips, because many settings take several types, and None removes a term."""
    if old is None or new is None:
        return True
    if isinstance(old, bool):
        return isinstance(new, bool)
    if isinstance(old, numbers.Real):
        return not isinstance(new, str | bool)
    return not dataclasses.is_dataclass(old) or dataclasses.is_dataclass(new)
