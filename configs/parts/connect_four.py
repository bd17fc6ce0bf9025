"""A network for PettingZoo's connect four, and a bot to measure it against."""

import random
from typing import Any

import numpy as np
from torch import Tensor, nn


class Lines(nn.Module):
    """Looks at every 4x4 window of the board, since each line of four lies in one."""

    def __init__(self, space: Any, width: int = 48) -> None:
        super().__init__()
        self.windows = nn.Conv2d(3, width, 4, padding=(1, 1))

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        stones = observation["observation"].permute(0, 3, 1, 2)
        filled = nn.functional.pad(stones.sum(1, keepdim=True), (0, 0, 0, 1), value=1)  # with the floor
        playable = filled[:, :, 1:] - filled[:, :, :-1]
        planes = nn.functional.pad(stones, (0, 0, 0, 0, 0, 1))
        planes[:, 2:] = playable
        return self.windows(planes).relu().flatten(1)


def _wins(stones: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        cells = ((row + k * down, column + k * right) for k in range(1, 4))
        hits = [0 <= r < 6 and 0 <= c < 7 and bool(stones[r, c]) for r, c in cells]
        return [*hits, False].index(False)

    return any(run(d, r) + run(-d, -r) >= 3 for d, r in ((0, 1), (1, 0), (1, 1), (1, -1)))


def careful(observation: dict[str, np.ndarray]) -> int:
    """Takes any winning move, blocks any immediate loss, and otherwise plays at random."""
    board, columns = observation["observation"], np.flatnonzero(observation["action_mask"]).tolist()
    rows = 5 - board.sum((0, 2)).astype(int)  # where a stone would land
    for side in 0, 1:
        if urgent := [column for column in columns if _wins(board[..., side], rows[column], column)]:
            return random.choice(urgent)
    return random.choice(columns)
