"""`Games`, the one interface through which matches of any kind of game are played, many at a time.

Who is to move, and who has earned what, is kept in NumPy arrays. Observations and actions stay in the games'
`place`: they are arrays for games that run in Python, and tensors on a device for a tensor game.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError
from hpcrl.rollout.actors import Acting, Actor
from hpcrl.spaces.spec import Arrays, Spec

Fields = dict[str, Any]  # a batch of observations, in arrays or in tensors
Numbers = dict[str, np.ndarray]  # by key of `info`; NaN where it has no such number


class Move(NamedTuple):
    """The actions of N seats that have the same spaces, or else the game's bot that is to choose them."""

    rows: np.ndarray  # [N]: the match of each
    seats: np.ndarray  # [N]
    action: Any = None  # [N, ...], as a policy gives it
    bot: str | None = None


class Place:
    """The host's memory, as the place of observations and actions. `DevicePlace` is its twin in torch."""

    device: Any = "cpu"

    def put(self, array: np.ndarray) -> Any:
        return array

    def from_tensor(self, tensor: Any) -> Any:
        return tensor.numpy(force=True)

    def read(self, fields: Fields) -> Arrays:
        return fields

    def take(self, values: Any, rows: np.ndarray) -> Any:
        return values[rows]

    def act(self, actor: Actor, observation: Fields, state: Any, acting: Acting) -> tuple[Any, Any]:
        """Returns the actor's actions and its next state."""
        decision, state = actor.act(observation, state, acting)
        return decision["action"], state


class Rules(NamedTuple):
    """What never changes in a game."""

    seats: list[str]
    specs: list[Spec]  # by seat
    teams: Sequence[Sequence[str]] | None = None
    state_space: spaces.Space | None = None  # of the global state, if that is wanted and there is one
    is_turn_based: bool = False
    shows_all_seats: bool = True  # whether a seat can be observed out of its turn, and after the end
    bots: tuple[str, ...] = ()  # the names of the players that come with the game


class Standing(NamedTuple):
    """Where E matches of S seats stand. A match is over when no seat is to move."""

    to_move: np.ndarray  # [E, S]
    returns: np.ndarray  # [E, S, channels]: the sum of the match's rewards so far
    # These two count only in a match that is over.
    truncated: np.ndarray  # [E, S]: whether a limit, and not the rules, ended the seat's episode
    interrupted: np.ndarray  # [E, S]: whether the seat would have moved next, but for that limit

    @classmethod
    def empty(cls, count: int, rules: Rules) -> "Standing":
        shape = count, len(rules.seats)
        returns = np.zeros((*shape, rules.specs[0].reward_channels))
        return cls(np.zeros(shape, bool), returns, np.zeros(shape, bool), np.zeros(shape, bool))


class Games(ABC):
    """`count` matches of one game. Each can be reset or played while the others wait.

    The `rows` of `reset` and `play` ascend. Where they come with `seats`, each pair is one seat of one match.
    """

    place = Place()
    parts: Sequence[Any] = ()  # a tensor game and its wrappers, as in `Envs.parts`

    def __init__(self, count: int, rules: Rules) -> None:
        self.count = count
        self.rules = rules
        self.standing = Standing.empty(count, rules)
        self.keep_alive: Callable[[], None] = lambda: None  # called between matches that are played in turn

    @abstractmethod
    def reset(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        """Starts new matches. Seeds come only with all rows."""

    @abstractmethod
    def play(self, rows: np.ndarray, moves: Sequence[Move]) -> None:
        """Advances the matches by one move. `moves` covers every seat that is to move in them."""

    @abstractmethod
    def observe(self, rows: np.ndarray, seats: np.ndarray) -> Fields:
        """Returns what some seats with the same spaces see."""

    def state(self, rows: np.ndarray, seats: np.ndarray, spec: Spec) -> Fields:
        """Returns the global state, in the fields of `spec`. A game may arrange it for each seat's side."""
        raise NotImplementedError

    @abstractmethod
    def step_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        """Returns the values that env.log_info names, of the latest move. There may be several for a seat."""

    @abstractmethod
    def episode_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        """Returns each seat's success, and its values that env.log_episode names."""

    @abstractmethod
    def set_attributes(self, values: Mapping[str, Any]) -> None: ...

    def render(self) -> Any:
        """Returns the picture of the first match, if the game has one."""
        return None

    def describe(self, row: int, seat: int) -> str:
        """Returns, as text, what a person in the seat may see."""
        seen = self.place.read(self.observe(np.array([row]), np.array([seat])))
        return "\n".join(f"{name}:\n{array[0]}" for name, array in seen.items())

    def action_name(self, row: int, seat: int, action: int) -> str:
        return ""

    @abstractmethod
    def close(self) -> None: ...


def sides(rules: Rules, teams: Sequence[Sequence[str]] | None) -> list[list[int]]:
    """Returns the seats of each side. The default is the game's teams, or each seat alone."""
    teams = teams or rules.teams or [[seat] for seat in rules.seats]
    if sorted(seat for team in teams for seat in team) != sorted(rules.seats) or sum(map(bool, teams)) < 2:
        raise InputError(
            f"A league needs two sides or more, and each of the game's seats ({', '.join(rules.seats)}) on "
            f"one of them, but the teams are {teams}. Correct league.teams, or choose another env."
        )
    return [[rules.seats.index(seat) for seat in team] for team in teams if team]
