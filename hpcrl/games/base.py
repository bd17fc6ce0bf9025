"""`Game`, the interface for a multi-player env that runs one match at a time, in Python."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError
from hpcrl.spaces.spec import Spec


class Game(ABC):
    """A multi-player env that runs one match at a time. Seats are numbered."""

    seats: list[str]
    spec: Spec  # of the first seat
    teams: list[list[str]] | None = None
    is_turn_based = False
    shows_all_seats = True  # whether `observe` also works out of a seat's turn, and after the end
    bots: ClassVar[tuple[str, ...]] = ()  # the names of the players that come with the game
    has_info = False  # whether `info` gives anything

    to_move: Sequence[int] = ()  # the seats that must act next; empty once the match is over
    returns: np.ndarray  # [seats, channels]: the sum of the match's rewards so far
    truncated = False  # whether the match was ended by a limit

    @property
    def specs(self) -> list[Spec]:
        """Returns each seat's spec."""
        return [self.spec] * len(self.seats)

    @abstractmethod
    def reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def observe(self, seat: int) -> tuple[Any, Any]:
        """Returns the seat's observation, and its action mask if the game gives one separately, or None."""

    @abstractmethod
    def play(self, moves: Mapping[int, Any]) -> None:
        """Advances the match by one step. `moves` has an action for each seat in `to_move`."""

    def bot_move(self, name: str, seat: int) -> Any:
        """Returns the action of one of `bots`, for a seat that is to move."""
        raise NotImplementedError

    def is_truncated(self, seat: int) -> bool:
        """Returns whether a time limit, rather than the rules, ended the seat's episode."""
        return self.truncated

    def interrupted(self, acted: Sequence[int]) -> Sequence[int]:
        """Returns the seats that a finished match bootstraps from, which are none unless a limit ended it.

        `acted` has the seats that made the last move.
        """
        return [seat for seat in acted if self.is_truncated(seat)]

    def info(self, seat: int) -> Mapping[str, Any]:
        """Returns what the env last told the seat beside its observation."""
        return {}

    def state_space(self) -> spaces.Space | None:
        """Returns the space of `state`, or None if the game gives no global state."""
        return None

    def state(self) -> Any:
        raise NotImplementedError

    @property
    def configurable(self) -> Any:
        """Returns the object whose attributes `run.set_env` sets."""
        return self

    def close(self) -> None:
        pass

    def render(self) -> Any:
        return None

    def describe(self, seat: int) -> str:
        """Returns, as text, what a human player in the seat may see."""
        return str(self.observe(seat)[0])

    def action_name(self, seat: int, action: int) -> str:
        return ""

    def _start_returns(self) -> None:
        self.returns, self.truncated = np.zeros((len(self.seats), self.spec.reward_channels)), False


def require_option(key: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise InputError(f"env.kwargs.{key} is {value!r}. It must be {' or '.join(map(repr, options))}.")
