"""Adapts MuJoCo Playground's tasks: env.id="Playground/CartpoleBalance"."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError, require

require("jax", "playground", "MuJoCo Playground")  # the bridge would name an extra that is not enough
from hpcrl.envs.simulators.jax_bridge import JaxEnvs, jax, jax_device, jnp  # noqa: E402
from hpcrl.envs.simulators.overrides import override  # noqa: E402


class _Task:
    """A Playground env as a `JaxEnv`. Playground's own wrappers would reuse each env's first state."""

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        self._env, self._repeat = env, action_repeat
        self.params = {"max_episode_steps": math.ceil(episode_length / action_repeat)}
        self.action_space: spaces.Space = spaces.Box(-1, 1, (env.action_size,), np.float32)

    def reset(self, key: Any, params: Mapping[str, Any]) -> tuple[Any, Any]:
        state = self._env.reset(jax.random.key_data(key))  # the tasks keep keys of the older kind
        return state.obs, state

    def step(self, key: Any, state: Any, action: Any, params: Mapping[str, Any]) -> tuple[Any, ...]:
        def once(state: Any, _: None) -> tuple[Any, Any]:
            state = self._env.step(state, action)
            return state, (state.reward, state.done > 0)

        state, (rewards, done) = jax.lax.scan(once, state, length=self._repeat)
        is_running = jnp.cumsum(done) - done == 0
        # The tasks end an episode whose physics has diverged, and leave the NaNs in its last step.
        observation, reward = jax.tree.map(
            lambda one: jnp.where(done.any() & ~jnp.isfinite(one), 0, one),
            (state.obs, jnp.where(is_running, rewards, 0)),
        )
        return observation, state, reward.sum(), done.any(), False, {"metrics": state.metrics}

    def render(self, state: Any, params: Mapping[str, Any]) -> np.ndarray:
        return self._env.render(state)


def make(
    task: str, *, num_envs: int, device: str, seed: int, render_mode: str | None = None, **kwargs: Any
) -> JaxEnvs:
    """Returns a tensor env. `kwargs` change the task's config, with dots or dicts for its inner keys."""
    playground = require("mujoco_playground", "playground", f"Playground/{task}")
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    if task not in (tasks := [name for suite in suites for name in suite.ALL_ENVS]):
        raise InputError(f"Playground has no task {task!r}. It has: {', '.join(tasks)}.")
    if task not in suites[0].ALL_ENVS and not playground._src.mjx_env.MENAGERIE_PATH.exists():
        # Playground would clone them now, in every rank at once.
        raise InputError(
            f"Playground/{task} needs the robots of MuJoCo Menagerie. Fetch them once, on a machine that has "
            f"a network: {sys.executable} -c 'from mujoco_playground._src import mjx_env; "
            "mjx_env.ensure_menagerie_exists()'"
        )
    config = playground.registry.get_default_config(task)
    if "impl" in config:
        config.impl = "jax"  # Warp's state has parts that all envs share, which a reset of some would spoil
    override(config, kwargs)
    if config.get("impl", "jax") != "jax" or config.get("vision"):
        raise InputError(f'Playground/{task} runs only with impl="jax", and so without vision.')
    if config.episode_length < 1 or config.action_repeat < 1:
        raise InputError("env.kwargs: episode_length and action_repeat must be at least 1.")
    with jax.default_device(jax_device(device)):
        env = playground.registry.load(task, config)
        return JaxEnvs(_Task(env, config.episode_length, config.action_repeat), num_envs, device, seed)
