"""A network for OpenSpiel's connect four, and a bot to measure it against.

The board has three planes, of the other's stones, one's own and empty cells. Row 0 is the lowest.
"""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Lines(nn.Module):
    """Looks at every 4x4 window of the board, since each line of four lies in one."""

    def __init__(self, space: Any, width: int = 48) -> None:
        super().__init__()
        self.windows = nn.Conv2d(3, width, 4, padding=1)

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        stones, empty = observation["observation"].split([2, 1], 1)
        playable = empty - nn.functional.pad(empty, (0, 0, 1, 0))[:, :, :-1]
        return self.windows(torch.cat([stones, playable], 1)).relu().flatten(1)


def _wins(stones: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        cells = ((row + k * down, column + k * right) for k in range(1, 4))
        hits = [0 <= r < 6 and 0 <= c < 7 and bool(stones[r, c]) for r, c in cells]
        return [*hits, False].index(False)

    return any(run(d, r) + run(-d, -r) >= 3 for d, r in ((0, 1), (1, 0), (1, 1), (1, -1)))


def careful(observation: dict[str, np.ndarray]) -> int:
    """Takes any winning move, blocks any immediate loss, and otherwise plays at random."""
    board, columns = observation["observation"], np.flatnonzero(observation["action_mask"]).tolist()
    rows = board[:2].sum((0, 1)).astype(int)  # where a stone would land
    for side in 1, 0:
        if urgent := [column for column in columns if _wins(board[side], rows[column], column)]:
            return random.choice(urgent)
    return random.choice(columns)
