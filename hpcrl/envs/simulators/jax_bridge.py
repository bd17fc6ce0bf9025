"""Makes a tensor env of any env that is written in JAX. Arrays pass to and from torch without copies."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from hpcrl.core.errors import InputError, SpaceError, require

jax = require("jax", "jax", "An env in JAX")
jnp = jax.numpy

# JAX reads both at its first computation. It would take most of the GPU's memory, which torch needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# torch waits for each step at once, so handing it to another thread only costs time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class JaxEnv(Protocol):
    """One env, as pure functions. It may also have the members that docs/how-to/jax-envs.md lists."""

    action_space: gymnasium.Space

    def reset(self, key: Any, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns the first observation and state of an episode."""

    def step(self, key: Any, state: Any, action: Any, params: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns (observation, state, reward, terminated, truncated, info), and never resets."""


class _Carry(NamedTuple):
    key: Any
    state: Any  # of all envs
    age: Any  # [E]: the steps that count towards the time limit
    # A reset can cost hundreds of steps, and JAX resets all envs or none. So each env has the observation and
    # state of its next episode ready, and all are drawn anew when an env needs a second one.
    spare: Any
    is_spent: Any  # [E]


def jax_device(device: str) -> Any:
    """Returns JAX's name for a torch device."""
    wanted = torch.device(device)
    if wanted.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    index = torch.cuda.current_device() if wanted.index is None else wanted.index
    try:
        return {one.local_hardware_id: one for one in jax.local_devices(backend="gpu")}[index]
    except (RuntimeError, KeyError):
        raise InputError(
            f"This rank trains on {device}, but JAX {jax.__version__} cannot use that GPU. Install JAX for "
            "the CUDA version of your torch, as with pip install 'jax[cuda12]', and leave JAX_PLATFORMS "
            'unset. To train without the GPU, set learner.device="cpu".'
        ) from None


class JaxEnvs:
    """A tensor env of `num_envs` copies of a `JaxEnv`. Each entry of the env's `params` is an attribute."""

    _carry: _Carry  # from the first reset on

    def __init__(self, env: JaxEnv, num_envs: int, device: str = "cpu", seed: int = 0) -> None:
        # Not `self.env`, where run.set_env would set attributes that the compiled step never reads again.
        self._env, self.num_envs, self.device, self._seed = env, num_envs, device, seed
        self._device = jax_device(device)
        self._defaults = dict(getattr(env, "params", {}))
        self._limit_name = getattr(env, "time_limit_param", "max_episode_steps")
        # Params are compiled in as constants until they are set. From then on they are arguments.
        self._changed: dict[str, Any] = {}
        self._compiled_reset = jax.jit(self._reset)
        self._compiled_step = jax.jit(self._step, donate_argnums=0)
        self.single_action_space = env.action_space
        self.single_observation_space = getattr(env, "observation_space", None) or unbounded_space(
            jax.eval_shape(lambda: env.reset(jax.random.key(0), self._defaults)[0])
        )
        if taken := [name for name in self._defaults if hasattr(self, name)]:
            raise InputError(f"The env's params cannot have the name {taken[0]!r}. Give it another.")
        vars(self).update(self._defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_defaults", ()):
            typed = like_param(f"run.set_env: {name}", self._defaults[name], value)
            self._changed[name] = jax.device_put(typed, self._device)
            if "_carry" in vars(self):  # the spare first states were drawn with the old value
                self._carry = self._carry._replace(is_spent=self._carry.is_spent | True)
        vars(self)[name] = value

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is None and hasattr(self, "_carry"):
            key = self._carry.key
        else:
            with jax.default_device(self._device):
                key = jax.device_put(jax.random.key(self._seed if seed is None else seed), self._device)
        self._carry, observation = self._compiled_reset(key, self._changed)
        return jax.tree.map(torch.from_dlpack, observation), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        action = jax.tree.map(for_jax, action)
        vars(self)["_carry"], result = self._compiled_step(self._carry, action, self._changed)
        return jax.tree.map(torch.from_dlpack, result)

    def stagger(self) -> None:
        """Gives each episode a random age, so that the envs do not all reach their time limit together."""
        if (limit := (self._defaults | self._changed).get(self._limit_name)) is not None:
            key, own = jax.random.split(self._carry.key)
            age = jax.random.randint(own, (self.num_envs,), 0, int(limit), jnp.int32)
            self._carry = self._carry._replace(key=key, age=age)

    def render(self) -> np.ndarray | None:
        if not hasattr(self._env, "render"):
            return None
        return self._env.render(
            jax.tree.map(lambda one: one[0], self._carry.state), self._defaults | self._changed
        )

    def _reset_all(self, key: Any, params: dict[str, Any]) -> tuple[Any, Any]:
        result = jax.vmap(lambda one: self._env.reset(one, params))(jax.random.split(key, self.num_envs))
        return _named(result, "reset", "observation, state")

    def _reset(self, key: Any, changed: dict[str, Any]) -> tuple[_Carry, Any]:
        key, own = jax.random.split(key)
        observation, state = first = self._reset_all(own, self._defaults | changed)
        carry = _Carry(key, state, jnp.zeros(self.num_envs, jnp.int32), first, jnp.ones(self.num_envs, bool))
        # The state takes the types that a step gives it, or the second step would be compiled anew.
        action = jax.tree.map(np.asarray, batch_space(self.single_action_space, self.num_envs).sample())
        later = jax.eval_shape(self._step, carry, action, changed)[0]
        return jax.tree.map(lambda one, like: typed(one, like.dtype), carry, later), observation

    def _step(self, carry: _Carry, action: Any, changed: dict[str, Any]) -> tuple[_Carry, tuple[Any, ...]]:
        key, for_step, for_reset = jax.random.split(carry.key, 3)
        params, keys = self._defaults | changed, jax.random.split(for_step, self.num_envs)
        result = jax.vmap(lambda k, s, a: self._env.step(k, s, a, params))(keys, carry.state, action)
        final, state, reward, terminated, truncated, info = _named(
            result, "step", "observation, state, reward, terminated, truncated, info"
        )
        terminated, truncated = (one.astype(bool).reshape(-1) for one in (terminated, truncated))
        age = carry.age + 1
        if (limit := params.get(self._limit_name)) is not None:
            truncated |= age >= limit
        ended = terminated | truncated
        spare, is_spent = jax.lax.cond(
            (ended & carry.is_spent).any(),
            lambda: (self._reset_all(for_reset, params), ended),
            lambda: (carry.spare, carry.is_spent | ended),
        )
        observation, state = jax.tree.map(functools.partial(where_rows, ended), spare, (final, state))
        result = observation, reward.astype(jnp.float32), terminated, truncated, {**info, "final_obs": final}
        carry = _Carry(key, state, jnp.where(ended, 0, age), spare, is_spent)
        return jax.tree.map(lambda one: typed(one, one.dtype), carry), result


def unbounded_space(observation: Any) -> gymnasium.Space:
    """Returns a space for an array, or for a dict or tuple of them, that has only their shapes and types."""
    if isinstance(observation, Mapping):
        return spaces.Dict({name: unbounded_space(one) for name, one in observation.items()})
    if isinstance(observation, tuple | list):
        return spaces.Tuple(map(unbounded_space, observation))
    dtype, shape = observation.dtype, observation.shape
    if dtype.kind in "bu":
        return spaces.Box(0, 1 if dtype.kind == "b" else np.iinfo(dtype).max, shape, dtype)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def for_jax(tensor: torch.Tensor) -> Any:
    # On a CPU, a NumPy view of the tensor reaches JAX five times sooner than DLPack's.
    return tensor.numpy() if tensor.is_cpu else jax.dlpack.from_dlpack(tensor.contiguous())


def where_rows(flags: Any, new: Any, old: Any) -> Any:
    return jnp.where(flags.reshape(-1, *[1] * (old.ndim - 1)), new, old)


def typed(array: Any, dtype: Any) -> Any:
    """Returns the array with a firm type. One that began as a Python number has a weak one."""
    return array if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(array, dtype)


def _named(result: Any, method: str, names: str) -> Any:
    if not (isinstance(result, tuple) and len(result) == len(names.split(","))):
        raise SpaceError(f"A JAX env's {method}() must return ({names}).")
    return result


def like_param(key: str, default: Any, value: Any) -> np.ndarray:
    """Returns a value in the shape and type of the param's default. `key` says where it was given."""
    wanted, given = np.asarray(default), np.asarray(value)
    is_number = given.dtype.kind in "biuf" and given.shape == wanted.shape
    if not is_number or (wanted.dtype.kind != "f" and (given.astype(wanted.dtype) != given).any()):
        raise InputError(f"{key} must have the shape and type of its default, {default!r}, but is {value!r}.")
    return given.astype(wanted.dtype)
