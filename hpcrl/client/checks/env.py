"""This module holds the checks of the env, the controllers and the dataset. It does not need torch."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from hpcrl.config import Config
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.envs import MASK, Arrays, Envs, Spec
from hpcrl.offline.shard import DatasetShard
from hpcrl.placement import MAIN_GROUP
from hpcrl.roles.coordinator_main import make_controllers
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.recorder import Recorder
from hpcrl.spaces import trees

_PACKING_MARGIN = 1.5  # a trained agent's frames compress less well than a random agent's
_SAMPLE_UNROLLS = 32
_SLACK = 1e-4  # the relative amount by which rounding may take a value past its bound


class EnvReport(NamedTuple):
    """An env report holds what `try_env` learned from stepping the env."""

    spec: Spec
    steps: int
    episodes: int
    step_bytes: float  # the estimated size of one step in the replay


def try_env(config: Config, steps: int, *, forgiving: bool) -> EnvReport:
    """Takes `steps` random actions, checks the observations against their space, and measures their size.

    With `forgiving`, exceptions that the env raises while playing are ignored, because the run's
    `env.error_budget` may allow them.
    """
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        config.algo.require_support(envs.spec)
        try:
            return _play(config, envs, steps)
        except Exception as error:
            if isinstance(error, InputError) or not forgiving:
                raise
            return EnvReport(envs.spec, 0, 0, sum(f.bytes for f in envs.spec.fields.values()))


def try_controllers(config: Config) -> None:
    """Asks each controller for its first orders. In a league, that adds the players and picks opponents."""
    for controller in make_controllers(config):
        controller.order(MAIN_GROUP, "collector")


def try_dataset(config: Config, spec: Spec) -> str | None:
    """Checks the shapes of all episodes and the values of some. Returns a summary, or None if no dataset."""
    if not config.algo.datasets():
        return None
    with contextlib.closing(DatasetShard(config, spec)) as shard:
        shard.draw(0, 0, _SAMPLE_UNROLLS)
        training, held = shard.training.lengths, shard.held_out.lengths
        return f"{training.sum():,} steps in {len(training):,} episodes, and {len(held):,} episodes held out"


def _play(config: Config, envs: Envs, steps: int) -> EnvReport:
    cadence, rng = config.cadence, np.random.default_rng(0)
    recorder, state = Recorder(envs.spec, cadence.unroll_steps, cadence.overlap), np.zeros((envs.count, 0))
    observation, size, episodes = envs.reset([config.seed % 2**31] * envs.count), 0.0, 0
    for _ in range(steps):
        _require_bounds(envs.observation_space, observation)
        action = envs.spec.actions.random(rng, envs.count, observation.get(MASK))
        result = envs.step(action)
        recorder.add(observation, state, {"action": action}, result, 0)
        observation, episodes = result.observation, episodes + len(result.episodes)
        if recorder.full:
            unrolls = recorder.cut()
            size = max(size, unrolls.blank(1).nbytes, _PACKING_MARGIN * unrolls.nbytes / len(unrolls))
    return EnvReport(envs.spec, steps, episodes, size / cadence.unroll_steps + 8)  # 8 B: the priority


def _require_bounds(space: Any, observation: Arrays) -> None:
    """Raises SpaceError if a value of the observation lies outside the bounds of its Box."""
    for path, leaf in trees.leaves(space) if space is not None else ():
        name = trees.name_of("observation", path)
        if isinstance(leaf, spaces.Box) and name in observation:
            values, low, high = observation[name], leaf.low.astype(float), leaf.high.astype(float)
            slack = _SLACK * (1 + np.abs(values))
            if len(outside := np.argwhere((values < low - slack) | (values > high + slack))):
                at = tuple(outside[0, 1:].tolist())
                raise SpaceError(
                    f"The env gave {values[tuple(outside[0])]:g} at {name}{list(at) or ''}, but its space "
                    f"allows {low[at]:g} to {high[at]:g}. Correct the env, or widen the space."
                )
