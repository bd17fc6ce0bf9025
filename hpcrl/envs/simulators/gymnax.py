"""Adapts gymnax's envs: env.id="gymnax/CartPole-v1"."""

import dataclasses
import importlib.metadata
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError, require


class _Task:
    """A gymnax env as a `JaxEnv`."""

    time_limit_param = "max_steps_in_episode"

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        # The other fields are static, so they cannot change while a compiled step runs.
        traced = [one.name for one in dataclasses.fields(params) if one.metadata.get("pytree_node", True)]
        self.params = {name: value for name in traced if (value := getattr(params, name)) is not None}
        self.action_space = _space(env.action_space(params))
        self.observation_space = _space(env.observation_space(params), is_observed=True)

    def reset(self, key: Any, params: Mapping[str, Any]) -> tuple[Any, Any]:
        return self._env.reset_env(key, self._params.replace(**params))

    def step(self, key: Any, state: Any, action: Any, params: Mapping[str, Any]) -> tuple[Any, ...]:
        own = self._params.replace(**params)
        observation, state, reward, terminated, info = self._env.step_env(key, state, action, own)
        info = {name: value for name, value in info.items() if name != "discount"}  # `terminated` says that
        return observation, state, reward, terminated, False, info


def make(
    task: str, *, num_envs: int, device: str, seed: int, render_mode: str | None = None, **kwargs: Any
) -> Any:
    """Returns a tensor env. Each of `kwargs` is an argument of the task's class, or one of its params."""
    require("jax", "gymnax", f"gymnax/{task}")
    # The bridge sets JAX up, so it comes first: importing gymnax makes arrays, which starts JAX.
    from hpcrl.envs.simulators.jax_bridge import JaxEnvs, jax, jax_device, like_param

    gymnax = require("gymnax", "gymnax", f"gymnax/{task}")
    if (version := importlib.metadata.version("gymnax")).startswith("0."):
        raise InputError(
            f"gymnax {version} loses final observations, and takes time limits for terminations. Install a "
            "newer one: pip install 'gymnax>=1.0.1'. It needs gymnasium below 1.4, so leave out any "
            "constraint on that."
        )
    if task not in gymnax.registered_envs:
        raise InputError(f"gymnax has no task {task!r}. It has: {', '.join(gymnax.registered_envs)}.")
    if task == "MNISTBandit-bsuite" and len(list(Path("/tmp/mnist").glob("*-ubyte.gz"))) < 4:
        # gymnax would download them now, in every process at once and to the same files.
        raise InputError(
            f"gymnax/{task} needs MNIST in /tmp/mnist of each node. This command fetches it: "
            f"{sys.executable} -c 'import gymnax; gymnax.make(\"{task}\")'"
        )
    parameters = inspect.signature(gymnax.registration._registry[task]).parameters.values()
    arguments = [one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    with jax.default_device(jax_device(device)):
        env, params = gymnax.make(task, **{name: kwargs.pop(name) for name in arguments if name in kwargs})
        _require_plain(env, task)
        defaults = {one.name: getattr(params, one.name) for one in dataclasses.fields(params)}
        for name, value in kwargs.items():
            if name not in defaults:
                known = ", ".join(sorted({*arguments, *defaults}))
                raise InputError(f"env.kwargs: gymnax/{task} has no setting {name!r}. It has: {known}.")
            if defaults[name] is not None:
                value = like_param(f"env.kwargs.{name}", defaults[name], value)
                value = jax.numpy.asarray(value) if value.ndim else value.item()
            params = params.replace(**{name: value})
        return JaxEnvs(_Task(env, params), num_envs, device, seed)


def _require_plain(env: Any, task: str) -> None:
    """Refuses a user's task that changes what the bridge does in gymnax's place."""
    for name in ("reset", "step", "is_truncated"):
        if not getattr(getattr(type(env), name, None), "__module__", "").startswith("gymnax.environments."):
            raise InputError(
                f"gymnax/{task} is a wrapper or has its own {name}(), but hpcrl calls only reset_env() and "
                "step_env(), and truncates at max_steps_in_episode. Move the change into those, or return "
                "JaxEnvs from env.factory."
            )


def _space(space: Any, *, is_observed: bool = False) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, Mapping):
            return spaces.Dict(
                {name: _space(one, is_observed=is_observed) for name, one in space.spaces.items()}
            )
        return spaces.Tuple(_space(one, is_observed=is_observed) for one in space.spaces)
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    # Several tasks leave the bounds of their vectors, and one gives floats for its integers.
    if is_observed and len(shape) < 2:
        return spaces.Box(-np.inf, np.inf, shape, np.float32)
    dtype = np.dtype(np.float32 if is_observed and np.dtype(space.dtype).kind == "i" else space.dtype)
    low, high = (np.broadcast_to(np.asarray(one, dtype), shape) for one in (space.low, space.high))
    return spaces.Box(low, high, shape, dtype.type)
