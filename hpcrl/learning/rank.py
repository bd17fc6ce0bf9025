"""`Rank`, the part of a trainer that knows its device, its counters and the other ranks."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpcrl.comm.collective import Collective
from hpcrl.config import Config
from hpcrl.config.algo_base import ReplayConfig
from hpcrl.config.schedule import Schedule
from hpcrl.core.errors import RunError
from hpcrl.core.seeds import stream
from hpcrl.learning.batch_norms import SharedStatistics
from hpcrl.learning.compiler import outside_graph
from hpcrl.learning.transfers import Transfers
from hpcrl.models import StateLayout, Tensors, to_device
from hpcrl.store.record import PlayerState

Result = TypeVar("Result")


class Rank:
    """One learner rank's place in its run. Batches and replays need no more of a `Trainer` than this."""

    def __init__(self, config: Config, ranks: Collective, device: torch.device) -> None:
        self.ranks = ranks
        self.device = device
        self.rng = stream(config.seed, "learner", ranks.rank)
        self.pinning = 0  # this rank's unrolls of a dataset, in the iteration that puts it beside live data
        # The runtime keeps these counters over all ranks. `env_steps` includes the `new_steps` of the
        # current iteration.
        self.env_steps = 0
        self.new_steps = 0
        self.updates = 0
        self.player_state = PlayerState()
        self.algo = config.algo
        self.cadence = config.cadence_for(ranks.size)
        self.state_layout = StateLayout()
        batch = config.algo.batch_size if isinstance(config.algo, ReplayConfig) else self.cadence.unrolls
        self.statistics = SharedStatistics(ranks, self.share(batch))  # of the batch norms
        self.transfers = Transfers(device, is_deterministic=config.deterministic)
        self._config = config

    @property
    def replay_config(self) -> ReplayConfig:
        if not isinstance(self.algo, ReplayConfig):
            raise RunError("An algorithm that draws from a replay needs a ReplayConfig as its Config.")
        return self.algo

    @property
    def player_steps(self) -> int:
        """The env steps since the run began or, in a league, since the weights were last replaced."""
        return self.env_steps - self.player_state.player_began

    @property
    def own_steps(self) -> int:
        """The env steps since the run began or, in a league, those of all the player's turns."""
        return self.player_state.earlier_steps + self.env_steps - self.player_state.period_began

    @property
    def learning_rate(self) -> float:
        """The present value of `algo.learning_rate`, after any schedule."""
        return self.scheduled(self.algo.learning_rate)

    def scheduled(self, learning_rate: float | None) -> float:
        """Returns the given rate, or else `algo.learning_rate`, after `algo.learning_rate_schedule`."""
        rate = self.algo.learning_rate if learning_rate is None else learning_rate
        last = self._config.stop.env_steps
        if self.algo.learning_rate_schedule == "constant" or not last:
            return rate
        schedule = Schedule(start=float(rate), end=0.0, steps=last)
        if self.algo.learning_rate_schedule == "cosine_to_half":
            schedule = Schedule(start=float(rate), end=rate / 2, steps=last, shape="cosine")
        return schedule.at(self.env_steps - self.new_steps)

    def weigh(self, reward: Tensor) -> Tensor:
        """Sums rewards, `[..., channels]`, over the channels, weighted by `algo.reward_weights`."""
        if not (weights := self.algo.reward_weights):
            return reward.sum(-1)
        weighted = (reward[..., channel] * weight for channel, weight in enumerate(weights))
        return functools.reduce(operator.add, weighted)

    def standardized(self, values: Tensor) -> Tensor:
        """Standardises values by their mean and deviation over all ranks, which must call it together."""
        exact = self.tensor(values).double()
        (mean,), (variance,) = self._moments(exact)
        return ((exact - mean) / (variance.clamp(min=0).sqrt() + 1e-8)).float()

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean of all ranks' values, without a gradient. All ranks call it together."""
        if self.ranks.size == 1:
            return values.detach().mean()
        sums = torch.stack([values.detach().sum(), values.new_full((), values.numel())])
        outside_graph(self.ranks.sum_in_place, sums)
        return sums[0] / sums[1]

    def explained_variance(self, predicted: Tensor, target: Tensor) -> dict[str, float]:
        """Returns that metric over all ranks, which must call it together. Constant targets have none."""
        (_, mean), (residual, variance) = self._moments(target - predicted, target).tolist()
        if variance <= 1e-12 * (variance + mean**2):
            return {}
        return {"explained_variance": 1 - residual / variance}

    def _moments(self, *values: Tensor) -> Tensor:
        """Returns the means and the variances over all ranks, [2, tensors], of some tensors of one shape."""
        exact = torch.stack(values).detach().double().reshape(len(values), values[0].numel())
        sums = torch.stack([torch.ones_like(exact).sum(1), exact.sum(1), exact.square().sum(1)])
        count, total, squares = self.ranks.sum(sums)
        return torch.stack([total / count, squares / count - (total / count) ** 2])

    def share(self, total: int) -> int:
        """Returns this rank's part of `total` items that are divided as evenly as possible among ranks."""
        return len(range(self.ranks.rank, total, self.ranks.size))

    def shared_rng(self, purpose: str) -> np.random.Generator:
        """Returns a new generator, which is the same on all ranks that ask for it after as many updates."""
        return stream(self._config.seed, purpose, self.updates)

    def ahead(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Schedules `work` and returns a function that gives its result.

        The work runs during the next update if there is a background thread, and otherwise when the result is
        asked for. It must therefore use no random state, no collective and nothing that the update changes.
        """
        return self.transfers.ahead(work)

    def fetch(self, tensor: Tensor, use: Callable[[np.ndarray], None]) -> None:
        """Calls `use` with the tensor as an array: from a GPU, at the next `fetch` or the iteration's end."""
        self.transfers.fetch(tensor, use)

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        """Returns an array as a tensor on the device, without waiting for a GPU."""
        return to_device(array, self.device)

    def tensors(self, arrays: Mapping[str, np.ndarray | Tensor]) -> Tensors:
        """Applies `tensor` to each array of a dict."""
        return {name: self.tensor(array) for name, array in arrays.items()}

    def forward(self, module: Callable[..., Any], *inputs: Any) -> Any:
        """Calls the module in `learner.precision`, which is float32 or bfloat16 autocast."""
        if self._config.learner.precision == "fp32":
            return module(*inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            return module(*inputs)
