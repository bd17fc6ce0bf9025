"""This module holds a network for OpenSpiel's connect four, and a scripted bot to evaluate it against.

The board has three planes: the opponent's stones, the player's own, and empty cells. Row 0 is the lowest.
"""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Columns(nn.Module):
    """An encoder that describes each column by the cells around the place where its next stone would land."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3 * 8 * 7, 96), nn.ReLU(), nn.Linear(96, 16), nn.Tanh())

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        board = observation["observation"]
        heights = 6 - board[:, 2].sum(1).long()  # [batch, columns]
        # A window reaches 3 cells left, right and down, and 4 up, as a stone makes the cell above playable.
        windows = nn.functional.pad(board, (3, 3, 3, 5)).unfold(2, 8, 1).unfold(3, 7, 1)
        around = windows[torch.arange(len(board))[:, None], :, heights, torch.arange(7)]
        return self.layers(around.flatten(2)).flatten(1)


def _wins(stones: np.ndarray, row: int, column: int) -> bool:
    """Returns whether a stone at (row, column) would complete four in a row."""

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
