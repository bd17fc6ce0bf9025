"""Cuts the steps of a vector env into unrolls."""

from typing import NamedTuple

import numpy as np

from hpcrl.envs import Arrays, Spec, Step
from hpcrl.replay.frames import Frames, PackedFrames, PlainFrames
from hpcrl.replay.unrolls import Unrolls


class _Entry(NamedTuple):
    observation: Arrays
    decision: Arrays
    result: Step
    version: int


class Recorder:
    def __init__(self, spec: Spec, steps: int, overlap: int) -> None:
        self._spec = spec
        self._steps = steps
        self._length = steps + overlap
        self._entries: list[_Entry] = []

    @property
    def full(self) -> bool:
        return len(self._entries) == self._length

    def add(self, observation: Arrays, decision: Arrays, result: Step, version: int) -> None:
        """Records that the envs saw `observation`, did decision["action"] and got `result`."""
        self._entries.append(_Entry(observation, decision, result, version))

    def cut(self, player: int = 0) -> Unrolls:
        """An unroll for each env. Its overlap stays behind as the start of the next."""
        entries, self._entries = self._entries, self._entries[self._steps :]
        steps = {name: np.stack([e.decision[name] for e in entries], 1) for name in entries[0].decision}
        steps["reward"] = np.stack([e.result.reward for e in entries], 1).astype(np.float32)[..., None]
        steps["terminated"] = np.stack([e.result.terminated for e in entries], 1)
        steps["truncated"] = np.stack([e.result.truncated for e in entries], 1)
        ended = steps["terminated"] | steps["truncated"]
        steps["valid"] = np.ones_like(ended)
        earlier_ends = ended.cumsum(1) - ended
        steps["position"] = (np.arange(self._length) + self._spec.stack * earlier_ends).astype(np.int32)
        frames = {name: self._frames(name, entries, steps["position"], ended) for name in self._spec.fields}
        origin: Arrays = {
            "player": np.full(len(ended), player, np.int32),
            "version": np.full(len(ended), entries[0].version, np.int64),
        }
        return Unrolls(frames, steps, origin, self._spec.stack)

    def _frames(self, name: str, entries: list[_Entry], position: np.ndarray, ended: np.ndarray) -> Frames:
        field, stack = self._spec.fields[name], self._spec.stack

        def windows(observations: Arrays) -> np.ndarray:  # [N, stack, ...]
            return observations[name] if stack > 1 else observations[name][:, None]

        used = position[:, -1] + stack + 1
        first = windows(entries[0].observation)
        data = np.zeros((len(first), used.max(), *first.shape[2:]), first.dtype)
        data[:, :stack] = first
        newest = np.stack([windows(entry.result.observation)[:, -1] for entry in entries], 1)
        data[np.arange(len(data))[:, None], position + stack] = newest
        for t in np.flatnonzero(ended.any(0)).tolist():
            rows, result = ended[:, t].nonzero()[0], entries[t].result
            data[rows, position[rows, t] + stack] = windows(result.final)[:, -1]
            if t + 1 < len(entries):
                columns = position[rows, t + 1, None] + np.arange(stack)
                data[rows[:, None], columns] = windows(result.observation)[rows]
        return PackedFrames.pack(data, used) if field.is_image else PlainFrames(data)
