"""One rank's share of a dataset, drawn as unrolls. It keeps only an index in memory."""

import itertools

import numpy as np

from hpcrl.config import Config
from hpcrl.config.algos import BCConfig
from hpcrl.datasets.reading import EpisodeFile
from hpcrl.envs import Spec
from hpcrl.errors import InputError
from hpcrl.replay import Unrolls
from hpcrl.replay.frames import PlainFrames
from hpcrl.seeds import stream


class _Episodes:
    def __init__(self, files: list[EpisodeFile], places: np.ndarray) -> None:
        """`places` is [episodes, 2]: a file, and an episode in it."""
        self._files, self._places = files, places
        self.lengths = np.array([files[file].length(episode) for file, episode in places.tolist()], np.int64)

    def __getitem__(self, index: int) -> tuple[EpisodeFile, int]:
        return self._files[self._places[index, 0]], int(self._places[index, 1])


class Shard:
    def __init__(self, config: Config, spec: Spec, rank: int = 0, ranks: int = 1) -> None:
        assert isinstance(config.algo, BCConfig)
        self._config, self._algo, self._spec, self._rank = config, config.algo, spec, rank
        self._files = files = [EpisodeFile(source, spec) for source in config.algo.datasets()]
        places = np.concatenate(
            [np.stack([np.full(one.episodes, n), np.arange(one.episodes)], 1) for n, one in enumerate(files)]
        )
        # Which episodes are held out depends on the seed alone, so it survives a change of ranks.
        places = stream(config.seed, "held out").permutation(places)
        held = min(len(places) - 1, int(np.ceil(config.algo.validation_share * len(places))))
        self.training, self.held_out = (
            _Episodes(files, part[rank::ranks] if len(part) >= ranks else part)
            for part in (places[held:], places[:held])
        )
        if not self.training.lengths.sum():
            raise InputError(f"algo.dataset: {files[0].path} has no steps to learn from. Record some.")
        self._unrolls = len(range(rank, config.algo.cadence(ranks).unrolls, ranks))

    def close(self) -> None:
        for file in self._files:
            file.close()

    def draw(self, env_steps: int, state_size: int, count: int | None = None) -> Unrolls:
        """An iteration's unrolls, and some held-out ones. They follow from the counter alone."""
        rng, steps, count = (
            stream(self._config.seed, "dataset", self._rank, env_steps),
            self._algo.unroll_steps,
            count or self._unrolls,
        )
        extra = int(np.ceil(self._algo.validation_share * count)) if self.held_out.lengths.sum() else 0
        shape = (count + extra, steps)
        frames = {
            name: np.empty((*shape, *field.shape), field.dtype) for name, field in self._spec.fields.items()
        }
        action = self._spec.actions.random(rng, shape[0] * steps)
        action, weight, ended = (
            action.reshape(*shape, *action.shape[1:]),
            np.ones(shape, np.float32),
            np.zeros(shape, bool),
        )
        for episodes, rows in (self.training, range(count)), (self.held_out, range(count, shape[0])):
            pieces = self._pieces(episodes, rng, whole=state_size > 0)
            for row in rows:
                filled = 0
                while filled < steps:
                    index, start, stop = next(pieces)
                    stop = min(stop, start + steps - filled)
                    file, episode = episodes[index]
                    window, at = file.read(episode, start, stop), (row, slice(filled, filled + stop - start))
                    for name, array in window.observation.items():
                        frames[name][at] = array
                    action[at], weight[at] = window.action, window.weight
                    if state_size and start:  # the memory of what came before is missing
                        weight[at][: self._algo.burn_in_steps] = 0
                    filled += stop - start
                    ended[row, filled - 1] = True
        # Cloning never asks what a step led to, so the unrolls have no frames for that.
        columns = {
            "position": np.tile(np.arange(steps, dtype=np.int32), (shape[0], 1)),
            "teacher_action": action,
            "weight": weight,
            "terminated": ended,
            "truncated": np.zeros(shape, bool),
        }
        origin = {
            "state": np.zeros((shape[0], state_size), np.float32),
            "held_out": np.arange(shape[0]) >= count,
        }
        return Unrolls({name: PlainFrames(data) for name, data in frames.items()}, columns, origin)

    def _pieces(
        self, episodes: _Episodes, rng: np.random.Generator, *, whole: bool
    ) -> "itertools.chain[tuple[int, int, int]]":
        """Endless (episode, start, stop) that cover all steps equally. `whole` keeps short episodes uncut."""
        lengths, steps = episodes.lengths, self._algo.unroll_steps
        # A window may hang over either end, or else first and last steps would be rare.
        offsets = np.where((lengths <= steps) & (whole or lengths == 0), 0, lengths + steps - 1)
        weights = np.where(offsets, offsets, steps * (lengths > 0))

        def some() -> list[tuple[int, int, int]]:
            index = rng.choice(len(lengths), 256, p=weights / weights.sum())
            start = np.where(offsets[index], rng.integers(np.maximum(offsets[index], 1)) - (steps - 1), 0)
            return list(
                zip(
                    index.tolist(),
                    start.clip(0).tolist(),
                    np.minimum(start + steps, lengths[index]).tolist(),
                    strict=True,
                )
            )

        return itertools.chain.from_iterable(iter(some, None))
