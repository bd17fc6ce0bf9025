"""Defines `Unrolls`, the form in which all experience is sent, stored and learned from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpcrl.envs import Arrays
from hpcrl.replay.frames import Frames, Rows, frames_from_arrays


@dataclass(frozen=True)
class Unrolls:
    """A batch of B unrolls, each T consecutive steps of one env. T includes any overlap with the next.

    Each frame is stored once. Step t's observation is the `stack` frames from `position[t]` on, and its next
    observation is the window one frame later. At the end of an episode that later window is the true final
    observation, and the next episode's first window follows it.
    """

    frames: dict[str, Frames]
    # [B, T, ...]: position, action, reward (with a channel axis), terminated, truncated, and whatever
    # else the algorithm's `explore` returned. An unroll runs on through episodes, so it needs no padding.
    steps: Arrays
    # [B, ...]: the policy's recurrent state before the first step, and the version of its weights.
    origin: Arrays
    stack: int = 1

    def __len__(self) -> int:
        return len(self.steps["position"])

    @property
    def length(self) -> int:
        return self.steps["position"].shape[1]

    @property
    def nbytes(self) -> int:
        parts: list[Any] = [*self.frames.values(), *self.steps.values(), *self.origin.values()]
        return sum(part.nbytes for part in parts)

    def observations(self, rows: np.ndarray, times: np.ndarray, after: np.ndarray | bool = False) -> Arrays:
        """Returns the observations of N steps, [N, ...], or their next observations where `after` is true."""
        starts = self.steps["position"][rows, times] + after
        windows = {name: frames.windows(rows, starts, self.stack) for name, frames in self.frames.items()}
        return windows if self.stack > 1 else {name: window[:, 0] for name, window in windows.items()}

    def n_step_returns(
        self, rows: np.ndarray, times: np.ndarray, n_step: int, discount: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the n-step rewards, discounts and last times of the N steps at `rows` and `times`.

        The reward, [N, channels], is a discounted sum over n steps or up to the episode's end. The discount,
        [N], applies to the value of the next observation of the last step summed, and is zero after
        termination. The last time, [N], is that step's.
        """
        steps, span = self.steps, (rows[:, None], times[:, None] + np.arange(n_step))
        ended = steps["terminated"][span] | steps["truncated"][span]
        counted = ended.cumsum(1) == ended  # up to and with the first end
        weights = (counted * discount ** np.arange(n_step)).astype(np.float32)
        length = counted.sum(1)
        last = times + length - 1
        remaining = (discount**length * ~steps["terminated"][rows, last]).astype(np.float32)
        return (steps["reward"][span] * weights[..., None]).sum(1), remaining, last

    def take(self, rows: Rows) -> "Unrolls":
        frames = {name: part.take(rows) for name, part in self.frames.items()}
        return Unrolls(frames, _take(self.steps, rows), _take(self.origin, rows), self.stack)

    def blank(self, count: int) -> "Unrolls":
        """Returns zeroed storage for `count` such unrolls, enough even if every step ends an episode."""
        most = self.length * (1 + self.stack)
        frames = {name: part.blank(count, most) for name, part in self.frames.items()}
        return Unrolls(frames, _blank(self.steps, count), _blank(self.origin, count), self.stack)

    def put(self, rows: Rows, other: "Unrolls") -> None:
        for name, frames in self.frames.items():
            frames.put(rows, other.frames[name])  # type: ignore[arg-type]
        for mine, theirs in (self.steps, other.steps), (self.origin, other.origin):
            for name, array in mine.items():
                array[rows] = theirs[name]

    def unpacked(self) -> "Unrolls":
        """Returns the same unrolls with decompressed frames, which are faster to read many times."""
        return replace(self, frames={name: part.unpacked() for name, part in self.frames.items()})

    @staticmethod
    def join(parts: Sequence["Unrolls"]) -> "Unrolls":
        if len(parts) == 1:
            return parts[0]
        whole, start = parts[0].blank(sum(map(len, parts))), 0
        for part in parts:
            whole.put(slice(start, start + len(part)), part)
            start += len(part)
        return whole

    def to_arrays(self) -> Arrays:
        """Returns the unrolls as a flat dict of arrays, the form in which they are sent and saved."""
        used = int(self.steps["position"].max()) + self.stack + 1
        arrays = {"stack": np.array(self.stack)}
        arrays |= {f"steps/{name}": array for name, array in self.steps.items()}
        arrays |= {f"origin/{name}": array for name, array in self.origin.items()}
        for name, frames in self.frames.items():
            arrays |= {f"frames/{name}/{key}": array for key, array in frames.to_arrays(used).items()}
        return arrays

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Unrolls":
        groups: dict[str, Arrays] = defaultdict(dict)
        for path, array in arrays.items():
            group, _, name = path.rpartition("/")
            groups[group][name] = array
        frames = {
            group.removeprefix("frames/"): frames_from_arrays(parts)
            for group, parts in groups.items()
            if group.startswith("frames/")
        }
        return Unrolls(frames, groups["steps"], groups["origin"], int(arrays["stack"]))


def _take(arrays: Arrays, rows: Rows) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _blank(arrays: Arrays, count: int) -> Arrays:
    return {name: np.zeros((count, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
