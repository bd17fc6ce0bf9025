"""Defines `ReplayShard`, which reads one rank's share of a dataset whole, for its replay."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import stream
from hpcrl.envs import Arrays, Spec, Step
from hpcrl.offline.reader import EpisodeFile
from hpcrl.offline.shard import Episodes, episode_places
from hpcrl.replay import PackedUnrolls
from hpcrl.rollout.recorder import Before, Recorder
from hpcrl.spaces.spec import concatenated

_CHUNK_BYTES = 32 << 20  # of uncompressed observations that are read at a time
_NOW, _NEXT = "now/", "next/"  # prefixes of the observation fields among a step's arrays


class ReplayShard:
    """One rank's share of a dataset's transitions, as the unrolls that collectors would have made of them.

    The episodes are shuffled and laid end to end, and each rank takes an equal run of the steps. Its last
    unroll is filled up with its first steps again.
    """

    def __init__(self, config: Config, spec: Spec, rank: int = 0, ranks: int = 1) -> None:
        self._spec, self._cadence = spec, config.algo.cadence(ranks)
        self._files = [EpisodeFile(source, spec) for source in config.algo.datasets()]
        self._episodes = Episodes(
            self._files, stream(config.seed, "dataset").permutation(episode_places(self._files))
        )
        self.steps = int(self._episodes.lengths.sum())
        self._start, self._stop = self.steps * rank // ranks, self.steps * (rank + 1) // ranks
        self.replay_unrolls = math.ceil(self.steps / ranks / self._cadence.unroll_steps)
        self._chunk_steps = max(1, _CHUNK_BYTES // (spec.stack * spec.frame_bytes))
        self._none: PackedUnrolls | None = None

    def describe(self) -> str:
        return f"{self.steps:,} steps in {len(self._episodes.lengths):,} episodes, all for the replay"

    def close(self) -> None:
        for file in self._files:
            file.close()

    def draw(self, env_steps: int, state_size: int, count: int | None = None) -> PackedUnrolls:
        """Returns all unrolls, or the first `count`, for a run's first iteration, and none for later ones.

        A checkpoint's replay holds them from then on.
        """
        if not env_steps:
            return PackedUnrolls.join(list(self._unrolls(state_size, count)))
        if self._none is None:
            self._none = self.draw(0, state_size, 1).take(np.zeros(0, int))
        return self._none

    def _unrolls(self, state_size: int, count: int | None) -> Iterator[PackedUnrolls]:
        steps, overlap = self._cadence.unroll_steps, self._cadence.overlap
        first, held, size = None, [], 0
        for window in self._windows():
            held.append(window)
            size += len(window["action"])
            if size >= (count * steps if count else max(steps, self._chunk_steps)) + overlap:
                whole, rows = concatenated(held), count or (size - overlap) // steps
                first = first or _rows(whole, np.arange(steps + overlap))
                yield self._recorded(whole, rows, state_size)
                if count:
                    return
                held, size = [_rows(whole, np.arange(rows * steps, size))], size - rows * steps
        if size:
            whole = concatenated(held)
            first = first or _rows(whole, np.arange(steps + overlap) % size)
            yield self._recorded(concatenated([whole, first]), math.ceil(size / steps), state_size)
        elif first is None:
            raise InputError(
                f"algo.dataset: {self._files[0].path} has too few steps with a next observation for each "
                "learner rank to get one. Record more."
            )

    def _windows(self) -> Iterator[Arrays]:
        """Yields this rank's steps in order. Only the last one of an episode or of the share is cut off."""
        ends = self._episodes.lengths.cumsum()
        for index, (begin, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            start, stop = max(self._start, begin) - begin, min(self._stop, end) - begin
            # No chunk is a lone last step, as the one before it is cut off if that step has to be dropped.
            edges = [start, *range(start + self._chunk_steps + 1, stop - 1, self._chunk_steps + 1), stop]
            last_action = None  # an episode that the share cuts counts as beginning at the cut
            for low, high in itertools.pairwise(edges) if start < stop else ():
                window = _transitions(*self._episodes[index], low, high, is_last=high == stop)
                action = window["action"]
                window["first"] = (np.arange(len(action)) == 0) & (last_action is None)
                window["previous_action"] = np.roll(action, 1, 0)
                window["previous_action"][:1] = 0 if last_action is None else last_action
                last_action = action[-1:]
                yield window

    def _recorded(self, steps: Arrays, rows: int, state_size: int) -> PackedUnrolls:
        """Cuts the steps into `rows` unrolls, as if each were an env of a collector."""
        cadence, state = self._cadence, np.zeros((rows, state_size), np.float32)
        recorder, starts = (
            Recorder(self._spec, cadence.unroll_steps, cadence.overlap),
            np.arange(rows) * cadence.unroll_steps,
        )

        def fields(prefix: str, index: np.ndarray) -> Arrays:
            return {name: steps[prefix + name][index] for name in self._spec.fields}

        for at in (starts + t for t in range(cadence.unroll_steps + cadence.overlap)):
            terminated, truncated = steps["terminated"][at], steps["truncated"][at]
            ended, following = terminated | truncated, fields(_NEXT, at)
            for name, array in fields(_NOW, (at[ended] + 1) % len(steps["action"])).items():
                following[name][ended] = array
            result = Step(following, steps["reward"][at], terminated, truncated, fields(_NEXT, at[ended]), [])
            before = Before(state, steps["first"][at], steps["previous_action"][at])
            recorder.add(fields(_NOW, at), before, {"action": steps["action"][at]}, result, 0)
        return recorder.cut()


def _transitions(file: EpisodeFile, episode: int, start: int, stop: int, *, is_last: bool) -> Arrays:
    """Reads steps of an episode. One that neither terminates nor has a next observation is left out."""
    observation, read = file.read(episode, start, stop)
    file.require_rewards(episode, read["reward"])
    terminated = file.terminations(episode, start, stop)
    count = stop - start - int(not (terminated[-1] or read["has_next"][-1]))
    steps = dict(action=read["action"], reward=read["reward"], terminated=terminated)
    if file.spec.actions.is_bounded and not file.spec.actions.choices:
        steps["action"] = steps["action"].clip(-1, 1)  # as the env did
    steps["truncated"] = (np.arange(stop - start) == count - 1) & is_last & ~terminated
    steps |= {_NOW + name: array[:-1] for name, array in observation.items()}
    steps |= {_NEXT + name: array[1:] for name, array in observation.items()}
    return {name: array[:count] for name, array in steps.items()}


def _rows(arrays: Arrays, index: np.ndarray) -> Arrays:
    return {name: array[index] for name, array in arrays.items()}
