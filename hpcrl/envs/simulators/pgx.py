"""Adapts pgx's board and card games: env.id="pgx/connect_four"."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from hpcrl.core.errors import InputError, require
from hpcrl.envs.simulators.jax_bridge import JaxEnvs, jax, jax_device, jnp, unbounded_space
from hpcrl.envs.simulators.jax_games import JaxGames
from hpcrl.spaces.spec import MASK


class _Table(NamedTuple):
    state: Any  # pgx's own
    first: Any  # the player that began. pgx draws it at random, but here it has the first seat.


class _Game:
    """A pgx env of several players as a `JaxGame`. A seat sees `observation`, `seat` and its mask."""

    is_turn_based = True

    def __init__(self, env: Any) -> None:
        self._env = env
        self.seats = [f"player_{seat}" for seat in range(env.num_players)]
        self.observation_space, self.action_space = _spaces(env, seat=spaces.Discrete(env.num_players))

    def reset(self, key: Any) -> _Table:
        state = self._env.init(key)
        return _Table(state, state.current_player)

    def observe(self, table: _Table) -> tuple[Any, Any, Mapping[str, Any]]:
        state, count = table.state, len(self.seats)
        seat = (state.current_player - table.first) % count
        return _seen(state) | {"seat": seat}, (jnp.arange(count) == seat) & ~state.terminated, {}

    def step(self, key: Any, table: _Table, actions: Any) -> tuple[_Table, Any, Any]:
        state = self._env.step(table.state, actions, key)
        players = (jnp.arange(len(self.seats)) + table.first) % len(self.seats)
        return table._replace(state=state), state.rewards[players], state.truncated


class _Solitaire:
    """A pgx env of one player, such as 2048, as a `JaxEnv`."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space, self.action_space = _spaces(env)

    def reset(self, key: Any, params: Mapping[str, Any]) -> tuple[Any, Any]:
        state = self._env.init(key)
        return _seen(state), state

    def step(self, key: Any, state: Any, action: Any, params: Mapping[str, Any]) -> tuple[Any, ...]:
        state = self._env.step(state, action, key)
        return _seen(state), state, state.rewards[0], state.terminated, state.truncated, {}


def _seen(state: Any) -> dict[str, Any]:
    return {"observation": state.observation, MASK: state.legal_action_mask}


def _spaces(env: Any, **more: spaces.Space) -> tuple[spaces.Space, spaces.Space]:
    state = jax.eval_shape(env.init, jax.random.key(0))
    (options,) = state.legal_action_mask.shape
    seen = {"observation": unbounded_space(state.observation), MASK: spaces.MultiBinary(options), **more}
    return spaces.Dict(seen), spaces.Discrete(options)


def make(
    task: str, *, num_envs: int, device: str, seed: int, render_mode: str | None = None, **kwargs: Any
) -> Any:
    """Returns a tensor game or, if the game has one player, a tensor env."""
    pgx = require("pgx", "pgx", f"pgx/{task}")
    if task not in pgx.available_envs():
        raise InputError(f"pgx has no game {task!r}. It has: {', '.join(pgx.available_envs())}.")
    if kwargs:
        raise InputError(f"pgx's games have no settings. Leave out env.kwargs ({', '.join(kwargs)}).")
    with jax.default_device(jax_device(device)):
        env = pgx.make(task)
        if env.num_players == 1:
            return JaxEnvs(_Solitaire(env), num_envs, device, seed)
        return JaxGames(_Game(env), num_envs, device, seed)
