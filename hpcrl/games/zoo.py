"""This module adapts PettingZoo's parallel and turn-based (AEC) envs to the `Game` interface."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import SpaceError
from hpcrl.games.base import Game
from hpcrl.spaces.spec import MASK, Spec, reward_channels


class _ZooGame(Game):
    has_info = True

    def __init__(self, env: Any) -> None:
        self._env, self._agents = env, list(env.possible_agents)
        self.seats = list(map(str, self._agents))
        self._numbers = {agent: seat for seat, agent in enumerate(self._agents)}
        self.teams = getattr(env.unwrapped, "teams", None)
        masked, channels = self._probe(), reward_channels(env)
        self._specs = [
            Spec.of(
                env.observation_space(one), env.action_space(one), masked=masked, reward_channels=channels
            )
            for one in self._agents
        ]
        self.spec = self._specs[0]

    @property
    def specs(self) -> list[Spec]:
        return self._specs

    def _probe(self) -> bool:
        """Resets the env, and returns whether it gives action masks in `info`."""
        raise NotImplementedError

    def _start_returns(self) -> None:
        super()._start_returns()
        self._cut_short: set[int] = set()

    def is_truncated(self, seat: int) -> bool:
        return seat in self._cut_short

    def _pay(self, rewards: Mapping[Any, Any]) -> None:
        for agent, reward in rewards.items():
            if np.ndim(reward) or reward:
                self.returns[self._numbers[agent]] += self.spec.rewards([reward])[0]

    @property
    def configurable(self) -> Any:
        return self._env

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()


class ParallelGame(_ZooGame):
    """A PettingZoo `ParallelEnv`, in which all live agents act at once."""

    def _probe(self) -> bool:
        self._reset(0)
        return any(MASK in info for info in self._infos.values())

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        self._reset(seed)

    def _reset(self, seed: int | None) -> None:
        with self._reading("reset() must return (observations, infos)", result := self._env.reset(seed=seed)):
            self._seen, self._infos = map(dict, result)
            self._done: set[Any] = set()
            self.to_move = [self._numbers[agent] for agent in self._env.agents]

    @contextlib.contextmanager
    def _reading(self, rule: str, result: Any) -> Iterator[None]:
        """Explains the errors that come of a result which does not follow PettingZoo's API."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError):
            raise SpaceError(
                f"The env's {rule}, each a dict by agent, and all agents must be among its possible_agents, "
                f"{self._agents}. It returned {result!r:.300}, and its `agents` are "
                f"{getattr(self._env, 'agents', 'missing')}."
            ) from None

    def state_space(self) -> spaces.Space | None:
        try:
            state = self._env.state()
        except NotImplementedError:
            return None
        except AttributeError as error:  # PettingZoo's own message reads the env's `metadata`
            if error.name != "metadata":
                raise
            return None
        declared = getattr(self._env, "state_space", None)
        if isinstance(declared, spaces.Space):
            return declared
        return None if state is None else _space_like(state)

    def state(self) -> Any:
        return self._env.state()

    def observe(self, seat: int) -> tuple[Any, Any]:
        return self._seen[self._agents[seat]], self.info(seat).get(MASK)

    def info(self, seat: int) -> Mapping[str, Any]:
        return self._infos.get(self._agents[seat], {})

    def play(self, moves: Mapping[int, Any]) -> None:
        actions = {self._agents[seat]: action for seat, action in moves.items()}
        result = self._env.step(actions)
        with self._reading(
            "step() must return (observations, rewards, terminations, truncations, infos)", result
        ):
            observations, rewards, terminations, truncations, infos = result
            self._seen |= observations
            self._infos |= infos
            self._pay(rewards)
            terminated, truncated = self._flagged(terminations), self._flagged(truncations)
            # Some envs leave finished agents among their `agents`. One that is observed again has come back.
            self._done = (self._done - observations.keys()) | terminated | truncated
            self.to_move = [self._numbers[agent] for agent in self._env.agents if agent not in self._done]
        cut_short = {self._numbers[agent] for agent in actions.keys() & (truncated - terminated)}
        self._cut_short = (self._cut_short - moves.keys()) | cut_short

    def _flagged(self, flags: Mapping[Any, Any]) -> set[Any]:
        """Returns the agents whose flag is set. Envs that were written for RLlib have one flag for all."""
        return {agent for agent in self._agents if flags.get(agent) or flags.get("__all__")}


def _space_like(state: Any) -> spaces.Space:
    """Returns a space for an env that gives a state but declares none."""
    if isinstance(state, Mapping):
        return spaces.Dict({key: _space_like(part) for key, part in state.items()})
    array = np.asarray(state)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape)


class TurnBasedGame(_ZooGame):
    """A PettingZoo `AECEnv`, in which the agents act in turn."""

    is_turn_based = True

    def _probe(self) -> bool:
        self._env.reset(seed=0)
        return MASK in self._env.infos[self._env.agent_selection]

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        self._env.reset(seed=seed)
        self._last: dict[int, tuple[Any, Any]] = {}  # the last observation of each finished seat
        self._last_infos: dict[int, Mapping[str, Any]] = {}
        self._skip_finished()

    def observe(self, seat: int) -> tuple[Any, Any]:
        agent = self._agents[seat]
        if seat in self._last:
            return self._last[seat]
        return self._env.observe(agent), self.info(seat).get(MASK)

    def info(self, seat: int) -> Mapping[str, Any]:
        return self._last_infos[seat] if seat in self._last_infos else self._env.infos[self._agents[seat]]

    def play(self, moves: Mapping[int, Any]) -> None:
        self._env.step(moves[self.to_move[0]])
        self._pay(self._env.rewards)
        self._skip_finished()

    def _skip_finished(self) -> None:
        """Steps finished agents with None, as the AEC API requires, until a live agent is to move."""
        env = self._env
        while env.agents:
            agent = env.agent_selection
            seat, terminated = self._numbers[agent], env.terminations[agent]
            if not (terminated or env.truncations[agent]):
                self.to_move = [seat]
                return
            self._cut_short |= set() if terminated else {seat}
            self._last[seat], self._last_infos[seat] = self.observe(seat), self.info(seat)
            env.step(None)
        self.to_move = []

    def describe(self, seat: int) -> str:
        observation = self.observe(seat)[0]
        board = np.asarray(
            observation.get("observation", ()) if isinstance(observation, Mapping) else observation
        )
        if board.ndim == 3 and board.shape[2] == 2:  # planes of the seat's stones and the opponent's
            rows = np.where(board[..., 0], "X", np.where(board[..., 1], "O", "."))
            return "\n".join([*map(" ".join, rows), "You are X."])
        if "ansi" in self._env.metadata.get("render_modes", ()):
            self._env.unwrapped.render_mode = "ansi"
            return str(self._env.render())
        return str(board)
