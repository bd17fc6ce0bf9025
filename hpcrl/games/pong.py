"""This module adapts two-player Atari Pong: env=dict(factory="hpcrl.games.pong:TwoPlayerPong")."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import require
from hpcrl.games.base import Game
from hpcrl.spaces.spec import Spec

_SKIP = _STACK = 4


class TwoPlayerPong(Game):
    """Pong in which each player sees four black-and-white 80x80 frames, with its own paddle on the right."""

    def __init__(self, max_steps: int = 2000) -> None:
        roms = Path(require("ale_py", "atari", "Two-player Pong").__file__).parent
        require("multi_agent_ale_py", "games", "Two-player Pong")
        self._env = require("pettingzoo", "games", "Two-player Pong").make(
            "parallel", "atari/pong-v3", obs_type="grayscale_image", auto_rom_install_path=str(roms)
        )
        self._max_steps = max_steps
        self.seats = list(self._env.possible_agents)
        self.spec = Spec.of(
            spaces.Box(0, 255, (_STACK, 80, 80), np.uint8), self._env.action_space(self.seats[0])
        )

    def reset(self, seed: int | None) -> None:
        self._start_returns()
        screens, _ = self._env.reset(seed=seed)
        self._frames = deque([_court(screens[self.seats[0]])] * _STACK, _STACK)
        self._steps, self.to_move = 0, [0, 1]

    def observe(self, seat: int) -> tuple[Any, Any]:
        return np.stack(self._frames)[:, :, :: -1 if seat else 1], None

    def play(self, moves: Mapping[int, Any]) -> None:
        for _ in range(_SKIP):
            screens, rewards, terminations, *_ = self._env.step(
                {self.seats[seat]: moves[seat] for seat in moves}
            )
            self.returns[:, 0] += [rewards[seat] for seat in self.seats]
            if is_over := any(terminations.values()):
                break
        self._frames.append(_court(screens[self.seats[0]]))
        self._steps += 1
        self.truncated = self._steps >= self._max_steps and not is_over
        self.to_move = [] if is_over or self.truncated else [0, 1]

    def render(self) -> Any:
        return self._env.unwrapped.ale.getScreenRGB()

    def close(self) -> None:
        self._env.close()


def _court(screen: np.ndarray) -> np.ndarray:
    """Returns the playing area at half resolution, with 0 for the background and 255 for all else."""
    court = screen[34:194:2, ::2, 0]
    # A pixel on the left edge gives the background's colour, as nothing else stays there for long.
    return (court != court[40, 0]) * np.uint8(255)
