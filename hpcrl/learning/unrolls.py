"""`Unrolls`, the one form in which an algorithm gets experience, whatever its source."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcrl.envs import Arrays, Spec
from hpcrl.models import Tensors, to_arrays, to_device
from hpcrl.replay import PackedUnrolls
from hpcrl.replay.frames import Frames, Rows, frames_for
from hpcrl.replay.unrolls import Ends

_POSITION = "position"  # among the packed steps: where each one's observation lies in the frames


class Observations(ABC):
    """Where the observations of B unrolls of T steps are kept.

    Indices into them are worked out from `ends`, and stay on its device. Nothing then has to be read back.
    """

    @property
    @abstractmethod
    def ends(self) -> Tensor:
        """Returns which steps terminate and which are truncated, [2, B, T], where the observations are."""

    @cached_property
    def most_truncations(self) -> int:
        """Returns a bound on the episodes that are truncated within any one unroll, before its last step."""
        return int(most_truncations(*self.ends))

    @abstractmethod
    def for_learning(self, index: Tensor) -> Tensor:
        """Returns a tensor that was worked out from `ends` on the rank's device."""

    @abstractmethod
    def at(self, rows: Tensor, times: Tensor, after: Tensor | bool = False) -> Tensors:
        """Returns what N steps acted on, [N, ...], or what followed them where `after` is true."""

    @abstractmethod
    def every(self, *, after: bool = False, fields: Collection[str] | None = None) -> Tensors:
        """Returns the same for all steps, [B * T, ...], unroll by unroll."""

    @abstractmethod
    def take(self, rows: Rows) -> "Observations": ...

    @abstractmethod
    def packed(self, steps: Arrays, origin: Arrays) -> PackedUnrolls:
        """Returns whole unrolls in the form that the host's replay stores."""


class PackedObservations(Observations):
    """Observations that came from collectors, a dataset or a replay. They stay packed until indexed."""

    def __init__(self, unrolls: PackedUnrolls, device: torch.device) -> None:
        self._stored = unrolls
        self._readable = unrolls  # with the fields decompressed that have been read whole
        self._device = device

    @cached_property
    def ends(self) -> Tensor:
        return torch.from_numpy(np.stack(self._stored.ends))

    def for_learning(self, index: Tensor) -> Tensor:
        return to_device(index.numpy(), self._device)

    def at(self, rows: Tensor, times: Tensor, after: Tensor | bool = False) -> Tensors:
        is_after = after if isinstance(after, bool) else after.numpy()
        return _on_device(self._readable.observations(rows.numpy(), times.numpy(), is_after), self._device)

    def every(self, *, after: bool = False, fields: Collection[str] | None = None) -> Tensors:
        unrolls = self._readable
        frames: dict[str, Frames] = {
            name: unrolls.frames[name].unpacked() for name in fields or unrolls.frames
        }
        self._readable = replace(unrolls, frames=unrolls.frames | frames)
        rows, times = np.divmod(np.arange(len(unrolls) * unrolls.length), unrolls.length)
        return _on_device(replace(unrolls, frames=frames).observations(rows, times, after), self._device)

    def take(self, rows: Rows) -> "PackedObservations":
        part = PackedObservations(self._stored.take(rows), self._device)
        part._readable = self._readable.take(rows)
        return part

    def packed(self, steps: Arrays, origin: Arrays) -> PackedUnrolls:
        return replace(self._stored, steps=steps | {_POSITION: self._stored.steps[_POSITION]}, origin=origin)


@dataclass(frozen=True)
class DeviceObservations(Observations):
    """Observations that a rank has made on its own device."""

    spec: Spec
    seen: Tensors  # each [B, T, ...]
    following: Tensors  # the same; at an episode's end, the final one
    flags: Tensor  # [2, B, T]: terminated and truncated
    known_truncations: int | None = None  # `most_truncations`, if that need not be read from the device

    @property
    def ends(self) -> Tensor:
        return self.flags

    @cached_property
    def most_truncations(self) -> int:
        return super().most_truncations if self.known_truncations is None else self.known_truncations

    def for_learning(self, index: Tensor) -> Tensor:
        return index

    def at(self, rows: Tensor, times: Tensor, after: Tensor | bool = False) -> Tensors:
        index = rows, times
        if isinstance(after, bool):
            return _take(self.following if after else self.seen, index)
        return {
            name: where_rows(after, self.following[name][index], field[index])
            for name, field in self.seen.items()
        }

    def every(self, *, after: bool = False, fields: Collection[str] | None = None) -> Tensors:
        whole = self.following if after else self.seen
        return {name: whole[name].flatten(0, 1) for name in fields or whole}

    def take(self, rows: Rows) -> "DeviceObservations":
        index = _index(rows, self.flags.device)
        return DeviceObservations(
            self.spec,
            _take(self.seen, index),
            _take(self.following, index),
            self.flags[:, index],
            self.most_truncations,  # so that the parts of a batch wait once between them
        )

    def packed(self, steps: Arrays, origin: Arrays) -> PackedUnrolls:
        position = Ends(steps["terminated"], steps["truncated"]).positions(stack=1)
        rows = np.arange(len(position))[:, None]
        used = position[:, -1] + 2
        frames: dict[str, Frames] = {}
        for name, seen in to_arrays(self.seen).items():
            data = np.zeros((len(seen), used.max(), *seen.shape[2:]), seen.dtype)
            data[rows, position + 1] = self.following[name].numpy(force=True)
            data[rows, position] = seen
            frames[name] = frames_for(self.spec.fields[name], data, used)
        return PackedUnrolls(frames, steps | {_POSITION: position}, origin)


