"""Estimates how many collectors it takes to keep a GPU busy, from the measured speed of one."""

import contextlib
import math
import time
from collections.abc import Iterator

import numpy as np
import torch

from hpcrl.checks.training import PAST_WARM_UP
from hpcrl.config import Config
from hpcrl.config.algo_base import ReplayConfig
from hpcrl.config.algos.continuous import OnlineConfig
from hpcrl.config.schema import MAX_COLLECTORS
from hpcrl.config.simulators import suite_of
from hpcrl.envs import Envs, Spec
from hpcrl.learning.loading import training_actor
from hpcrl.models import to_arrays
from hpcrl.models.encoder import example_observation
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import Acting, initial_state

STEP = "feeding"
# What a GPU is assumed to do. These are round figures, and not measurements.
_UPDATE_SECONDS = 0.002  # however small the batch is
_IMAGES_PER_SECOND = 100_000
_VECTORS_PER_SECOND = 5_000_000

_MAX_ENVS = 8
_MAX_BATCH = 256  # observations for the policy
_MAX_STEPS = 100
_SECONDS = 0.5
_ON_THE_RANK = "this is a tensor env: to step it on the GPU with no collectors, set learner.envs, say to 4096"


def feeding(config: Config) -> Iterator[tuple[str, str]]:
    """Yields lines for `hpcrl check`, unless the run has no collectors or is to use no GPU."""
    if not config.collectors or config.learner.device == "cpu" or config.learner.gpus_per_rank == 0:
        return
    if (suite := suite_of(config.env.id)) and suite.is_tensor_env:  # which may be costly to make again
        yield STEP, _ON_THE_RANK
        return
    with contextlib.closing(make_run_envs(config, min(config.collector.envs, _MAX_ENVS))) as envs:
        if envs.parts:  # which only tensor envs and games have
            yield STEP, _ON_THE_RANK
            return
        spec, speed = envs.spec, _collector_speed(config, envs)
    yield from ((STEP, line) for line in advice(config, spec, speed))


def _collector_speed(config: Config, envs: Envs) -> float:
    """Returns the env steps that one collector makes in a second, with the time that its policy takes."""
    rng, actor = np.random.default_rng(0), training_actor(config, envs.spec)
    batch = min(config.collector.envs, _MAX_BATCH)
    example, state = to_arrays(example_observation(envs.spec, batch)), initial_state(actor, batch)
    observation = envs.reset(list(range(envs.count)))
    workers = max(1, min(config.collector.workers, config.collector.cpus))
    seconds: list[float] = []  # for one step of one env
    deadline, threads = time.perf_counter() + _SECONDS, torch.get_num_threads()
    torch.set_num_threads(config.collector.cpus)
    try:
        while len(seconds) < 2 or (len(seconds) < _MAX_STEPS and time.perf_counter() < deadline):
            action = envs.spec.actions.random(rng, envs.count, envs.spec.allowed(observation))
            began = time.perf_counter()
            if not config.inference.count:
                actor.act(example, state, Acting(rng, PAST_WARM_UP))
            acted = time.perf_counter()
            observation = envs.step(action).observation
            seconds.append((acted - began) / batch + (time.perf_counter() - acted) / envs.count / workers)
    finally:
        torch.set_num_threads(threads)
    return 1 / float(np.mean(seconds[1:]))  # the first step loads and compiles


def advice(config: Config, spec: Spec, speed: float) -> list[str]:
    """Returns the estimate, and the settings that follow from it, for collectors of that `speed`."""
    has_images = any(field.is_image for field in spec.inputs.values())
    rate = _IMAGES_PER_SECOND if has_images else _VECTORS_PER_SECOND
    ranks, (updates, samples) = config.learner.ranks, _work_per_step(config)
    appetite = 1 / (updates * _UPDATE_SECONDS + samples / ranks / rate)
    count = min(math.ceil(appetite / speed), MAX_COLLECTORS)
    gpus, need = ("one GPU", "needs") if ranks == 1 else (f"{ranks} GPUs", "need")
    lines = [
        f"a collector makes about {speed:,.0f} steps/s here; {gpus} would take about {appetite:,.0f}, "
        f"assuming {1000 * _UPDATE_SECONDS:g} ms an update plus a second for {rate:,} samples"
    ]
    if settings := _settings(config, count):
        lines.append(f"{gpus} {need} about {count:,} collector(s): set {', '.join(settings)}")
    else:
        lines.append(f"the {config.collector.count:,} collector(s) should keep {gpus} busy")
    if any(one.startswith("algo.") for one in settings):
        lines.append("without those algo keys collectors would idle, but with them a step may teach less")
    if count > config.collector.count and not has_images:
        lines.append("written as a tensor env, it would run on the GPU itself, with learner.envs")
    return lines


def _work_per_step(config: Config) -> tuple[float, float]:
    """Returns the updates, and the samples trained on over all ranks, that one env step brings about."""
    algo, cadence = config.algo, config.cadence
    if isinstance(algo, ReplayConfig):
        counts_unrolls = config.model.recurrent and not isinstance(algo, OnlineConfig)
        sequence = cadence.unroll_steps if counts_unrolls else 1
        return 1 / algo.steps_per_update, algo.batch_size * sequence / algo.steps_per_update
    epochs = getattr(algo, "epochs", 1)
    size = getattr(algo, "minibatch_size", None) or getattr(algo, "batch_size", None) or math.inf
    return epochs / min(size, cadence.iteration_steps), epochs


def _settings(config: Config, count: int) -> list[str]:
    """Returns the settings with which `count` collectors all work, also while the ranks learn."""
    algo, cadence, ranks = config.algo, config.cadence, config.learner.ranks
    settings = [f"collector.count={count}"] if count > config.collector.count else []
    if (envs := count * config.collector.envs) > cadence.usable_envs:
        settings.append(algo.setting_for(ranks * math.ceil(envs / ranks)))
    if getattr(algo, "max_lag", None) == 0:
        settings.append("algo.max_lag=1")
    return settings
