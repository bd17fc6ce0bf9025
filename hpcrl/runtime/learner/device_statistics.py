"""Sums the returns and other numbers of a tensor env on its device, so that no step waits for a GPU."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hpcrl.comm.messages import Stats
from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs.info import SUCCESS_KEYS, expanded, value_at
from hpcrl.envs.tensor import TensorEnvs, TensorStep


class DeviceStatistics:
    """The same statistics that a collector gives, for the steps since the last `take`."""

    def __init__(self, config: EnvConfig, envs: TensorEnvs) -> None:
        self._config = config
        self._weights = torch.tensor(envs.return_weights, device=envs.device)
        self._sums = self._weights.new_zeros(envs.count, len(self._weights))  # of the episodes' rewards
        self._steps = self._weights.new_zeros(envs.count)
        self._all = torch.ones(envs.count, dtype=torch.bool, device=envs.device)
        self._is_whole = ~self._all  # an env may start its first episode part-way
        self._values: dict[str, list[tuple[Tensor, Tensor]]] = {}  # each value, and whether it counts: [envs]

    def on_step(self, result: TensorStep, ended: Tensor) -> None:
        sums, steps, goes_on = self._sums + result.task_reward, self._steps + 1, ~ended
        self._sums, self._steps = sums * goes_on[:, None], steps * goes_on
        ended, self._is_whole = ended & self._is_whole, ended | self._is_whole
        last = result.extras.get("final_info", result.extras)
        found = {
            "return": (sums, ended),
            "episode_steps": (steps, ended),
            "reward_per_step": (result.task_reward, self._all),
        }
        if len(self._weights) > 1:
            found |= {f"episode/return_{channel}": (one, ended) for channel, one in enumerate(sums.T)}
        for prefix, extras, keys, named_in, counts in (
            ("episode", last, SUCCESS_KEYS, None, ended),
            ("episode", last, self._config.log_episode, "env.log_episode", ended),
            ("info", result.extras, self._config.log_info, "env.log_info", self._all),
        ):
            for key in expanded(extras, keys) if named_in else keys:
                if (value := self._number(extras, key, named_in)) is not None:
                    found[f"{prefix}/{key}"] = value, counts
        for name, pair in found.items():
            self._values.setdefault(name, []).append(pair)

    def _number(self, extras: Mapping[str, Any], key: str, named_in: str | None) -> Tensor | None:
        """Returns a copy of each env's number under the key. A single number is every env's."""
        value = value_at(extras, key)
        if isinstance(value, numbers.Real):
            return torch.full_like(self._steps, float(value))
        if isinstance(value, Tensor) and value.numel() in (1, len(self._all)):
            return value.flatten().to(self._steps, copy=True).expand_as(self._all)
        if value is not None and named_in:
            raise InputError(
                f"{named_in} names {key!r}, which is {value!r:.60}. It must be a number, or a tensor with "
                "one for each env."
            )
        return None

    def take(self) -> Stats:
        sums = []
        for pairs in self._values.values():
            values, counts = map(torch.stack, zip(*pairs, strict=True))
            if values.ndim == 3:  # with an axis of channels
                values = (values * self._weights).sum(-1)
            counts = counts & values.isfinite()
            sums.append(torch.stack([values.where(counts, 0).sum(dtype=torch.float64), counts.sum()]))
        found, self._values = zip(self._values, torch.stack(sums).numpy(force=True).tolist(), strict=True), {}
        return Stats({name: (total, count) for name, (total, count) in found if count})
