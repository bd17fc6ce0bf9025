"""This module adapts Gymnasium envs that hold their agents in tuples, as lbforaging and rware do."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import SpaceError
from hpcrl.games.base import Game
from hpcrl.spaces.spec import Spec, require_finite


def has_agent_tuples(env: Any) -> bool:
    """Returns whether the env's observation and action spaces are Tuples of one length, above 1."""
    both: list[Any] = [env.observation_space, env.action_space] if isinstance(env, gymnasium.Env) else [None]
    return all(isinstance(one, spaces.Tuple) for one in both) and len(both[0]) == len(both[1]) > 1


def tuple_seats(count: int) -> list[str]:
    return [f"agent_{seat}" for seat in range(count)]


class TupleGame(Game):
    """A Gymnasium env with an observation, an action and a reward for each agent. All end together."""

    has_info = True

    def __init__(self, env: Any) -> None:
        self._env, self._specs = env, list(map(Spec.of, env.observation_space, env.action_space))
        self.seats, self.spec = tuple_seats(len(self._specs)), self._specs[0]

    @property
    def specs(self) -> list[Spec]:
        return self._specs

    @property
    def configurable(self) -> Any:
        return self._env

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        self._seen, self._info = self._env.reset(seed=seed)
        self.to_move = range(len(self.seats))

    def observe(self, seat: int) -> tuple[Any, Any]:
        return self._seen[seat], None

    def info(self, seat: int) -> Mapping[str, Any]:
        return self._info

    def play(self, moves: Mapping[int, Any]) -> None:
        actions = tuple(moves[seat] for seat in self.to_move)
        self._seen, rewards, terminated, truncated, self._info = self._env.step(actions)
        if np.size(rewards) not in (1, len(self.seats)):
            raise SpaceError(f"The env gave the reward {rewards!r:.100}. Give one number, or one per agent.")
        self.returns[:, 0] += np.ravel(rewards)
        require_finite("reward", self.returns)
        self.truncated = bool(np.all(truncated) and not np.all(terminated))
        self.to_move = () if self.truncated or np.all(terminated) else self.to_move

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()
