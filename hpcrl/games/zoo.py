"""This module adapts PettingZoo's parallel and turn-based (AEC) envs to the `Game` interface."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError, SpaceError
from hpcrl.games.base import Game
from hpcrl.spaces.spec import MASK, Spec, reward_channels
from hpcrl.spaces.structure import UNSTRUCTURED, Structure

_MAX_IDLE_STEPS = 10_000  # steps in a row in which all agents may wait


class _ZooGame(Game):
    has_info = True

    def __init__(self, env: Any, masks: bool | None = None, structure: Structure = UNSTRUCTURED) -> None:
        """`masks` is the value of env.masks."""
        if not getattr(env, "possible_agents", None):
            raise InputError(
                "The env has no possible_agents, which a team or a league needs to size its networks. "
                "Set that attribute, when the env is made, to a list of all agents that can ever appear."
            )
        self._env, self._agents = env, list(env.possible_agents)
        self.seats = list(map(str, self._agents))
        self._numbers = {agent: seat for seat, agent in enumerate(self._agents)}
        self.teams = getattr(env.unwrapped, "teams", None)
        self._ignores_masks = masks is False
        gives_masks = any(MASK in info for info in self._first_infos().values())
        masked = gives_masks if masks is None else masks
        channels = reward_channels(env)
        self._specs = [
            Spec.of(
                env.observation_space(one),
                env.action_space(one),
                masked=masked,
                reward_channels=channels,
                structure=structure,
            )
            for one in self._agents
        ]
        self.spec = self._specs[0]

    @property
    def specs(self) -> list[Spec]:
        return self._specs

    def _first_infos(self) -> Mapping[Any, Mapping[str, Any]]:
        """Resets the env, and returns each agent's `info`."""
        raise NotImplementedError

    def _mask_in(self, info: Mapping[str, Any]) -> Any:
        return None if self._ignores_masks else info.get(MASK)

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
    """A PettingZoo `ParallelEnv`, in which all agents that are live and observed act at once."""

    def _first_infos(self) -> Mapping[Any, Mapping[str, Any]]:
        self._reset(0)
        return self._infos

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        self._reset(seed)
        self._skip_idle_steps()

    def _reset(self, seed: int | None) -> None:
        self._views: dict[Any, tuple[Any, Any]] = {}  # by agent: its last observation, and that step's mask
        self._infos: dict[Any, dict[str, Any]] = {}
        self._done: set[Any] = set()
        self._last_cut: set[Any] = set()  # the agents that the latest step truncated
        with self._reading("reset() must return (observations, infos)", result := self._env.reset(seed=seed)):
            observations, infos = map(dict, result)
            self._read(observations, infos, acted=())

    def _read(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], acted: Iterable[Any]) -> None:
        """Takes in what a reset or a step told the agents, and decides which of them act next."""
        self._observed = set(observations)
        self._live = {agent: self._numbers[agent] for agent in self._env.agents if agent not in self._done}
        active = [agent for agent in self._live if agent in observations]
        self.to_move = [self._live[agent] for agent in active]
        for agent, observation in observations.items():
            self._views[agent] = observation, self._mask_in(infos.get(agent) or {})
        # An agent that waits or has left keeps its last info, for the episode's numbers.
        for agent in (*acted, *active):
            self._infos[agent] = {}
        for agent in self._agents:
            self._infos.setdefault(agent, {}).update(infos.get(agent) or {})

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
        return self._views[self._agents[seat]]

    def info(self, seat: int) -> Mapping[str, Any]:
        return self._infos.get(self._agents[seat], {})

    def play(self, moves: Mapping[int, Any]) -> None:
        self._step({self._agents[seat]: action for seat, action in moves.items()})
        self._skip_idle_steps()

    def _skip_idle_steps(self) -> None:
        """Steps the env without actions while all its live agents wait."""
        for _ in range(_MAX_IDLE_STEPS):
            if self.to_move or not self._live:
                return
            self._step({})
        raise SpaceError(
            f"The env gave no observation for {_MAX_IDLE_STEPS:,} steps, though {list(self._live)} are still "
            "among its `agents`. Observe an agent that is to act, and end one that is not."
        )

    def interrupted(self, acted: Sequence[int]) -> Sequence[int]:
        if not self._last_cut:
            return []
        return sorted(self._numbers[agent] for agent in self._last_cut & self._observed) or acted

    def _step(self, actions: dict[Any, Any]) -> None:
        were_live, acted = self._live, list(actions)
        result = self._env.step(actions)
        with self._reading(
            "step() must return (observations, rewards, terminations, truncations, infos)", result
        ):
            observations, rewards, terminations, truncations, infos = result
            self._pay(rewards)
            terminated, truncated = self._flagged(terminations), self._flagged(truncations)
            # Some envs leave finished agents among their `agents`. One that is observed again has come back.
            self._done = (self._done - observations.keys()) | terminated | truncated
            self._read(observations, infos, acted)
        self._last_cut = were_live.keys() & (truncated - terminated)
        self._cut_short.difference_update(were_live.values())
        self._cut_short.update(were_live[agent] for agent in self._last_cut)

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

    def _first_infos(self) -> Mapping[Any, Mapping[str, Any]]:
        self._env.reset(seed=0)
        return self._env.infos

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        self._env.reset(seed=seed)
        self._last: dict[int, tuple[Any, Any]] = {}  # the last observation of each finished seat
        self._last_infos: dict[int, Mapping[str, Any]] = {}
        self._skip_finished()

    def interrupted(self, acted: Sequence[int]) -> Sequence[int]:
        """Takes it that the turn would have gone to the next seat in order."""
        return sorted(
            self._cut_short, key=lambda seat: (seat - max(acted, default=-1) - 1) % len(self.seats)
        )[:1]

    def observe(self, seat: int) -> tuple[Any, Any]:
        agent = self._agents[seat]
        if seat in self._last:
            return self._last[seat]
        return self._env.observe(agent), self._mask_in(self.info(seat))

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
