"""Holds the metrics of a rank's updates until the learner reports them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hpcrl.comm.messages import Stats
from hpcrl.core.errors import RunError
from hpcrl.store.metrics import is_measured


class PendingMetrics:
    """Numbers by name. Tensors stay on their device until `take`, so that no update waits for a GPU."""

    def __init__(self) -> None:
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)
        self._numbers = Stats()

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, float | int):
                self._numbers.add(name, float(value))
            else:
                self._tensors[name].append(torch.as_tensor(value).detach())

    def take(self, updates: int) -> Stats:
        """Returns the sums since the last call. Raises RunError if one is not finite."""
        stats, self._numbers = self._numbers, Stats()
        for name, values in self._tensors.items():
            stacked = torch.stack(values)
            stats.add(name, float(stacked.sum(dtype=torch.float64)), stacked.numel())
        self._tensors.clear()
        broken = [name for name in stats if not math.isfinite(stats[name][0])]
        if broken:
            broken.sort(key=lambda name: name != "loss")
            others = f" So did: {', '.join(broken[1:])}." if broken[1:] else ""
            raise RunError(
                f"Training diverged: the {broken[0]} became non-finite ({stats[broken[0]][0]}) by update "
                f"{updates:,}.{others} No checkpoint holds that. Lower algo.learning_rate, scale the env's "
                "rewards and observations down, or correct any loss of your own."
            )
        # An algorithm's own "return", say, must not be averaged with the episodes'.
        return Stats({f"algo/{name}" if is_measured(name) else name: sums for name, sums in stats.items()})