@dataclass(frozen=True)
class Unrolls:
    """B unrolls, each T consecutive steps of one env, as tensors on the rank's device.

    They have this form whether collectors, a dataset or a tensor env made them. An unroll runs on through
    episodes, so it needs no padding. T includes any overlap with the next unroll. `len(unrolls)` is B. Read
    the observations through `Sequences` or `Samples`.

    Attributes:
        steps: Tensors of `[B, T, ...]`: "action", "reward" (with a channel axis), "terminated", "truncated",
            and whatever else the algorithm's `explore` returned.
        origin: Tensors of `[B, ...]`: what came before the first step, such as the recurrent state and the
            weights' version.
    """

    steps: Tensors
    origin: Tensors
    observations: Observations

    @staticmethod
    def from_packed(packed: PackedUnrolls, device: torch.device) -> "Unrolls":
        steps = {name: array for name, array in packed.steps.items() if name != _POSITION}
        observations = PackedObservations(packed, device)
        return Unrolls(_on_device(steps, device), _on_device(packed.origin, device), observations)

    def packed(self) -> PackedUnrolls:
        return self.observations.packed(to_arrays(self.steps), to_arrays(self.origin))

    def __len__(self) -> int:
        return len(self.steps["reward"])

    @property
    def length(self) -> int:
        """T, the number of steps in each unroll."""
        return self.steps["reward"].shape[1]

    @property
    def device(self) -> torch.device:
        return self.steps["reward"].device

    @property
    def first(self) -> Tensor:
        """`[B, T]`: whether each step is the first of its episode."""
        ended = self.steps["terminated"] | self.steps["truncated"]
        return torch.cat([self.origin["first"][:, None], ended[:, :-1]], 1)

    @property
    def in_first_episode(self) -> Tensor:
        """`[B, T]`: whether each step is in the episode of its unroll's first step."""
        return _until_an_end(self.steps["terminated"] | self.steps["truncated"])

    @property
    def previous_action(self) -> Tensor:
        """`[B, T, ...]`: the action before each step. It is zero at the first step of an episode."""
        action = torch.cat([self.origin["previous_action"][:, None], self.steps["action"][:, :-1]], 1)
        return where_rows(self.first, torch.zeros_like(action), action)

    def take(self, rows: Rows) -> "Unrolls":
        index = _index(rows, self.device)
        return Unrolls(_take(self.steps, index), _take(self.origin, index), self.observations.take(rows))

    def n_step_returns(
        self, rows: np.ndarray | Tensor, times: np.ndarray | Tensor, n_step: int, discount: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the n-step rewards, discounts and last times of the N steps at `rows` and `times`.

        The reward, [N, channels], is a discounted sum over n steps or up to the episode's end. The discount,
        [N], applies to the value of the next observation of the last step summed, and is zero after
        termination. The last time, [N], is that step's.
        """
        row, time = (
            part if isinstance(part, Tensor) else to_device(np.asarray(part), self.device)
            for part in (rows, times)
        )
        covered = row[:, None], time[:, None] + torch.arange(n_step, device=self.device)
        span = n_step_span(self.steps["terminated"][covered], self.steps["truncated"][covered], discount)
        reward = (self.steps["reward"][covered] * span.weights[..., None]).sum(1)
        return reward, span.discount, time + span.steps - 1


class Span(NamedTuple):
    """What N returns of up to n steps cover."""

    steps: Tensor  # [N]: up to and with the first that ends an episode
    weights: Tensor  # [N, n]: each reward's discount, and zero after the episode's end
    discount: Tensor  # [N]: on the value of what followed the last step; zero after termination


def n_step_span(terminated: Tensor, truncated: Tensor, discount: float) -> Span:
    """Takes the flags of the n steps from each of N steps on, [N, n]."""
    ended = terminated | truncated
    counted = _until_an_end(ended)
    steps = counted.sum(1)
    powers = (discount ** torch.arange(ended.shape[1] + 1, dtype=torch.float64, device=ended.device)).float()
    return Span(steps, counted * powers[:-1], powers[steps] * ~(terminated & counted).any(1))


def _until_an_end(ended: Tensor) -> Tensor:
    """Marks each row's steps up to and with the first that ends an episode."""
    return ended.cumsum(1) == ended


def most_truncations(terminated: Tensor, truncated: Tensor) -> Tensor:
    """Returns the most episodes that are truncated within one of B unrolls, before its last step."""
    return (truncated & ~terminated)[:, :-1].sum(1).max()


def where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Is `torch.where` for a condition that has only the leading axes of the values."""
    return torch.where(
        condition.view(*condition.shape, *[1] * (other.dim() - condition.dim())), chosen, other
    )


def _on_device(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: to_device(array, device) for name, array in arrays.items()}


def _index(rows: Rows, device: torch.device) -> Tensor | slice:
    return rows if isinstance(rows, slice) else to_device(rows, device)


def _take(tensors: Tensors, index: Any) -> Tensors:
    return {name: tensor[index] for name, tensor in tensors.items()}
