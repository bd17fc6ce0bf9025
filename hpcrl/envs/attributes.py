"""Sets attributes of users' envs, as `run.set_env` asks, and puts them back when a restart undoes that."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from hpcrl.config.arguments import restored
from hpcrl.core.errors import InputError
from hpcrl.envs.wrappers import layers

_MISSING = object()


class Attributes:
    """The attributes that have been set on some envs or vector envs, with the values that they had before."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs = envs
        self._values: dict[str, Any] = {}
        self._originals: dict[str, list[Any]] = {}

    def set(self, values: Mapping[str, Any]) -> None:
        """Sets the stored values that have changed, and puts back the attributes that are no longer there."""
        for name in self._values.keys() - values.keys():
            for env, original in zip(self._envs, self._originals[name], strict=True):
                _write(env, name, original)
        for name, value in values.items():
            if repr(self._values.get(name, _MISSING)) != repr(value):  # 1 equals 1.0 and True
                if name not in self._originals:
                    self._originals[name] = [_read(env, name) for env in self._envs]
                for env, originals in zip(self._envs, self._originals[name], strict=True):
                    _write(
                        env, name, [_like(one, restored(value, f"run.set_env: {name}")) for one in originals]
                    )
        self._values = dict(values)


def _owners(env: Any, name: str) -> list[Any]:
    """Returns the outermost wrapper or env that has the attribute, or one for each env of a vector env."""
    stack = layers(env)
    # A static lookup, because the wrappers of the old gym package pass reads on, but not writes.
    if found := [one for one in stack if inspect.getattr_static(one, name, _MISSING) is not _MISSING]:
        if inspect.isroutine(inspect.getattr_static(found[0], name)):
            raise InputError(f"run.set_env: the env's {name} is a method. Set an attribute or a property.")
        return found[:1]
    if isinstance(bare := stack[-1], SyncVectorEnv):
        return [owner for one in bare.envs for owner in _owners(one, name)]
    if isinstance(bare, AsyncVectorEnv) and all(bare.call("has_wrapper_attr", name)):
        return []
    raise InputError(
        f"run.set_env: neither the env ({type(bare).__name__}) nor a wrapper has an attribute {name!r}. Give "
        "it a first value in __init__."
    )


def _read(env: Any, name: str) -> list[Any]:
    return [getattr(one, name, None) for one in _owners(env, name)] or list(env.unwrapped.get_attr(name))


def _write(env: Any, name: str, values: list[Any]) -> None:
    owners = _owners(env, name)
    for owner, value in zip(owners, values, strict=False):
        setattr(owner, name, value)
    if not owners:  # the envs are in subprocesses
        env.unwrapped.set_attr(name, values)


def _like(original: Any, value: Any) -> Any:
    """Returns the value. A list may stand for an array or a tuple, and a tensor goes to the env's device."""
    if hasattr(original, "is_cuda") and hasattr(value, "is_cuda"):
        return value.to(original.device)
    if isinstance(value, list) and isinstance(original, np.ndarray):
        return np.array(value, original.dtype if original.dtype.kind == "f" else None)
    return tuple(value) if isinstance(value, list) and isinstance(original, tuple) else value
