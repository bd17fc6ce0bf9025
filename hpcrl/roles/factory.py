"""Makes the learner, the collectors and the evaluator of a run, for role processes and for `--serial`."""

import contextlib
from collections.abc import Sized
from pathlib import Path

import numpy as np
import torch

from hpcrl.callbacks.learner_hook import callback_hook
from hpcrl.comm.collective import Collective
from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import child_seed, seed_globals, stream
from hpcrl.envs import Envs, Spec
from hpcrl.envs.state import EnvState
from hpcrl.envs.tensor import TensorEnvs
from hpcrl.games.match_env import MatchEnv
from hpcrl.league.collector_hook import MatchHook
from hpcrl.league.evaluator_hook import DuelHook
from hpcrl.league.fielding import Fielding
from hpcrl.league.learner_hook import LeagueHook
from hpcrl.league.rank_matches import RankMatches
from hpcrl.learning.compiler import Compiler
from hpcrl.learning.factory import state_size
from hpcrl.learning.loading import initial
from hpcrl.learning.trainer import Trainer
from hpcrl.learning.unrolls import Unrolls
from hpcrl.offline.source import DatasetSource, open_shard
from hpcrl.placement import MAIN_GROUP, Slot
from hpcrl.replay import PackedUnrolls
from hpcrl.roles.envs import first_env_index, make_evaluation_envs, make_run_envs
from hpcrl.roles.limits import (
    lease_unrolls,
    require_room_for_batches,
    require_room_for_dataset,
    require_room_for_unrolls,
)
from hpcrl.roles.video_hook import VideoHook
from hpcrl.runtime.collector.collector import Collector, stepping_unit
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.evaluator import Evaluator, EvaluatorHook
from hpcrl.runtime.learner.device_source import DeviceSource, Stepping
from hpcrl.runtime.learner.env_stepping import EnvStepping
from hpcrl.runtime.learner.learner import Hook, Learner
from hpcrl.runtime.learner.source import Source, Unpacking
from hpcrl.search.learner_hook import MemberHook, TrialHook
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir


def shared_spec(config: Config, ranks: Collective, slot: Slot) -> Spec:
    """Returns the env's spaces on every rank. Only rank 0 builds an env to read them."""
    if ranks.rank:
        return ranks.broadcast(None, Spec)
    number = config.groups.index(slot.group) if slot.kind == "learner" else slot.index
    with contextlib.closing(
        make_run_envs(config, 1, first_index=first_env_index(config, slot.kind, number))
    ) as envs:
        return ranks.broadcast(envs.spec, Spec)


def seed_role(config: Config, slot: Slot, restarts: int) -> None:
    """Seeds the global generators of a learner rank or an inference server, on its GPU too."""
    seed_globals(seed := child_seed(stream(config.seed, slot.name, restarts)))
    torch.cuda.manual_seed(seed)


def make_learner(
    config: Config,
    slot: Slot,
    restarts: int,
    code: Path,
    ranks: Collective,
    device: torch.device,
    coordinator: CoordinatorClient,
    collectors: Source[PackedUnrolls],
    signals: Sized = (),
    spec: Spec | None = None,
) -> Learner:
    """Returns this rank's learner. It learns from its own envs or `collectors`, from datasets, or both.

    Given the env's `spec`, it need not make an env to read that.
    """
    number = config.groups.index(slot.group) * ranks.size + ranks.rank  # among the ranks of all groups
    rng = stream(config.seed, "learner envs", number, restarts)
    # A simulator may allow a process only one env, so the rank's own also gives the spaces.
    envs = make_rank_envs(config, number, device, rng) if config.learner.envs else None
    spec = envs.spec if envs else spec or shared_spec(config, ranks, slot)
    seed_role(config, slot, restarts)
    require_room_for_batches(config, spec)
    algorithm = initial(config, spec, code)
    dataset_unrolls = 0
    source: Source[Unrolls] = Unpacking(collectors, device)
    dataset: Source[Unrolls] | None = None
    if config.algo.datasets():
        shard = open_shard(config, spec, ranks.rank, ranks.size)
        require_room_for_dataset(config, spec, shard.replay_unrolls)
        dataset = Unpacking(
            DatasetSource(shard, config.cadence.iteration_steps, state_size(algorithm)), device
        )
        if config.algo.is_offline:
            source, dataset, dataset_unrolls = dataset, None, shard.replay_unrolls
    trainer = Trainer(config, ranks, device, dataset_unrolls, envs)
    if envs:
        source = DeviceSource(
            config,
            make_stepping(config, envs, device, rng, code, trainer.compiler),
            algorithm,
            ranks.rank,
            rng,
            code,
        )
        envs.keep_alive = coordinator.keep_alive
    hooks, env_state = _hooks(config, slot.group), EnvState(envs) if envs else None
    return Learner(config, algorithm, trainer, coordinator, source, hooks, signals, env_state, dataset)


