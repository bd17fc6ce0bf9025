"""The recurrent state that a network carries from step to step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The state of one env: the length of a vector, the shape of a tensor, or a dict of those.
StateSize = int | tuple[int, ...] | dict[str, "StateSize"]


class Memory(NamedTuple):
    """The recurrent context of N inputs, which are B sequences of equal length, one after another."""

    state: Any  # before each sequence's first step: a tensor, [B, ...], or a dict of such
    starts: Tensor | None = None  # [B, N / B]: the steps that begin an episode. None: one step, no start.
    burn_in: int = 0  # the number of initial steps into which no gradient flows


class StateLayout:
    """Converts a state between its tree of tensors and the rows, [N, size], that are sent and stored."""

    def __init__(self, sizes: StateSize = 0) -> None:
        self._sizes = sizes
        self.size: int
        self._parts: dict[str, StateLayout] = {}
        if isinstance(sizes, dict):
            self._parts = {name: StateLayout(part) for name, part in sizes.items()}
            self.size = sum(part.size for part in self._parts.values())
        else:
            self.size = sizes if isinstance(sizes, int) else math.prod(sizes)

    @staticmethod
    def of(model: nn.Module) -> "StateLayout":
        return StateLayout(getattr(model, "state_size", 0))

    def tree(self, rows: Tensor) -> Any:
        if isinstance(self._sizes, int):
            return rows
        if isinstance(self._sizes, tuple):
            return rows.reshape(-1, *self._sizes)
        columns = rows.split([part.size for part in self._parts.values()], 1)
        return {name: part.tree(own) for (name, part), own in zip(self._parts.items(), columns, strict=True)}

    def rows(self, state: Any) -> Tensor:
        if self._parts:
            return torch.cat([part.rows(state[name]) for name, part in self._parts.items()], 1)
        return state.reshape(state.shape[0], self.size).float()
