"""Makes the learner, the collectors and the evaluator of a run, for role processes and for `--serial`."""

import contextlib
from collections.abc import Callable, Sized
from pathlib import Path

import numpy as np
import torch

from hpcrl.algos.factory import state_size
from hpcrl.algos.loading import initial
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import EvalWeights
from hpcrl.config import Config
from hpcrl.envs import Spec
from hpcrl.league.collector import LeagueCollector
from hpcrl.league.evaluator import LeagueEvaluator
from hpcrl.league.learner import LeagueLearner
from hpcrl.offline.shard import DatasetShard
from hpcrl.offline.source import DatasetSource
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.episodes import round_size
from hpcrl.runtime.collector.collector import Collector
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.evaluator import Evaluator
from hpcrl.runtime.learner.learner import Learner
from hpcrl.runtime.learner.source import Source
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir


def shared_spec(config: Config, ranks: Collective) -> Spec:
    """Returns the env's spaces on every rank. Only rank 0 builds an env to read them."""
    if ranks.rank:
        return ranks.broadcast(None, Spec)
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        return ranks.broadcast(envs.spec, Spec)


def make_learner(
    config: Config,
    spec: Spec,
    code: Path,
    ranks: Collective,
    device: torch.device,
    coordinator: CoordinatorClient,
    source: Source,
    offer: Callable[[EvalWeights], None],
    signals: Sized = (),
) -> Learner:
    """Returns this rank's learner. It learns from the config's datasets if any, and else from `source`."""
    algorithm, kind = initial(config, spec, code), LeagueLearner if config.league else Learner
    if config.algo.datasets():
        shard = DatasetShard(config, spec, ranks.rank, ranks.size)
        source = DatasetSource(shard, config.cadence.iteration_steps, state_size(algorithm))
    return kind(config, algorithm, ranks, device, coordinator, source, offer, signals)


def make_collector(
    config: Config, index: int, rng: np.random.Generator, code: Path, threads: int = 1
) -> Collector:
    envs = make_run_envs(config, config.collector.envs, threads=threads, workers=config.collector.workers)
    return (LeagueCollector if config.league else Collector)(config, envs, index, rng, code)


def make_evaluator(config: Config, run: RunDir, fence: Fence) -> Evaluator:
    envs = make_run_envs(config, round_size(config.eval.episodes), training=False)
    return (LeagueEvaluator if config.league else Evaluator)(config, envs, run, fence)
