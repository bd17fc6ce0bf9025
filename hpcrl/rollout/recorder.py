"""Defines `Recorder`, which cuts the steps of a vector env into unrolls."""

from typing import NamedTuple

import numpy as np

from hpcrl.envs import Arrays, Spec, Step
from hpcrl.replay.frames import Frames, PackedFrames, PlainFrames
from hpcrl.replay.unrolls import Unrolls


class _Entry(NamedTuple):
    observation: Arrays
    state: np.ndarray
    decision: Arrays
    result: Step
    version: int


class Recorder:
    """A buffer for a vector env's steps, which is `full` when each env has `steps + overlap` of them."""

    def __init__(self, spec: Spec, steps: int, overlap: int) -> None:
        self._spec = spec
        self._overlap = overlap
        self._length = steps + overlap
        self._entries: list[_Entry] = []
        self._skipped: np.ndarray | int = 0  # for each env, the entries that were only a reset

    @property
    def full(self) -> bool:
        count = len(self._entries)
        return count >= self._length and count - np.max(self._skipped) >= self._length

    def add(
        self, observation: Arrays, state: np.ndarray, decision: Arrays, result: Step, version: int
    ) -> None:
        """Records that a policy in `state` saw `observation`, did decision["action"] and got `result`."""
        self._entries.append(_Entry(observation, state, decision, result, version))
        if result.skipped is not None:
            self._skipped = self._skipped + result.skipped

    def cut(self) -> Unrolls:
        """Returns an unroll for each env, and keeps the last `overlap` steps as the start of the next."""
        entries, self._entries, self._skipped = self._entries, [], 0
        for entry in entries[len(entries) - self._overlap :]:
            self.add(*entry)
        if entries[0].result.skipped is not None:
            entries = _without_skipped(entries, self._length)
        steps = {name: np.stack([e.decision[name] for e in entries], 1) for name in entries[0].decision}
        steps["reward"] = np.stack([e.result.reward for e in entries], 1).astype(np.float32)
        steps["terminated"] = np.stack([e.result.terminated for e in entries], 1)
        steps["truncated"] = np.stack([e.result.truncated for e in entries], 1)
        ended = steps["terminated"] | steps["truncated"]
        earlier_ends = ended.cumsum(1) - ended
        steps["position"] = (np.arange(self._length) + self._spec.stack * earlier_ends).astype(np.int32)
        frames = {name: self._frames(name, entries, steps["position"], ended) for name in self._spec.fields}
        origin = {"state": entries[0].state, "version": np.full(len(ended), entries[0].version, np.int64)}
        return Unrolls(frames, steps, origin, self._spec.stack)

    def _frames(self, name: str, entries: list[_Entry], position: np.ndarray, ended: np.ndarray) -> Frames:
        """Lays out one observation field as `Unrolls` describes, with each frame stored once."""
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
        return (
            PackedFrames.pack(data, used) if field.is_image and field.dtype == "uint8" else PlainFrames(data)
        )


def _without_skipped(entries: list[_Entry], length: int) -> list[_Entry]:
    """Returns each env's first `length` real steps, as if it were reset in the step that ends an episode.

    Envs that skipped fewer steps lose their last few, which is safe because unrolls are self-contained.
    """
    skipped = np.array([entry.result.skipped for entry in entries])
    times, envs = skipped.argsort(0, kind="stable")[:length], np.arange(skipped.shape[1])

    def picked(arrays: list[np.ndarray]) -> np.ndarray:  # [length, E, ...]
        return np.stack(arrays)[times, envs]

    def each(batches: list[Arrays]) -> list[Arrays]:
        whole = {name: picked([batch[name] for batch in batches]) for name in batches[0]}
        return [{name: array[t] for name, array in whole.items()} for t in range(length)]

    seen, led_to = each([e.observation for e in entries]), each([e.result.observation for e in entries])
    decisions, states = each([e.decision for e in entries]), picked([e.state for e in entries])
    reward, terminated, truncated = (
        picked([getattr(e.result, name) for e in entries]) for name in ("reward", "terminated", "truncated")
    )
    compact = []
    for t, following in enumerate([*seen[1:], led_to[-1]]):
        final = {name: array[terminated[t] | truncated[t]] for name, array in led_to[t].items()}
        result = Step(following, reward[t], terminated[t], truncated[t], final, [])
        compact.append(_Entry(seen[t], states[t], decisions[t], result, entries[0].version))
    return compact
