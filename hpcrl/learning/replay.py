"""`Replay`, through which an algorithm stores unrolls and draws transitions or sequences from them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcrl.config.algo_base import ReplayConfig
from hpcrl.core.errors import RunError
from hpcrl.learning.batches import Batch
from hpcrl.learning.device_storage import DeviceStorage
from hpcrl.learning.mixing import dataset_rows
from hpcrl.learning.rank import Rank
from hpcrl.learning.unrolls import Unrolls
from hpcrl.replay import HostStorage, PackedUnrolls, Transitions

# The bytes of observations that `Replay.draws` reads at once: what suits a CPU's cache, or keeps a GPU busy.
_READ_BYTES = 1 << 20
_GPU_READ_BYTES = 1 << 26

Index = Any  # of steps in a replay, [N]: an array, or a tensor if the replay is on the device
_Sample = tuple[Index, Any]  # and the chance of each


@dataclass
class Draw:
    """One rank's sample of N steps from a replay.

    Attributes:
        place: `[N]`: the indices of the steps in the replay. It is an array, or a tensor if the replay is on
            the device, as it may be with `learner.envs`.
        weight: `[N]`: importance weights, or None if the draw was uniform.
    """

    place: Index
    weight: Tensor | None
    replay: "Replay | None" = None  # None stands for the algorithm's first
    batch: Batch | None = field(default=None, init=False, repr=False)  # if it was read with others


class Replay:
    """One rank's shard of a replay. It takes and returns tensors on the rank's device.

    `Trainer.make_replay` makes it. The `index` that its methods take is a draw's `place`. With
    `algo.dataset_share`, it pins the dataset's unrolls and draws that share from them. Its length counts only
    the live steps.
    """

    def __init__(self, storage: HostStorage | DeviceStorage, trainer: Rank) -> None:
        self.storage = storage
        self._trainer = trainer
        self._keeps_tensors = isinstance(storage, DeviceStorage)  # or else arrays, on the host

    def __len__(self) -> int:
        return len(self.storage)

    def add(self, unrolls: Unrolls, priorities: np.ndarray | None = None) -> None:
        """Stores unrolls in place of the oldest ones.

        Their steps get `priorities`, [B, unroll_steps], or by default the highest priority so far.
        """
        if len(unrolls):
            stored: Any = unrolls if self._keeps_tensors else unrolls.packed()
            if pinning := self._trainer.pinning:
                self.storage.pinned_slots = pinning
            self.storage.add(stored, priorities, pinned=bool(pinning))

    @property
    def _config(self) -> ReplayConfig:
        return self._trainer.replay_config

    def draw(self, batches: int = 1, *, size: int | None = None) -> Draw:
        """Samples this rank's share of batches of `size` or `algo.batch_size`. All ranks call it."""
        trainer, config = self._trainer, self._config
        size = size or config.batch_size
        if not (len(self) or self.storage.pinned):
            raise RunError("The algorithm draws from an empty replay. Call its add(unrolls) first.")
        sample, order = self._mixed(batches, size) if self.storage.pinned else self._plain(batches, size)
        if self._keeps_tensors:
            order = trainer.tensor(order)
        place = sample[0][order]
        if not config.prioritized:
            return Draw(place, None, self)
        # A step's chance among all ranks' draws is that within its shard, times this rank's share.
        chance = sample[1][order] * len(place) / size
        weights = chance ** -config.priority_beta_at(trainer.updates)
        return Draw(place, self._over_largest(weights), self)

    def _plain(self, batches: int, size: int) -> tuple[_Sample, Index]:
        """Returns a sample, and the order in which its steps make up the batches."""
        trainer = self._trainer
        sample = self.storage.sample(batches * trainer.share(size), trainer.rng)
        # The sample is stratified and so sorted. Each batch gets a step of every stratum, and a random one,
        # or an update that is made only every second time would never see half of the replay.
        strata = np.arange(len(sample[0])).reshape(-1, batches)
        return sample, trainer.rng.permuted(strata, axis=1).T.ravel()

    def _mixed(self, batches: int, size: int) -> tuple[_Sample, Index]:
        """Returns the same, with the dataset's share.

        Its chances are relative to a uniform draw from the step's own part, so that importance weights undo
        the priorities and leave the share as it is.
        """
        trainer, ranks = self._trainer, self._trainer.ranks
        share = self._config.dataset_share or 0.0
        is_pinned = dataset_rows(
            share, size=size, batches=batches, rank=ranks.rank, ranks=ranks.size, rng=self._shared_rng
        ).ravel() | (not len(self))
        places, chances, rows = [], [], []
        for pinned in False, True:
            if len(own := np.flatnonzero(is_pinned == pinned)):
                place, chance = self.storage.sample(len(own), trainer.rng, pinned=pinned)
                places.append(place)
                chances.append(chance * len(self.storage.indices(pinned=pinned)))
                rows.append(trainer.rng.permutation(own))
        join: Any = torch.cat if self._keeps_tensors else np.concatenate
        return (join(places), join(chances)), np.concatenate(rows).argsort()

    @functools.cached_property
    def _shared_rng(self) -> np.random.Generator:
        return self._trainer.shared_rng("dataset share")

    def _over_largest(self, weights: np.ndarray | Tensor) -> Tensor:
        """Divides weights by the largest of all ranks'."""
        ranks = self._trainer.ranks
        if isinstance(weights, np.ndarray):
            return self._trainer.tensor((weights / ranks.max(weights.max(keepdims=True))).astype(np.float32))
        # Each rank fills its own entry, so that the sum which gradients use can do this on the device.
        largest = weights.max().float() * (torch.arange(ranks.size, device=weights.device) == ranks.rank)
        ranks.sum_in_place(largest)
        return weights.float() / largest.max()

    def draws(self, count: int) -> Iterator[Draw]:
        """Yields `count` draws. Uniform ones are read many at once, which saves copies and kernels."""
        is_on_gpu = self._keeps_tensors and self._trainer.device.type != "cpu"
        read_bytes = _GPU_READ_BYTES if is_on_gpu else _READ_BYTES
        together = 1
        while count:
            draw = self.draw(together)
            whole = self.read(draw)
            size = len(draw.place) // together
            for start in range(0, len(draw.place), size):
                batch = Batch._make(_rows(field, slice(start, start + size)) for field in whole)
                part = Draw(batch.place, batch.weight, self)
                part.batch = batch
                yield part
            count -= together
            if draw.weight is None:
                batch_bytes = sum(tensor.nbytes for tensor in whole.observation.values()) // together
                together = min(count, max(1, read_bytes // batch_bytes))

    def read(self, draw: Draw) -> Batch:
        """Returns the drawn steps as transitions over algo.n_step steps."""
        if draw.batch and draw.batch.place is draw.place:
            return draw.batch._replace(weight=draw.weight)
        drawn = self.transitions(draw.place, self._config.n_step, self._config.discount)
        return Batch(draw.place, draw.weight, *drawn._replace(reward=self._trainer.weigh(drawn.reward)))

    def transitions(self, index: Index, n_step: int, discount: float) -> Transitions:
        """Returns the n-step transitions that begin at the given steps, with a reward for each channel."""
        self._require_reach(n_step, "n_step to that many")
        observation, *numbers, following = self.storage.transitions(index, n_step, discount)
        tensor, tensors = self._trainer.tensor, self._trainer.tensors
        return Transitions._make([tensors(observation), *map(tensor, numbers), tensors(following)])

    def sequences(self, index: Index, length: int) -> Unrolls:
        """Returns the `length` steps from each of the given steps on. Their recurrent state is zero.

        A sequence runs on through the ends of episodes, which `Unrolls.first` marks.

        The settings must be a `SequenceConfig`. Its `sequence_steps` is the longest length, and its
        `batch_size` then counts sequences. Each unroll that `learn` gets ends with the first `sequence_steps
        - 1` steps of the next, so count only its first `unroll_steps`.
        """
        self._require_reach(length, "sequence_steps to that many, in a Config that subclasses SequenceConfig")
        return self._unpacked(self.storage.sequences(index, length))

    def _require_reach(self, steps: int, setting: str) -> None:
        if not 0 < steps <= self.storage.reach:
            raise RunError(
                f"The algorithm reads {steps} steps in a row from a replay that keeps {self.storage.reach} "
                f"together. Set algo.{setting}."
            )

    def unrolls_at(self, index: Index) -> Unrolls:
        """Returns the unroll that contains each of the given steps, with its stored recurrent state."""
        return self._unpacked(self.storage.unrolls_at(index))

    def spend(self, count: int) -> Unrolls:
        """Draws up to `count` distinct unrolls from a replay whose priorities count the uses left."""
        if self.storage.pinned:
            raise RunError("Replay.spend() has no use for algo.dataset_share. Use draw(), or leave it out.")
        return self._unpacked(self.storage.spend(count, self._trainer.rng))

    def _unpacked(self, read: Unrolls | PackedUnrolls) -> Unrolls:
        return read if isinstance(read, Unrolls) else Unrolls.from_packed(read, self._trainer.device)

    def reprioritize(self, index: Index, errors: np.ndarray | Tensor) -> None:
        """Sets the given steps' priorities from their errors. A uniform replay ignores them."""
        self._with_errors(functools.partial(self.storage.reprioritize, index), errors)

    def reprioritize_unrolls(self, index: Index, errors: np.ndarray | Tensor) -> None:
        """Sets the priority of every step in the unroll that contains `index[i]` from `errors[i]`."""
        self._with_errors(functools.partial(self.storage.reprioritize_unrolls, index), errors)

    def _with_errors(self, use: Callable[[Any], None], errors: np.ndarray | Tensor) -> None:
        if not self.storage.is_prioritized:
            return
        if self._keeps_tensors:
            use(self._trainer.tensor(errors))
        else:
            self._trainer.fetch(torch.as_tensor(errors), use)


def _rows(field: Any, rows: slice) -> Any:
    """Returns some rows of one field of a `Batch`."""
    if isinstance(field, dict):
        return {name: tensor[rows] for name, tensor in field.items()}
    return None if field is None else field[rows]
