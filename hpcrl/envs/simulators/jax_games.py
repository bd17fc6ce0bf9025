"""Makes a tensor game of any game that is written in JAX."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from hpcrl.envs.simulators.jax_bridge import for_jax, jax, jax_device, jnp, typed, where_rows

_RESET_SHARE = 8  # a reset is compiled for one match in so many, as few end at any one move
_PASSED_ON = ("teams", "state_space", "reward_space", "is_turn_based")


class JaxGame(Protocol):
    """One match, as pure functions. It may also have the optional members of a tensor game."""

    seats: list[str]
    observation_space: Any  # of all seats, or a dict by seat
    action_space: Any

    def reset(self, key: Any) -> Any:
        """Returns the first state of a match."""

    def observe(self, state: Any) -> tuple[Any, Any, Mapping[str, Any]]:
        """Returns (observation, to_move, extras). No seat is to move once the rules have ended the match."""

    def step(self, key: Any, state: Any, actions: Any) -> tuple[Any, Any, Any]:
        """Returns (state, reward, truncated), and never resets."""


class _Carry(NamedTuple):
    key: Any
    state: Any  # of all matches
    view: Any  # what `observe` gives for those states


class JaxGames:
    """A tensor game of `num_envs` matches of a `JaxGame`."""

    keeps_to_rows = True  # whatever the game does, so the start-up check need not compile it again

    def __init__(self, game: JaxGame, num_envs: int, device: str = "cpu", seed: int = 0) -> None:
        self._game = game
        self._device = jax_device(device)
        self.num_envs = num_envs
        self.device = device
        self.seats = game.seats
        self.single_observation_space = game.observation_space
        self.single_action_space = game.action_space
        vars(self).update({name: getattr(game, name) for name in _PASSED_ON if hasattr(game, name)})
        self._reset_size = -(-num_envs // _RESET_SHARE)
        self._compiled_reset = jax.jit(self._reset)
        self._compiled_step = jax.jit(self._step)
        with jax.default_device(self._device):
            shapes = jax.eval_shape(self._fresh, jax.random.split(jax.random.key(0), num_envs))
            self._carry = _Carry(self._key(seed), *jax.tree.map(self._zeros_like, shapes))

    def _key(self, seed: int) -> Any:
        with jax.default_device(self._device):
            return jax.device_put(jax.random.key(seed), self._device)

    def _zeros_like(self, shape: Any) -> Any:
        return jax.device_put(jnp.zeros(shape.shape, shape.dtype), self._device)

    def reset(self, rows: torch.Tensor, seed: int | None = None) -> tuple[Any, ...]:
        if seed is not None:
            self._carry = self._carry._replace(key=self._key(seed))
        wanted, size = np.flatnonzero(rows.numpy(force=True)), self._reset_size
        padded = np.pad(wanted, (0, -len(wanted) % size), constant_values=self.num_envs)  # which is no row
        for index in padded.astype(np.int32).reshape(-1, size):
            self._carry = self._compiled_reset(self._carry, index)
        return jax.tree.map(torch.from_dlpack, self._carry.view)

    def step(self, actions: Any, rows: torch.Tensor) -> tuple[Any, ...]:
        self._carry, outcome = self._compiled_step(self._carry, jax.tree.map(for_jax, actions), for_jax(rows))
        (observation, to_move, extras), (reward, truncated) = jax.tree.map(
            torch.from_dlpack, (self._carry.view, outcome)
        )
        return observation, to_move, reward, truncated, extras

    def _fresh(self, keys: Any) -> tuple[Any, Any]:
        state = jax.vmap(self._game.reset)(keys)
        return state, jax.vmap(self._game.observe)(state)

    def _reset(self, carry: _Carry, index: Any) -> _Carry:
        key, own = jax.random.split(carry.key)
        state, view = jax.tree.map(
            lambda old, new: old.at[index].set(typed(new, old.dtype), mode="drop"),
            (carry.state, carry.view),
            self._fresh(jax.random.split(own, len(index))),
        )
        return _Carry(key, state, view)

    def _step(self, carry: _Carry, actions: Any, rows: Any) -> tuple[_Carry, tuple[Any, Any]]:
        key, own = jax.random.split(carry.key)
        keys = jax.random.split(own, self.num_envs)
        state, reward, truncated = jax.vmap(self._game.step)(keys, carry.state, actions)
        state = jax.tree.map(functools.partial(where_rows, rows), state, carry.state)
        # The state keeps the types that a reset gives it, or each function would be compiled twice.
        state = jax.tree.map(lambda new, old: typed(new, old.dtype), state, carry.state)
        view = jax.tree.map(
            lambda new, old: typed(new, old.dtype), jax.vmap(self._game.observe)(state), carry.view
        )
        return _Carry(key, state, view), (reward.astype(jnp.float32), truncated.astype(bool))
