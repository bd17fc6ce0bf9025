"""Defines `Dataset`, the episodes of all the files that a run learns from."""

import contextlib
import functools

import numpy as np

from hpcrl.config import Config, EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.core.user_code import absolute
from hpcrl.envs import Arrays, Spec, make_envs
from hpcrl.envs.factory import IsAGame
from hpcrl.offline.reader import EpisodeFile, in_groups, located
from hpcrl.offline.table import MAX_STEPS, NEXT, NOW
from hpcrl.store.code import run_frozen_config
from hpcrl.store.datasets import dataset_paths

_MAX_OPEN_FILES = 256  # a glob may match more than a process can keep open


class Dataset:
    """Numbers the episodes of several files in a row, and reads any steps of them at once."""

    def __init__(self, config: Config, spec: Spec, *, needs_rewards: bool = False) -> None:
        self._spec = spec
        self.files: list[EpisodeFile] = []
        self.steps = 0
        time_limit = functools.cache(lambda: _time_limit(config.env))
        for path in dataset_paths(config.algo.datasets(), absolute(".")):
            self.files.append(EpisodeFile(path, spec, needs_rewards=needs_rewards, time_limit=time_limit))
            self._release(len(self.files) - 1)
            self.steps += int(self.files[-1].lengths.sum())
            if self.steps > MAX_STEPS:
                raise InputError(f"algo.dataset has more than the limit of {MAX_STEPS:,} steps. Use fewer.")
        if not self.steps:
            raise InputError(f"algo.dataset: {self.files[0].path} has no steps to learn from. Record some.")
        self.lengths = np.concatenate([file.lengths for file in self.files])
        self._file_ends = np.cumsum([len(file.lengths) for file in self.files])

    def _release(self, index: int) -> None:
        if index >= _MAX_OPEN_FILES:
            self.files[index].close()

    def close(self) -> None:
        for file in self.files:
            file.close()

    def require_ends(self) -> None:
        """Raises InputError unless all files say where their episodes end."""
        for index, file in enumerate(self.files):
            file.require_ends()
            self._release(index)

    def read(self, episodes: np.ndarray, times: np.ndarray) -> Arrays:
        """Returns what `EpisodeFile.read` does, and whether each step `goes_on` in the one after it."""
        files, within = located(self._file_ends, episodes)

        def from_file(index: int, chosen: np.ndarray) -> Arrays:
            steps = self.files[index].read(within[chosen], times[chosen])
            self._release(index)
            return steps

        steps = in_groups(files, from_file)
        goes_on = (np.diff(episodes) == 0) & (np.diff(times) == 1)
        for name in self._spec.fields:
            agrees = steps[NEXT + name][:-1] == steps[NOW + name][1:]
            goes_on &= agrees.all(tuple(range(1, agrees.ndim)))
        return steps | {"goes_on": np.append(goes_on, False)}


def _time_limit(env: EnvConfig) -> int | None:
    """Builds an env to find its limit, which a factory, a wrapper or a module's registration may give."""
    if env.max_episode_steps:
        return env.max_episode_steps
    with contextlib.suppress(IsAGame), GlobalGenerators(0):
        run_frozen_config()
        with contextlib.closing(make_envs(env, 1, training=False)) as envs:
            return envs.step_limit or None
    return None
