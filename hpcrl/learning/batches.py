"""The views of `Unrolls` that a loss works on: ordered `Sequences`, shuffled `Samples`, and a `Batch`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcrl.core.errors import InputError
from hpcrl.learning.rank import Rank
from hpcrl.learning.unrolls import Unrolls
from hpcrl.models import Memory, Tensors
from hpcrl.spaces.last_step import TASK_REWARD


class Batch(NamedTuple):
    """One rank's N transitions for an update. From a replay, each spans `algo.n_step` steps.

    Attributes:
        place: `[N]`: their indices in the replay, or None if they come from fresh unrolls.
        weight: `[N]`: importance weights, or None if all count the same.
        observation: What each acted on, with fields of `[N, ...]`.
        action: `[N, ...]`, in the form that `Actions` describes.
        reward: `[N]`: summed over the channels, by `algo.reward_weights`.
        discount: `[N]`: on the value of `next_observation`. It is zero after termination.
        next_observation: What followed. At an episode's end, it is the final observation.
    """

    place: Any
    weight: Tensor | None
    observation: Tensors
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Tensors


class Sequences:
    """B unrolls of T steps, laid out so that one forward pass covers all current and next observations.

    Call `model(batch.observation, batch.memory)`, then pick from the outputs with `now` and `next`. A row
    holds one unroll's observations in order, including the final observation of each truncated episode and of
    the unroll. A recurrent network therefore also bootstraps from the right state. No gradient flows into the
    first `burn_in` steps.

    Attributes:
        observation (Tensors): The network's input.
        memory (Memory): The recurrent context that goes with it.
        steps (Tensors): The unrolls' `steps`, each `[B, T, ...]`.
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
        self.steps = unrolls.steps  # each [B, T, ...]
        self.index = observations.for_learning(rows * shape[1] + columns)  # [B, T]: of each step's input
        # An input follows the step before it or, if it is a final observation, its own step.
        followed = observations.for_learning(times - (~after).long())
        self.memory = _memory(unrolls, trainer, observations.for_learning(starts), followed, burn_in)

    def seen(self) -> Tensors:
        """Returns the observation on which each step acted, [B * T, ...]."""
        return _select(self.observation, self.index.flatten())

    def following(self) -> Tensors:
        """Returns the observation that followed each step, [B * T, ...]."""
        return _select(self.observation, self.index.flatten() + 1)

    def now(self, outputs: Tensor) -> Tensor:
        """Selects a network's outputs for each step's observation, [B, T, ...]."""
        return outputs[self.index]

    def next(self, outputs: Tensor) -> Tensor:
        """Selects a network's outputs for each step's next observation, [B, T, ...].

        The entries of terminated steps are meaningless and must be masked.
        """
        return outputs[self.index + 1]


class Minibatch(NamedTuple):
    """The N steps of one update, as `Samples.minibatches` yields them.

    Attributes:
        observation: What they acted on, with fields of `[N, ...]`.
        memory: The recurrent context, or None unless the network is recurrent.
        targets: Their rows of the `targets` that `minibatches` was given, each `[N, ...]`.
        size: N, which may be 0.
        places: `[N]`: the indices of the steps among the samples.
    """

    observation: Tensors
    memory: Memory | None
    targets: Tensors
    size: int
    samples: "Samples"
    places: Tensor

    def transitions(self) -> Batch:
        """Returns the steps as a `Batch`, whose discounts are 0 or 1."""
        return self.samples.transitions(self.places, self.observation)


class Samples:
    """The B * T steps of a batch of unrolls, flattened unroll by unroll.

    Attributes:
        observation (Tensors): What each step acted on, with fields of `[B * T, ...]`.
        size (int): B * T.
    """

    def __init__(self, unrolls: Unrolls, trainer: Rank) -> None:
        self.unrolls = unrolls
        self.size = len(unrolls) * unrolls.length
        self.observation = unrolls.observations.every()
        self._trainer = trainer

    @functools.cached_property
    def next_observation(self) -> Tensors:
        """The observation that followed each step, which at an episode's end is its final one."""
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
        if self.size // piece < count and trainer.statistics.are_used:
            raise InputError(
                "Batch norm needs steps from every rank in each update, but a minibatch is too small for "
                f"that. Raise algo.minibatch_size to {piece * trainer.ranks.size} or a multiple of it."
            )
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
        followed = torch.arange(self.unrolls.length, device=rows.device).expand(len(rows), -1) - 1
        return _memory(self.unrolls, self._trainer, self.unrolls.first[rows], followed, rows=rows)


def _memory(
    unrolls: Unrolls,
    trainer: Rank,
    starts: Tensor,
    followed: Tensor,
    burn_in: int = 0,
    rows: Tensor | slice = slice(None),
) -> Memory:
    """Returns the context of unrolls' inputs. `followed`, [B, inputs], has the step before each, or -1."""
    layout = trainer.state_layout
    memory = layout.memory(unrolls.origin["state"][rows])._replace(starts=starts, burn_in=burn_in)
    if not layout.last_step or memory.last_step is None:
        return memory
    action, columns = unrolls.steps["action"][rows], layout.last_step._replace(start=0)
    reward = unrolls.steps[TASK_REWARD][rows] if columns.channels else None
    made = memory.last_step.new_zeros(action.shape[0] * unrolls.length, columns.size)
    columns.write(made, action, reward)
    known = torch.cat([memory.last_step[:, None], made.unflatten(0, (-1, unrolls.length))], 1)
    last_step = known.take_along_dim(followed[..., None] + 1, 1) * ~starts[..., None]
    return memory._replace(last_step=last_step.flatten(0, 1))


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
