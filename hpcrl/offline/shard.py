"""Defines `DatasetShard`, which samples unrolls from one rank's share of a dataset."""

from collections.abc import Iterator

import numpy as np

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import stream
from hpcrl.envs import Spec
from hpcrl.offline.reader import EpisodeFile, Window
from hpcrl.replay import PackedUnrolls
from hpcrl.replay.frames import PlainFrames
from hpcrl.replay.unrolls import Ends
from hpcrl.spaces.spec import concatenated


def episode_places(files: list[EpisodeFile]) -> np.ndarray:
    """Returns [episodes, 2]: each episode's file, and its index in that file."""
    return np.concatenate(
        [np.stack([np.full(one.episodes, n), np.arange(one.episodes)], 1) for n, one in enumerate(files)]
    )


class Episodes:
    """A list of episodes from several files, with their lengths."""

    def __init__(self, files: list[EpisodeFile], places: np.ndarray) -> None:
        """Reads the lengths. `places` is [episodes, 2]: a file's index, and an episode's index in it."""
        self._files, self._places = files, places
        self.lengths = np.array([files[file].length(episode) for file, episode in places.tolist()], np.int64)

    def __getitem__(self, index: int) -> tuple[EpisodeFile, int]:
        return self._files[self._places[index, 0]], int(self._places[index, 1])


class DatasetShard:
    """One rank's training and held-out episodes. Only their index is kept in memory.

    Rank r of N reads episodes r, r + N, r + 2N and so on of each shuffled set. If a set has fewer than N
    episodes, every rank reads all of it.
    """

    replay_unrolls = 0

    def __init__(self, config: Config, spec: Spec, rank: int = 0, ranks: int = 1) -> None:
        self._config, self._spec, self._rank, cadence = config, spec, rank, config.algo.cadence(ranks)
        self._unrolls = len(range(rank, cadence.unrolls, ranks))
        self._length = cadence.unroll_steps + cadence.overlap
        self._validation_share = getattr(config.algo, "validation_share", 0.0)
        self._burn_in = getattr(config.algo, "burn_in_steps", 0)
        self._files = files = [EpisodeFile(source, spec) for source in config.algo.datasets()]
        # Which episodes are held out depends on the seed alone, so it survives a change of ranks.
        places = stream(config.seed, "held out").permutation(episode_places(files))
        held = min(len(places) - 1, int(np.ceil(self._validation_share * len(places))))
        self.training, self.held_out = (
            Episodes(files, part[rank::ranks] if len(part) >= ranks else part)
            for part in (places[held:], places[:held])
        )
        if not self.training.lengths.sum():
            raise InputError(f"algo.dataset: {files[0].path} has no steps to learn from. Record some.")

    def close(self) -> None:
        for file in self._files:
            file.close()

    def describe(self) -> str:
        training, held = self.training.lengths, self.held_out.lengths
        return f"{training.sum():,} steps in {len(training):,} episodes, and {len(held):,} episodes held out"

    def draw(self, env_steps: int, state_size: int, count: int | None = None) -> PackedUnrolls:
        """Returns `count` training unrolls, by default this rank's share of an iteration, then held-out ones.

        The sample depends only on the seed, the rank and `env_steps`, so a resumed run needs no reader state.
        """
        rng, count = stream(self._config.seed, "dataset", self._rank, env_steps), count or self._unrolls
        extra = int(np.ceil(self._validation_share * count)) if self.held_out.lengths.sum() else 0
        rows = []
        for episodes, wanted in (self.training, count), (self.held_out, extra):
            windows = self._windows(episodes, rng, whole=state_size > 0)
            rows += [
                self._row(episodes, windows, burn_in=self._burn_in * (state_size > 0)) for _ in range(wanted)
            ]
        frames, used = {}, max(len(array) for row, _ in rows for array in row.values())
        for name, field in self._spec.fields.items():
            frames[name] = PlainFrames(np.zeros((len(rows), used, *field.shape), field.dtype))
            for data, (row, _) in zip(frames[name].data, rows, strict=True):
                data[: len(row[name])] = row[name]
        steps = {name: np.stack([columns[name] for _, columns in rows]) for name in rows[0][1]}
        steps["position"] = Ends(steps["terminated"], steps["truncated"]).positions(stack=1)
        origin = {
            "state": np.zeros((len(rows), state_size), np.float32),
            "first": np.ones(len(rows), bool),  # each window is learned from as an episode of its own
            "previous_action": np.zeros_like(steps["action"][:, 0]),
            "held_out": np.arange(len(rows)) >= count,
        }
        return PackedUnrolls(dict(frames), steps | {"teacher_action": steps["action"]}, origin)

    def _row(self, episodes: Episodes, windows: Iterator[list[int]], burn_in: int) -> Window:
        """Joins windows of episodes into one unroll. Each window keeps its final observation."""
        parts, left = [], self._length
        while left:
            index, start, stop = next(windows)
            file, episode = episodes[index]
            parts.append(file.read(episode, start, min(stop, start + left)))
            parts[-1].steps["weight"][: burn_in if start else 0] = (
                0  # a window from mid-episode starts without its recurrent state
            )
            left -= len(parts[-1].steps["action"])
        return Window(*map(concatenated, zip(*parts, strict=True)))

    def _windows(self, episodes: Episodes, rng: np.random.Generator, *, whole: bool) -> Iterator[list[int]]:
        """Yields random windows as [episode, start, stop] that cover all steps equally often.

        With `whole`, an episode that fits into an unroll is yielded as one window.
        """
        lengths, steps = episodes.lengths, self._length
        # A window may hang over either end, or else first and last steps would be rare.
        offsets = np.where((lengths <= steps) & (whole or lengths == 0), 0, lengths + steps - 1)
        weights = np.where(offsets, offsets, steps * (lengths > 0))
        while True:
            index = rng.choice(len(lengths), 256, p=weights / weights.sum())
            start = np.where(offsets[index], rng.integers(np.maximum(offsets[index], 1)) - (steps - 1), 0)
            yield from np.stack([index, start.clip(0), np.minimum(start + steps, lengths[index])], 1).tolist()
