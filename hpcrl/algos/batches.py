"""Two ways to lay unrolls out for a network: whole and in order, or shuffled into minibatches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hpcrl.algos.trainer import Trainer
from hpcrl.envs import Arrays
from hpcrl.models import Memory, Tensors
from hpcrl.replay import Unrolls


class Sequences:
    """B unrolls of T steps as one input: `model(observation, memory)` rates what each step saw and led to.

    A row holds an unroll's observations in order, with the true last one of each truncated episode and
    of the unroll. So a recurrent network bootstraps from the right state too.
    """

    def __init__(self, unrolls: Unrolls, trainer: Trainer, burn_in: int = 0) -> None:
        steps, rows = unrolls.steps, np.arange(len(unrolls))[:, None]
        ended, inserted = steps["terminated"] | steps["truncated"], steps["truncated"] & ~steps["terminated"]
        columns = np.arange(unrolls.length) + inserted.cumsum(1) - inserted
        shape = (len(unrolls), int(columns.max()) + 2)
        times, after = np.full(shape, unrolls.length - 1), np.ones(shape, bool)  # padded with the last
        times[rows, columns + 1] = np.arange(unrolls.length)
        times[rows, columns], after[rows, columns] = np.arange(unrolls.length), False
        starts = np.zeros(shape, bool)
        starts[rows, columns[:, 1:]] = ended[:, :-1]
        every_row = np.repeat(rows, shape[1])
        self.observation = trainer.tensors(unrolls.observations(every_row, times.ravel(), after.ravel()))
        self.memory = Memory(trainer.tensor(unrolls.origin["state"]), starts, burn_in)
        self.steps = trainer.tensors(steps)  # each [B, T, ...]
        self._index = trainer.tensor(rows * shape[1] + columns)

    def seen(self) -> Tensors:
        """[B * T, ...]: each step's observation once."""
        return _select(self.observation, self._index.flatten())

    def now(self, outputs: Tensor) -> Tensor:
        """[B, T, ...]: of a network's outputs, those for what each step saw."""
        return outputs[self._index]

    def next(self, outputs: Tensor) -> Tensor:
        """[B, T, ...]: those for what each step led to. After a termination they mean nothing."""
        return outputs[self._index + 1]


class Minibatch(NamedTuple):
    observation: Tensors  # each [N, ...]
    memory: Memory | None
    targets: Tensors  # each [N, ...]
    size: int


class Samples:
    """The steps of some unrolls, on the device, row after row."""

    def __init__(self, unrolls: Unrolls, trainer: Trainer) -> None:
        self._unrolls, self._trainer = unrolls, trainer
        self.observation = trainer.tensors(
            unrolls.observations(*np.divmod(np.arange(self.size), unrolls.length))
        )

    @property
    def size(self) -> int:
        return len(self._unrolls) * self._unrolls.length

    def minibatches(self, targets: Arrays, count: int, epochs: int = 1) -> Iterator[Minibatch]:
        """`count` in each epoch, some perhaps empty. `targets` are [B, T, ...].

        Steps are shuffled one by one or, for a recurrent network, as whole unrolls.
        """
        unrolls, trainer, state = self._unrolls, self._trainer, self._unrolls.origin["state"]
        flat = trainer.tensors(
            {name: array.reshape(self.size, *array.shape[2:]) for name, array in targets.items()}
        )
        piece = unrolls.length if state.shape[1] else 1
        starts = np.roll(unrolls.steps["terminated"] | unrolls.steps["truncated"], 1, 1)
        starts[:, 0] = False
        for _ in range(epochs):
            for pieces in np.array_split(trainer.rng.permutation(self.size // piece), count):
                index = trainer.tensor((pieces[:, None] * piece + np.arange(piece)).ravel())
                memory = Memory(trainer.tensor(state[pieces]), starts[pieces]) if state.shape[1] else None
                yield Minibatch(_select(self.observation, index), memory, _select(flat, index), len(index))


def _select(tensors: Tensors, index: Tensor) -> Tensors:
    return {name: _rows(tensor, index) for name, tensor in tensors.items()}


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    """Keeps the layout of channels-last images, which also makes it one copy a row."""
    if tensor.dim() == 4 and not tensor.is_contiguous():
        return tensor.permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2)
    return tensor.index_select(0, index)
