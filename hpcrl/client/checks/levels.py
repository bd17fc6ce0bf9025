"""Finds envs whose copies all play the same levels in turn, so that an evaluation sees only the first few."""

import contextlib

import numpy as np

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.roles.envs import make_run_envs

_RESETS = 24  # two copies that toss a coin agree so often once in 16 million times


def require_varied_levels(config: Config) -> None:
    """Raises InputError if two copies of the env, with other seeds, go through one series of levels."""
    first, second = (_first_observations(config, copy) for copy in range(2))
    if first == second and len(set(first)) > 1:
        raise InputError(
            "Every copy of the env starts the same series of episodes, whatever the seeds, so evaluations "
            "would cover only its first levels. In reset(seed=...), call super().reset(seed=seed), and "
            "choose the level with self.np_random."
        )


def _first_observations(config: Config, copy: int) -> list[bytes]:
    observations = []
    with contextlib.closing(make_run_envs(config, 1, seed=copy, first_index=copy, training=False)) as envs:
        for seed in range(copy * _RESETS, (copy + 1) * _RESETS):
            with GlobalGenerators(seed):
                fields = envs.reset([seed] * envs.count).values()
            observations.append(b"".join(np.asarray(field).tobytes() for field in fields))
    return observations
