"""The views of `Unrolls` that a loss works on: ordered `Sequences`, shuffled `Samples`, and a `Batch`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcrl.learning.rank import Rank
from hpcrl.learning.unrolls import Unrolls
from hpcrl.models import Memory, Tensors


class Batch(NamedTuple):
    """One rank's N transitions for an update."""

    place: Any  # [N]: their indices in the replay, or None if they come from fresh unrolls
    weight: Tensor | None  # [N]: importance weights, or None if all count the same
    observation: Tensors
    action: Tensor
    reward: Tensor  # [N]: weighted by algo.reward_weights
    discount: Tensor  # [N]: on the value of `next_observation`; zero after termination
    next_observation: Tensors


class Sequences:
    """B unrolls of T steps, laid out so that one forward pass covers all current and next observations.

    Call `model(observation, memory)`, then pick from the outputs with `now` and `next`. A row holds one
    unroll's observations in order, including the final observation of each truncated episode and of the
    unroll. A recurrent network therefore also bootstraps from the right state.
    """

    def __init__(self, unrolls: Unrolls, trainer: Rank, burn_in: int = 0) -> None:
        observations, length = unrolls.observations, unrolls.length
        terminated, truncated = observations.ends
        rows = torch.arange(len(unrolls), device=truncated.device)[:, None]
        each_time = torch.arange(length, device=truncated.device).expand_as(truncated)
        inserted = (truncated & ~terminated).long()
        columns = each_time + inserted.cumsum(1) - inserted
        shape = (len(unrolls), length + 1 + observations.most_truncations)
        # Short rows are padded with the unroll's final observation.
        times = columns.new_full(shape, length - 1)
        times.scatter_(1, columns + 1, each_time).scatter_(1, columns, each_time)
        after = truncated.new_ones(shape).scatter_(1, columns, False)
        starts = truncated.new_zeros(shape).scatter_(1, columns[:, 1:], (terminated | truncated)[:, :-1])
        self.observation = observations.at(rows.expand(shape).flatten(), times.flatten(), after.flatten())
        state = trainer.state_layout.tree(unrolls.origin["state"])
        self.memory = Memory(state, observations.for_learning(starts), burn_in)
        self.steps = unrolls.steps  # each [B, T, ...]
        self._index = observations.for_learning(rows * shape[1] + columns)

    def seen(self) -> Tensors:
        """Returns the observation on which each step acted, [B * T, ...]."""
        return _select(self.observation, self._index.flatten())

    def following(self) -> Tensors:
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
    samples: "Samples"
    places: Tensor  # [N]: of the steps among the samples

    def transitions(self) -> Batch:
        return self.samples.transitions(self.places, self.observation)


class Samples:
    """The B * T steps of a batch of unrolls, flattened unroll by unroll."""

    def __init__(self, unrolls: Unrolls, trainer: Rank) -> None:
        self.unrolls = unrolls
        self.size = len(unrolls) * unrolls.length
        self.observation = unrolls.observations.every()
        self._trainer = trainer

    @functools.cached_property
    def next_observation(self) -> Tensors:
        """Returns the observation that followed each step, which at an episode's end is its final one."""
        return self.unrolls.observations.every(after=True)

    def cuts(self) -> tuple[Tensor, Tensors]:
        """Returns the indices of the truncated steps and each unroll's last, and what followed them."""
        observations, length = self.unrolls.observations, self.unrolls.length
        truncated = observations.ends[1]
        is_cut = truncated | (torch.arange(length, device=truncated.device) == length - 1)
        rows, times = is_cut.nonzero().T  # waits for their count
        return observations.for_learning(rows * length + times), observations.at(rows, times, after=True)

    def transitions(self, places: Tensor, observation: Tensors) -> Batch:
        """Returns the steps at `places`, which acted on `observation`. Their discounts are 0 or 1."""
        steps = self.unrolls.steps
        return Batch(
            place=None,
            weight=None,
            observation=observation,
            action=steps["action"].flatten(0, 1)[places],
            reward=self._trainer.weigh(steps["reward"].flatten(0, 1)[places]),
            discount=(~steps["terminated"].flatten()[places]).float(),
            next_observation=_select(self.next_observation, places),
        )

    def minibatches(
        self, targets: Mapping[str, np.ndarray | Tensor], count: int, epochs: int = 1
    ) -> Iterator[Minibatch]:
        """Yields `count` shuffled minibatches per epoch, some of which may be empty.

        Each of `targets` is [B, T, ...]. Steps are shuffled singly, or as whole unrolls for a recurrent
        network.
        """
        trainer = self._trainer
        is_recurrent = self.unrolls.origin["state"].shape[1] > 0
        flat = {name: tensor.flatten(0, 1) for name, tensor in trainer.tensors(targets).items()}
        piece = self.unrolls.length if is_recurrent else 1
        for _ in range(epochs):
            for pieces in np.array_split(trainer.rng.permutation(self.size // piece), count):
                places = trainer.tensor((pieces[:, None] * piece + np.arange(piece)).ravel())
                yield Minibatch(
                    observation=_select(self.observation, places),
                    memory=self._memory(trainer.tensor(pieces)) if is_recurrent else None,
                    targets=_select(flat, places),
                    size=len(places),
                    samples=self,
                    places=places,
                )

    def _memory(self, rows: Tensor) -> Memory:
        state = self._trainer.state_layout.tree(self.unrolls.origin["state"][rows])
        return Memory(state, self.unrolls.first[rows])


def in_chunks(
    network: Callable[[Tensors], tuple[Tensor, ...]], observation: Tensors, size: int
) -> tuple[Tensor, ...]:
    """Returns the network's results from passes over `size` observations each, so that they fit a GPU."""
    chunks = zip(*(field.split(size) for field in observation.values()), strict=True)
    results = [network(dict(zip(observation, chunk, strict=True))) for chunk in chunks]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def _select(tensors: Tensors, index: Tensor) -> Tensors:
    return {name: _rows(tensor, index) for name, tensor in tensors.items()}


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    """Selects rows, keeping the layout of channels-last images so that each row is one contiguous copy."""
    if tensor.dim() == 4 and not tensor.is_contiguous():
        return tensor.permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2)
    return tensor.index_select(0, index)
