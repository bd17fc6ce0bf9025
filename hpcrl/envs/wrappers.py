"""Applies the config's wrappers, and looks into a stack of wrappers."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from hpcrl.config.arguments import restored
from hpcrl.config.fields import CallConfig
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError


def wrapped(env: Any, wrappers: Sequence[CallConfig], key: str) -> Any:
    """Returns the env inside the wrappers, innermost first. `key` is the config key that lists them."""
    for wrapper in wrappers:
        wrap, kwargs = resolve(wrapper.name, key), restored(wrapper.kwargs, key)
        if not callable(wrap):
            raise InputError(f"{key}: {wrapper.name} must be a class or a function that takes an env.")
        _require_kind(wrap, env, f"{key}: {wrapper.name}")
        signature = inspect.signature(wrap)
        try:
            signature.bind(env, **kwargs)
        except TypeError as error:
            raise InputError(
                f"{key}: {wrapper.name} cannot take an env and these kwargs ({error}). "
                f"Its parameters are: {', '.join(signature.parameters)}."
            ) from None
        parameters = signature.parameters
        for name in [name for name in kwargs if name in parameters and isinstance(kwargs[name], list)]:
            annotation = str(parameters[name].annotation)  # a list may stand for these, as in --set
            if re.search("ndarray|NDArray", annotation):
                kwargs[name] = np.array(kwargs[name])
            elif re.search("[Tt]uple", annotation):
                kwargs[name] = tuple(kwargs[name])
        env = wrap(env, **kwargs)
        if not hasattr(env, "step"):
            raise InputError(f"{key}: {wrapper.name} returned {env!r:.60}. It must return an env.")
    return env


def _require_kind(wrap: Any, env: Any, name: str) -> None:
    is_vector = isinstance(env, VectorEnv)
    if isinstance(wrap, type) and issubclass(wrap, gymnasium.Env if is_vector else VectorEnv):
        theirs, ours = ("single", "vector") if is_vector else ("vector", "single")
        raise InputError(
            f"{name} is for a {theirs} env, but this is a {ours} env. Gymnasium has the wrappers for vector "
            "envs in gymnasium.wrappers.vector, and the others in gymnasium.wrappers."
        )
    is_gymnasiums = isinstance(wrap, type) and issubclass(wrap, gymnasium.Wrapper)
    if is_gymnasiums and hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env):
        raise InputError(
            f"{name} is for a Gymnasium env, but this is a PettingZoo env. Use a wrapper that is made for "
            "those, such as a subclass of one in pettingzoo.utils.wrappers."
        )


def layers(env: Any) -> list[Any]:
    """Returns the env's wrappers, outermost first, and then the bare env."""
    own = getattr(env, "__dict__", {})
    inner = own.get("env", own.get("gym_env"))  # the second is shimmy's
    return [env, *layers(inner)] if hasattr(inner, "step") else [env]


def outermost(env: Any, name: str) -> Any:
    """Returns the attribute of the outermost wrapper or env that has it, or None."""
    return first_attribute(layers(env), name)


def first_attribute(parts: Sequence[Any], name: str) -> Any:
    """Returns the attribute of the first of the wrappers or envs that has it, or None."""
    return next((value for part in parts if (value := getattr(part, name, None)) is not None), None)