def _hooks(config: Config, group: str) -> list[Hook]:
    hooks: list[Hook] = []
    if config.callbacks:
        hooks.append(callback_hook(group))
    if config.league:
        hooks.append(LeagueHook(config))
    if config.is_trial and config.tune and config.tune.scheduler:
        hooks.append(TrialHook(config) if group == MAIN_GROUP else MemberHook())
    return hooks


def make_rank_envs(config: Config, number: int, device: torch.device, rng: np.random.Generator) -> Envs:
    count, first = config.learner.envs, first_env_index(config, "collector", number)
    seed = child_seed(rng)
    return as_rank_envs(
        config, make_run_envs(config, count, seed=seed, here=True, first_index=first, device=str(device))
    )


def as_rank_envs(config: Config, envs: Envs) -> Envs:
    count = config.learner.envs
    if envs.count != count:
        raise InputError(
            f"{config.env.label} was asked for {count:,} envs, but made {envs.count:,}. Give it a parameter "
            "num_envs, leave that out of env.kwargs, and set the number with learner.envs."
        )
    return envs


def make_stepping(
    config: Config,
    envs: Envs,
    device: torch.device,
    rng: np.random.Generator,
    code: Path,
    compiler: Compiler | None = None,
) -> Stepping:
    """Returns the way in which a rank on that device steps its envs."""
    if isinstance(envs, TensorEnvs):
        return EnvStepping(config, envs, rng, compiler)
    assert isinstance(envs, MatchEnv)
    fetch = RunDir(code.parent).read_weights
    fielding = Fielding(config, envs, code, fetch, device) if config.league else None
    return RankMatches(config, envs, device, rng, fielding)


def make_collector(
    config: Config, index: int, rng: np.random.Generator, code: Path, threads: int = 1
) -> Collector:
    """Returns collector number `index` of all groups. It also seeds the global generators from `rng`."""
    envs = make_run_envs(
        config,
        config.collector.envs,
        seed=child_seed(rng),
        first_index=first_env_index(config, "collector", index),
        threads=threads,
        workers=config.collector.workers,
        unit=stepping_unit(config),
    )
    require_room_for_unrolls(config, envs.spec, lease_unrolls(config))
    seed_globals(child_seed(rng))
    hooks = [MatchHook(config, envs, code)] if config.league and isinstance(envs, MatchEnv) else []
    return Collector(config, envs, index // len(config.groups), rng, code, hooks)


def make_evaluator(config: Config, run: RunDir, fence: Fence) -> Evaluator:
    rng = stream(config.seed, "evaluator")
    envs, *variants = (
        make_evaluation_envs(config.with_env(env), config.eval.episodes, number, seed=child_seed(rng))
        for number, env in enumerate([config.env, *config.eval_envs.values()])
    )
    hooks: list[EvaluatorHook] = []
    if config.league and isinstance(envs, MatchEnv):
        hooks.append(DuelHook(config, envs, run))
    if config.eval.video_every_steps:
        hooks.append(VideoHook(config, envs, run, fence))
    return Evaluator(config, envs, dict(zip(config.eval.envs, variants, strict=True)), run, fence, hooks)
