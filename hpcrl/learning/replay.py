"""`Replay`, through which an algorithm stores unrolls and draws transitions or sequences from them."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpcrl.config.algo_base import ReplayConfig
from hpcrl.core.errors import RunError
from hpcrl.learning.batches import Batch
from hpcrl.learning.rank import Rank
from hpcrl.learning.unrolls import Unrolls
from hpcrl.replay import HostStorage, Transitions

_READ_BYTES = 1 << 20  # of observations, which `Replay.draws` reads at once


@dataclass
class Draw:
    """One rank's sample of steps from a replay."""

    place: np.ndarray  # [N]: the steps' indices in the replay
    weight: Tensor | None  # [N]: importance weights, or None if the draw was uniform
    replay: "Replay | None" = None  # None stands for the algorithm's first
    batch: Batch | None = field(default=None, init=False, repr=False)  # if it was read with others


class Replay:
    """One rank's shard of a replay. It takes and returns tensors on the rank's device."""

    def __init__(self, storage: HostStorage, trainer: Rank) -> None:
        self.storage = storage
        self._trainer = trainer

    def __len__(self) -> int:
        return len(self.storage)

    def add(self, unrolls: Unrolls, priorities: np.ndarray | None = None) -> None:
        """Stores unrolls in place of the oldest ones.

        Their steps get `priorities`, [B, unroll_steps], or by default the highest priority so far.
        """
        if len(unrolls):
            self.storage.add(unrolls.packed(), priorities)

    @property
    def _config(self) -> ReplayConfig:
        return self._trainer.replay_config

    def draw(self, batches: int = 1) -> Draw:
        """Samples this rank's share of one or more batches. All ranks call it together."""
        trainer, config = self._trainer, self._config
        if not len(self):
            raise RunError("The algorithm draws from an empty replay. Call its add(unrolls) first.")
        sample = self.storage.sample(batches * trainer.share(config.batch_size), trainer.rng)
        # The sample is stratified and so sorted. Each batch gets a step of every stratum, and a random one,
        # or an update that is made only every second time would never see half of the replay.
        strata = np.arange(len(sample[0])).reshape(-1, batches)
        order = trainer.rng.permuted(strata, axis=1).T.ravel()
        place, probability = (part[order] for part in sample)
        if not config.prioritized:
            return Draw(place, None, self)
        # A step's chance among all ranks' draws is that within its shard, times this rank's share.
        chance = probability * len(probability) / config.batch_size
        weights = chance ** -config.priority_beta_at(trainer.updates)
        weights /= trainer.ranks.max(weights.max(keepdims=True))
        return Draw(place, trainer.tensor(weights.astype(np.float32)), self)

    def draws(self, count: int) -> Iterator[Draw]:
        """Yields `count` draws. Uniform ones are read many at once, which saves copies to the device."""
        together = 1
        while count:
            draw = self.draw(together)
            whole = self.read(draw)
            size = len(draw.place) // together
            for start in range(0, len(draw.place), size):
                rows = operator.itemgetter(slice(start, start + size))
                batch = tree_map_only((Tensor, np.ndarray), rows, whole)
                part = Draw(batch.place, batch.weight, self)
                part.batch = batch
                yield part
            count -= together
            if draw.weight is None:
                batch_bytes = sum(tensor.nbytes for tensor in whole.observation.values()) // together
                together = min(count, max(1, _READ_BYTES // batch_bytes))

    def read(self, draw: Draw) -> Batch:
        """Returns the drawn steps as transitions over algo.n_step steps."""
        if draw.batch and draw.batch.place is draw.place:
            return draw.batch._replace(weight=draw.weight)
        drawn = self.transitions(draw.place, self._config.n_step, self._config.discount)
        return Batch(draw.place, draw.weight, *drawn._replace(reward=self._trainer.weigh(drawn.reward)))

    def transitions(self, index: np.ndarray, n_step: int, discount: float) -> Transitions:
        """Returns the n-step transitions that begin at the given steps, with a reward for each channel."""
        self._require_reach(n_step, "n_step to that many")
        observation, *numbers, following = self.storage.transitions(index, n_step, discount)
        tensor, tensors = self._trainer.tensor, self._trainer.tensors
        return Transitions._make([tensors(observation), *map(tensor, numbers), tensors(following)])

    def sequences(self, index: np.ndarray, length: int) -> Unrolls:
        """Returns the `length` steps from each of the given steps on. Their recurrent state is zero."""
        self._require_reach(length, "sequence_steps to that many, in a Config that subclasses SequenceConfig")
        return Unrolls.from_packed(self.storage.sequences(index, length), self._trainer.device)

    def _require_reach(self, steps: int, setting: str) -> None:
        if not 0 < steps <= self.storage.reach:
            raise RunError(
                f"The algorithm reads {steps} steps in a row from a replay that keeps {self.storage.reach} "
                f"together. Set algo.{setting}."
            )

    def unrolls_at(self, index: np.ndarray) -> Unrolls:
        """Returns the unroll that contains each of the given steps, with its stored recurrent state."""
        return Unrolls.from_packed(self.storage.unrolls_at(index), self._trainer.device)

    def spend(self, count: int) -> Unrolls:
        """Draws up to `count` distinct unrolls from a replay whose priorities count the uses left."""
        return Unrolls.from_packed(self.storage.spend(count, self._trainer.rng), self._trainer.device)

    def reprioritize(self, index: np.ndarray, errors: np.ndarray | Tensor) -> None:
        """Sets the given steps' priorities from their errors. A uniform replay ignores them."""
        self._with_errors(functools.partial(self.storage.reprioritize, index), errors)

    def reprioritize_unrolls(self, index: np.ndarray, errors: np.ndarray | Tensor) -> None:
        """Sets the priority of every step in the unroll that contains `index[i]` from `errors[i]`."""
        self._with_errors(functools.partial(self.storage.reprioritize_unrolls, index), errors)

    def _with_errors(self, use: Callable[[np.ndarray], None], errors: np.ndarray | Tensor) -> None:
        if self.storage.is_prioritized:
            self._trainer.fetch(torch.as_tensor(errors), use)
