"""Sums the returns and other numbers of a tensor env on its device, so that no step waits for a GPU."""

import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hpcrl.comm.messages import Stats
from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs.info import SUCCESS_KEYS, expanded, value_at
from hpcrl.envs.tensor import TensorEnvs, TensorStep

Counted = dict[str, tuple[Tensor, Tensor]]  # by name: values, and which of them count


class DeviceStatistics:
    """The same statistics that a collector gives, for the T steps of E envs since the last `take`.

    A step only keeps its tensors. `take` then computes with all of them at once, in far fewer operations.
    """

    def __init__(self, config: EnvConfig, envs: TensorEnvs) -> None:
        self._config = config
        self._count = envs.count
        self._weights = torch.tensor(envs.return_weights, device=envs.device)
        # [E, channels + 1]: the rewards and the steps of each env's running episode.
        self._so_far = self._weights.new_zeros(envs.count, len(self._weights) + 1)
        # An env may start its first episode part-way.
        self._is_whole = torch.zeros(envs.count, dtype=torch.bool, device=envs.device)
        self._rewards: list[Tensor] = []
        self._ended: list[Tensor] = []
        self._numbers: dict[str, dict[int, Tensor]] = defaultdict(dict)  # of the extras, by name and time

    def on_step(self, result: TensorStep, ended: Tensor) -> None:
        last = result.extras.get("final_info", result.extras)
        for prefix, extras, keys, named_in in (
            ("episode", last, SUCCESS_KEYS, None),
            ("episode", last, self._config.log_episode, "env.log_episode"),
            ("info", result.extras, self._config.log_info, "env.log_info"),
        ):
            for key in expanded(extras, keys) if named_in else keys:
                if (value := self._number(extras, key, named_in)) is not None:
                    self._numbers[f"{prefix}/{key}"][len(self._ended)] = value
        self._rewards.append(result.task_reward)
        self._ended.append(ended)

    def _number(self, extras: Mapping[str, Any], key: str, named_in: str | None) -> Tensor | None:
        """Returns a copy of each env's number under the key. A single number is every env's."""
        value = value_at(extras, key)
        if isinstance(value, numbers.Real):
            return self._weights.new_full((self._count,), float(value))
        if isinstance(value, Tensor) and value.numel() in (1, self._count):
            return value.flatten().to(self._weights, copy=True).expand(self._count)
        if value is not None and named_in:
            raise InputError(
                f"{named_in} names {key!r}, which is {value!r:.60}. It must be a number, or a tensor with "
                "one for each env."
            )
        return None

    def take(self) -> Stats:
        rewards = torch.stack(self._rewards).double()  # [T, E, channels]
        ended = torch.stack(self._ended)
        episode = ended.cumsum(0) - ended.long()  # of each step, counted from the env's running one
        ends_whole = ended & (self._is_whole | (episode > 0))
        sums = self._episode_sums(rewards, episode, ended)
        self._is_whole = self._is_whole | ended.any(0)

        every_step = torch.ones_like(ended)
        found: Counted = {
            "return": ((sums[..., :-1] * self._weights).sum(2), ends_whole),
            "episode_steps": (sums[..., -1], ends_whole),
            "reward_per_step": ((rewards * self._weights).sum(2), every_step),
        }
        for channel in range(len(self._weights)) if len(self._weights) > 1 else ():
            found[f"episode/return_{channel}"] = sums[..., channel], ends_whole
        for name, by_time in self._numbers.items():
            counts = every_step if name.startswith("info/") else ends_whole
            found[name] = torch.stack(list(by_time.values())), torch.stack([counts[t] for t in by_time])
        self._rewards.clear()
        self._ended.clear()
        self._numbers.clear()
        return _summed(found)

    def _episode_sums(self, rewards: Tensor, episode: Tensor, ended: Tensor) -> Tensor:
        """Returns the rewards and steps of each step's episode so far, [T, E, channels + 1]."""
        amounts = torch.nn.functional.pad(rewards, (0, 1), value=1.0)
        amounts[0] += self._so_far
        index = episode[..., None].expand_as(amounts)
        sums = torch.zeros_like(amounts).scatter_add_(0, index, amounts).gather(0, index)
        self._so_far = sums[-1] * ~ended[-1, :, None]
        return sums


def _summed(found: Counted) -> Stats:
    """Sums the finite values that count, and reads all sums from the device at once."""
    sums = []
    for values, counts in found.values():
        counts = counts & values.isfinite()
        sums.append(torch.stack([values.where(counts, 0).sum(), counts.sum()]))
    read = zip(found, torch.stack(sums).numpy(force=True).tolist(), strict=True)
    return Stats({name: (total, count) for name, (total, count) in read if count})
