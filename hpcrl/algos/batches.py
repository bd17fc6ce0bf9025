"""Defines two layouts of unrolls for a network: ordered `Sequences`, and `Samples` to be shuffled."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos.built_in import LossBatch
from hpcrl.algos.trainer import Trainer
from hpcrl.envs import Arrays
from hpcrl.models import Memory, Tensors
from hpcrl.replay import Unrolls


@dataclass(frozen=True)
class DeviceUnrolls:
    """B unrolls of T steps that a rank made on its own device, for a feed-forward network."""

    observation: Tensors  # each [B * T, ...], unroll by unroll
    next_observation: Tensors  # the same; at an episode's end, the final one
    steps: Tensors  # each [B, T, ...], as in `Unrolls`
    origin: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.steps["reward"])

    @property
    def length(self) -> int:
        return self.steps["reward"].shape[1]

    def unpacked(self) -> Self:
        return self


class Sequences:
    """B unrolls of T steps, laid out so that one forward pass covers all current and next observations.

    Call `model(observation, memory)`, then pick from the outputs with `now` and `next`. A row holds one
    unroll's observations in order, including the final observation of each truncated episode and of the
    unroll. A recurrent network therefore also bootstraps from the right state.
    """

    def __init__(self, unrolls: Unrolls, trainer: Trainer, burn_in: int = 0) -> None:
        steps, rows = unrolls.steps, np.arange(len(unrolls))[:, None]
        ended, inserted = steps["terminated"] | steps["truncated"], steps["truncated"] & ~steps["terminated"]
        columns = np.arange(unrolls.length) + inserted.cumsum(1) - inserted
        shape = (len(unrolls), int(columns.max()) + 2)
        # Short rows are padded with the unroll's final observation.
        times, after = np.full(shape, unrolls.length - 1), np.ones(shape, bool)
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
        """Returns the observation on which each step acted, [B * T, ...]."""
        return _select(self.observation, self._index.flatten())

    def led_to(self) -> Tensors:
        """Returns the observation that followed each step, [B * T, ...]."""
        return _select(self.observation, self._index.flatten() + 1)

    def now(self, outputs: Tensor) -> Tensor:
        """Selects a network's outputs for each step's observation, [B, T, ...]."""
        return outputs[self._index]

    def next(self, outputs: Tensor) -> Tensor:
        """Selects a network's outputs for each step's next observation, [B, T, ...].

        The entries of terminated steps are meaningless and must be masked.
        """
        return outputs[self._index + 1]


class Minibatch(NamedTuple):
    """The `size` steps of one update. `memory` is None unless the network is recurrent."""

    observation: Tensors  # each [N, ...]
    memory: Memory | None
    targets: Tensors  # each [N, ...]
    size: int


class Samples:
    """The B * T steps of a batch of unrolls, flattened unroll by unroll, with observations on the device."""

    def __init__(self, unrolls: Unrolls | DeviceUnrolls, trainer: Trainer) -> None:
        self._unrolls, self._trainer = unrolls, trainer
        if isinstance(unrolls, DeviceUnrolls):
            self.observation = unrolls.observation
        else:
            self.observation = trainer.tensors(unrolls.observations(*self._steps(np.arange(self.size))))

    def _steps(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(index, self._unrolls.length)

    @functools.cached_property
    def next_observation(self) -> Tensors:
        """Returns the observation that followed each step, which at an episode's end is its final one."""
        if isinstance(self._unrolls, DeviceUnrolls):
            return self._unrolls.next_observation
        return self._trainer.tensors(
            self._unrolls.observations(*self._steps(np.arange(self.size)), after=True)
        )

    def cuts(self) -> tuple[Tensor, Tensors]:
        """Returns the indices of the truncated steps and each unroll's last, and what followed them."""
        unrolls, trainer = self._unrolls, self._trainer
        is_last = np.arange(unrolls.length) == unrolls.length - 1
        if isinstance(unrolls, DeviceUnrolls):
            found = (unrolls.steps["truncated"] | trainer.tensor(is_last)).flatten().nonzero()[:, 0]
            return found, _select(unrolls.next_observation, found)
        index = np.flatnonzero(unrolls.steps["truncated"] | is_last)
        return trainer.tensor(index), trainer.tensors(unrolls.observations(*self._steps(index), after=True))

    def transitions(self) -> Tensors:
        """Returns the targets from which `loss_batch` builds a `LossBatch`."""
        trainer, steps = self._trainer, self._unrolls.steps
        return {
            "action": trainer.tensor(steps["action"]),
            "reward": trainer.weigh(trainer.tensor(steps["reward"])),
            "terminated": trainer.tensor(steps["terminated"]),
            "index": torch.arange(self.size, device=trainer.device).view(len(self._unrolls), -1),
        }

    def loss_batch(self, batch: Minibatch, outputs: Tensor, features: Tensor) -> LossBatch:
        """Describes a minibatch whose targets include `transitions`."""
        return LossBatch(
            observation=batch.observation,
            next_observation=_select(self.next_observation, batch.targets["index"]),
            features=features,
            outputs=outputs,
            **{name: batch.targets[name] for name in ("action", "reward", "terminated")},
        )

    @property
    def size(self) -> int:
        return len(self._unrolls) * self._unrolls.length

    def minibatches(
        self, targets: Mapping[str, np.ndarray | Tensor], count: int, epochs: int = 1
    ) -> Iterator[Minibatch]:
        """Yields `count` shuffled minibatches per epoch, some of which may be empty.

        Each of `targets` is [B, T, ...]. Steps are shuffled singly, or as whole unrolls for a recurrent
        network.
        """
        unrolls, trainer = self._unrolls, self._trainer
        recurrent = unrolls if isinstance(unrolls, Unrolls) and unrolls.origin["state"].shape[1] else None
        flat = trainer.tensors(
            {name: array.reshape(self.size, *array.shape[2:]) for name, array in targets.items()}
        )
        piece = 1 if recurrent is None else unrolls.length
        for _ in range(epochs):
            for pieces in np.array_split(trainer.rng.permutation(self.size // piece), count):
                index = trainer.tensor((pieces[:, None] * piece + np.arange(piece)).ravel())
                memory = None if recurrent is None else self._memory(recurrent, pieces)
                yield Minibatch(_select(self.observation, index), memory, _select(flat, index), len(index))

    def _memory(self, unrolls: Unrolls, rows: np.ndarray) -> Memory:
        starts = np.roll(unrolls.steps["terminated"][rows] | unrolls.steps["truncated"][rows], 1, 1)
        starts[:, 0] = False
        return Memory(self._trainer.tensor(unrolls.origin["state"][rows]), starts)


def in_chunks(
    network: Callable[[Tensors], tuple[Tensor, ...]], observation: Tensors, size: int
) -> tuple[Tensor, ...]:
    """Returns the network's results from passes over `size` observations each, so that they fit a GPU."""
    chunks = zip(*(one.split(size) for one in observation.values()), strict=True)
    results = [network(dict(zip(observation, chunk, strict=True))) for chunk in chunks]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def _select(tensors: Tensors, index: Tensor) -> Tensors:
    return {name: _rows(tensor, index) for name, tensor in tensors.items()}


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    """Selects rows, keeping the layout of channels-last images so that each row is one contiguous copy."""
    if tensor.dim() == 4 and not tensor.is_contiguous():
        return tensor.permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2)
    return tensor.index_select(0, index)
