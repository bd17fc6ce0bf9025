"""Adapts JaxMARL's envs: env.id="JaxMARL/MPE_simple_spread_v3", or one of SMAX's."""

import io
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError, require
from hpcrl.envs.simulators import smax
from hpcrl.envs.simulators.jax_bridge import jax, jax_device, jnp, unbounded_space
from hpcrl.envs.simulators.jax_games import JaxGames
from hpcrl.spaces.spec import MASK

# The other envs reset within their step, or do not follow JaxMARL's own interface.
_FAMILIES = ("MPE_", "overcooked", "hanabi", "switch_riddle")


class _Table(NamedTuple):
    state: Any  # JaxMARL's own
    observation: Any  # by agent
    to_move: Any  # [agents]


class _Game:
    """A JaxMARL env as a `JaxGame`. Its agents act at once, and those that wait choose to do nothing."""

    def __init__(self, env: Any, *, ends_by_time: bool) -> None:
        self._env = env
        self._ends_by_time = ends_by_time
        self.seats = list(env.agents)
        self.action_space = {agent: _action_space(env.action_space(agent)) for agent in self.seats}
        seen = jax.eval_shape(lambda: self.observe(self.reset(jax.random.key(0)))[0])
        self.observation_space = {agent: unbounded_space(seen[agent]) for agent in self.seats}

    def reset(self, key: Any) -> _Table:
        observation, state = self._env.reset(key)
        return _Table(state, self._own(observation), jnp.ones(len(self.seats), bool))

    def _own(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        return {agent: jnp.asarray(observation[agent], jnp.float32) for agent in self.seats}

    def observe(self, table: _Table) -> tuple[Any, Any, Mapping[str, Any]]:
        if not hasattr(self._env, "get_legal_moves"):
            return table.observation, table.to_move, {}
        masks = self._env.get_legal_moves(table.state)
        seen = {
            agent: {"observation": table.observation[agent], MASK: masks[agent].astype(bool)}
            for agent in self.seats
        }
        return seen, table.to_move, {}

    def step(self, key: Any, table: _Table, actions: Any) -> tuple[_Table, Any, Any]:
        observation, state, rewards, dones, _ = self._env.step_env(key, table.state, actions)
        truncated = dones["__all__"] & self._ends_by_time
        to_move = jnp.broadcast_to(~dones["__all__"] | truncated, len(self.seats))
        reward = jnp.stack([jnp.asarray(rewards[agent], jnp.float32).reshape(()) for agent in self.seats])
        return _Table(state, self._own(observation), to_move), reward, truncated


def _action_space(space: Any) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    low, high = (np.broadcast_to(np.float32(bound), space.shape) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def make(
    task: str, *, num_envs: int, device: str, seed: int, render_mode: str | None = None, **kwargs: Any
) -> JaxGames:
    """Returns a tensor game. `kwargs` are the arguments of the env's class."""
    with jax.default_device(jax_device(device)):
        # Its import prints, which would spoil --json, and puts the original streams in place of any others.
        sink = io.StringIO()
        with mock.patch.multiple(sys, stdout=sink, __stdout__=sink, stderr=sys.stderr):
            jaxmarl = require("jaxmarl", "jaxmarl", f"JaxMARL/{task}")
        if task in smax.TASKS:
            return JaxGames(smax.make(jaxmarl, task, kwargs), num_envs, device, seed)
        known = [*smax.TASKS, *(name for name in jaxmarl.registered_envs if name.startswith(_FAMILIES))]
        if task not in known:
            raise InputError(f"hpcrl has no JaxMARL env {task!r}. It has: {', '.join(known)}.")
        env = jaxmarl.make(task, **kwargs)
        return JaxGames(
            _Game(env, ends_by_time=task.startswith(("MPE_", "overcooked"))), num_envs, device, seed
        )
