"""A small network for pgx's connect four, and the careful bot on that game's board.

The board is [rows, columns, 2]: the player's own stones, and then the opponent's. Row 0 is the highest.
"""

from typing import Any

import numpy as np
import torch
from parts import connect_four
from torch import Tensor, nn

_ROWS, _COLUMNS = 6, 7
_OUTSIDE = _ROWS * _COLUMNS  # stands for every cell that is off the board


def _cells_in_line(height: int, column: int) -> list[int]:
    """Returns the cells that share a line of four with the landing place, or with the cell above it."""
    steps = [(-distance, 0) for distance in (1, 2, 3)]
    steps += [
        (lift + slope * distance, distance)
        for lift in (0, 1)
        for slope in (-1, 0, 1)
        for distance in (-3, -2, -1, 1, 2, 3)
    ]
    places = [(_ROWS - 1 - height - up, column + right) for up, right in steps]
    return [
        row * _COLUMNS + at if 0 <= row < _ROWS and 0 <= at < _COLUMNS else _OUTSIDE for row, at in places
    ]


class Lines(nn.Module):
    """An encoder that describes each column by the lines through the place where its next stone lands."""

    def __init__(self, space: Any, width: int = 32, features: int = 8) -> None:
        super().__init__()
        cells = [_cells_in_line(height, column) for column in range(_COLUMNS) for height in range(_ROWS + 1)]
        self.register_buffer("cells", torch.tensor(cells), persistent=False)
        self.register_buffer("first_rows", torch.arange(_COLUMNS) * (_ROWS + 1), persistent=False)
        self.layers = nn.Sequential(
            nn.Linear(len(cells[0]), width), nn.ReLU(), nn.Linear(width, features), nn.ReLU()
        )

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        board = observation["observation"].float()
        stones = board[..., 0] - board[..., 1]
        heights = stones.abs().sum(1).long()  # [batch, columns]
        cells = self.cells.index_select(0, (self.first_rows + heights).flatten()).view(len(board), -1)
        around = nn.functional.pad(stones.flatten(1), (0, 1)).gather(1, cells)
        return self.layers(around.view(len(board), _COLUMNS, -1)).flatten(1)


def careful(observation: dict[str, np.ndarray]) -> int:
    """Takes any winning move, blocks any immediate loss, and otherwise plays at random."""
    planes = observation["observation"][::-1, :, ::-1].transpose(2, 0, 1)  # as OpenSpiel has them
    return connect_four.careful(observation | {"observation": planes})
