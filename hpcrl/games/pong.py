"""This module adapts two-player Atari Pong: env=dict(factory="hpcrl.games.pong:TwoPlayerPong")."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import require
from hpcrl.games.base import Game, require_option
from hpcrl.spaces.spec import Spec

_SKIP = _STACK = 4
_ADDRESSES = [49, 54, 51, 50]  # in the RAM: the ball's x and y, and the y of the right and the left paddle
_CENTRE, _REACH = 128, 80  # of the court, in the RAM's units


class TwoPlayerPong(Game):
    """Pong in which each player sees the court as if its own paddle were on the right.

    `observation` is "pixels", which is four black-and-white 80x80 frames, or "positions", from the RAM.
    """

    def __init__(self, max_steps: int = 2000, observation: str = "pixels") -> None:
        require_option("observation", observation, ("pixels", "positions"))
        roms = Path(require("ale_py", "atari", "Two-player Pong").__file__).parent
        require("multi_agent_ale_py", "games", "Two-player Pong")
        zoo = require("pettingzoo", "games", "Two-player Pong")
        self._env = zoo.make("parallel", "atari/pong-v3", obs_type="ram", auto_rom_install_path=str(roms))
        self._ale, self._buttons = self._env.unwrapped.ale, self._env.unwrapped.action_mapping
        self._max_steps, self._has_pixels = max_steps, observation == "pixels"
        self.seats = list(self._env.possible_agents)
        screens = spaces.Box(0, 255, (_STACK, 80, 80), np.uint8)
        self.spec = Spec.of(
            screens if self._has_pixels else spaces.Box(-np.inf, np.inf, (9,)),
            self._env.action_space(self.seats[0]),
        )

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        self._env.reset(seed=seed)
        self._frames = deque([self._frame()] * _STACK, _STACK)
        self._steps, self.to_move = 0, [0, 1]

    def _frame(self) -> np.ndarray:
        if self._has_pixels:
            return _court(self._ale.getScreenGrayscale())
        return self._ale.getRAM()[_ADDRESSES].astype(np.float32)

    def observe(self, seat: int) -> tuple[Any, Any]:
        if self._has_pixels:
            return np.stack(self._frames)[:, :, :: -1 if seat else 1], None
        return _positions(self._frames[-2], self._frames[-1], seat), None

    def play(self, moves: Mapping[int, Any]) -> None:
        buttons = self._buttons[[moves[0], moves[1]]]
        for _ in range(_SKIP):  # on the emulator itself, as PettingZoo's wrappers take longer than it does
            self.returns[:, 0] += self._ale.act(buttons)
            if is_over := self._ale.game_over():
                break
        self._frames.append(self._frame())
        self._steps += 1
        self.truncated = self._steps >= self._max_steps and not is_over
        self.to_move = [] if is_over or self.truncated else [0, 1]

    def render(self) -> Any:
        return self._ale.getScreenRGB()

    def close(self) -> None:
        self._env.close()


def _court(screen: np.ndarray) -> np.ndarray:
    """Returns the playing area at half resolution, with 0 for the background and 255 for all else."""
    court = screen[34:194:2, ::2, 0]
    # A pixel on the left edge gives the background's colour, as nothing else stays there for long.
    return (court != court[40, 0]) * np.uint8(255)


def _positions(before: np.ndarray, now: np.ndarray, seat: int) -> np.ndarray:
    """Describes the paddles and the ball. The ball's numbers are 0 while it waits to be served."""
    side, own, other = (-1, 3, 2) if seat else (1, 2, 3)
    paddles = [now[own] - _CENTRE, now[other] - _CENTRE, now[own] - before[own]]
    ball = [_REACH, side * (now[0] - _CENTRE), now[1] - _CENTRE, now[1] - now[own]]
    velocity = [side * (now[0] - before[0]), now[1] - before[1]]
    shown = np.repeat([True, now[1] > 0, now[1] * before[1] > 0], [3, 4, 2])
    return np.array([*paddles, *ball, *velocity], np.float32) * shown / _REACH
