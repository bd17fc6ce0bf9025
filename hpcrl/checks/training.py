"""This module holds the checks that build the algorithm, make a few updates, and save and load it."""

import contextlib
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hpcrl.checks.actions import first_spread
from hpcrl.checks.parts import describe_parts
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Lease, Weights
from hpcrl.config import Config
from hpcrl.config.algo_base import ReplayConfig, is_optimizer_name
from hpcrl.config.algos.continuous import OnlineConfig
from hpcrl.config.loading import load, on_one_rank
from hpcrl.config.validation import resolved
from hpcrl.core.errors import RunError
from hpcrl.envs import Envs, Spec
from hpcrl.envs.state import EnvState
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.factory import state_size
from hpcrl.learning.loading import actor_for, initial, training_actor
from hpcrl.learning.network_actor import CPU
from hpcrl.learning.parts import PartRates
from hpcrl.learning.trainer import Trainer
from hpcrl.learning.unrolls import Unrolls
from hpcrl.learning.update_rules import make_rule
from hpcrl.models import to_arrays
from hpcrl.models.encoder import Encoder, example_observation
from hpcrl.models.teams import TeamEncoder
from hpcrl.offline.source import open_shard
from hpcrl.replay import PackedUnrolls
from hpcrl.roles.envs import make_run_envs
from hpcrl.roles.factory import as_rank_envs, make_collector, make_stepping
from hpcrl.rollout.actors import Acting, initial_state
from hpcrl.runtime.learner.checkpointer import Checkpointer
from hpcrl.runtime.learner.device_source import DeviceSource
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import Fence
from hpcrl.store.record import Progress

_UPDATES = 3
_ITERATIONS = 1000  # the most calls of `learn` in which to get those updates
PAST_WARM_UP = 1 << 40  # env steps, after which the network acts and learns
_SLOTS = 64  # the fewest unrolls that the short replay has room for


class TrainingReport(NamedTuple):
    """A training report holds what `try_training` measured."""

    parameters: int
    encoders: dict[str, str]  # how each field is encoded
    metrics: dict[str, float]  # the means over the updates
    state_bytes: int  # weights, optimisers and targets
    spread: str | None  # of the first continuous actions
    parts: list[tuple[str, str]]  # headings and texts


def try_policies(config: Config, spec: Spec, code: Path) -> int:
    """Builds the learner's network, its kind of optimiser, and every other policy that the config names.

    Returns the bytes of the network's weights.
    """
    algorithm = initial(config, spec, code)
    PartRates(config.model, algorithm.model)  # which refuses wrong names
    parameters = [one for one in algorithm.model.parameters() if one.requires_grad]
    settings = config.algo.optimizer_settings()
    is_plain_adam = settings.optimizer == "adam" and not settings.optimizer_kwargs  # which cannot be refused
    if not is_plain_adam and is_optimizer_name(
        settings.optimizer
    ):  # a class may give the key its own meaning
        make_rule(parameters, list(parameters), settings, 1e-8)
    actor = training_actor(config, spec)  # which fails if it needs a part that collectors are not sent
    observation = to_arrays(example_observation(spec, 2))
    actor.act(observation, initial_state(actor, 2), Acting(np.random.default_rng(0), PAST_WARM_UP))
    for key, source in config.policies.items():
        actor_for(source, key, spec, code)
    return sum(one.nbytes for one in itertools.chain(algorithm.model.parameters(), algorithm.model.buffers()))


def try_training(config: Config, spec: Spec, code: Path) -> TrainingReport:
    """Makes a few updates, and checks that a checkpoint restores exactly the same state.

    That happens on the CPU, unless the env needs a GPU.
    """
    config = _small(config)
    try_policies(config, spec, code)
    if not config.learner.envs:
        return _train(None, config, spec, code)
    with contextlib.closing(make_run_envs(config, 2)) as envs:
        return envs.apply(_train, config, spec, code)


def _train(given: Envs | None, config: Config, spec: Spec, code: Path) -> TrainingReport:
    few = config.model_copy(update={"learner": config.learner.model_copy(update={"envs": 2})})
    envs = as_rank_envs(few, given) if given else None
    with tempfile.TemporaryDirectory() as folder:
        algorithm, trainer, checkpointer = _learner(config, spec, code, Path(folder), envs)
        unrolls = _collect(few if envs else config, algorithm, code, envs)
        spread = first_spread(algorithm)
        if config.algo.is_mixing:
            dataset = Unrolls.from_packed(_recorded(config, algorithm), trainer.device)
            list(itertools.islice(trainer.iterate(algorithm, dataset, is_dataset=True), _UPDATES))
        trainer.env_steps = PAST_WARM_UP
        for _ in range(_ITERATIONS):
            list(itertools.islice(trainer.iterate(algorithm, unrolls), _UPDATES - trainer.updates))
            if trainer.updates == _UPDATES:
                break
        else:
            raise RunError(
                f"The algorithm's learn() yielded {trainer.updates} times in {_ITERATIONS} iterations."
            )
        metrics = trainer.metrics.take(trainer.updates).means()
        metrics.pop("learning_rate", None)  # which is that at the end of any schedule
        checkpointer.save(Progress(trainer.env_steps, trainer.updates))
        twin, twins_trainer, _ = _learner(config, spec, code, Path(folder), envs)
    saved, loaded = _state(algorithm, trainer), _state(twin, twins_trainer)
    if saved != loaded:
        raise RunError("The algorithm's state differs after saving and loading.")
    parameters = sum(parameter.numel() for parameter in algorithm.model.parameters())
    encoder = next((one for one in algorithm.model.modules() if isinstance(one, Encoder | TeamEncoder)), None)
    encoders = encoder.describe() if encoder else dict.fromkeys(spec.inputs, "the algorithm's own network")
    encoders |= dict.fromkeys(spec.inputs.keys() - algorithm.actor_spec.inputs.keys(), "for the critic only")
    parts = list(describe_parts(config, algorithm.model, code))
    return TrainingReport(parameters, encoders, metrics, len(saved), spread, parts)


def _small(config: Config) -> Config:
    """Returns the config cut down to one CPU rank and two envs, with a short replay and small batches."""
    cadence, data = config.cadence, on_one_rank(config).model_dump()
    overrides: dict[str, object] = dict(
        learner={"precision": config.learner.precision, "envs": config.learner.envs}, collector={"envs": 2}
    )
    if "replay_capacity" in data["algo"] or isinstance(config.algo, ReplayConfig):
        overrides["algo.replay_capacity"] = max(_SLOTS, cadence.unrolls) * cadence.unroll_steps
    if isinstance(config.algo, ReplayConfig):
        counts_steps_of_unrolls = config.model.recurrent and isinstance(config.algo, OnlineConfig)
        overrides["algo.batch_size"] = 2 * cadence.unroll_steps if counts_steps_of_unrolls else 2
    return resolved(load(data, overrides))


def _learner(
    config: Config, spec: Spec, code: Path, folder: Path, envs: Envs | None
) -> tuple[Algorithm, Trainer, Checkpointer]:
    """Builds an algorithm, a trainer and a checkpointer, and restores any checkpoint in `folder`."""
    device, env_state = (torch.device(envs.device), EnvState(envs)) if envs else (CPU, None)
    algorithm, trainer = initial(config, spec, code), Trainer(config, Collective(), device, envs=envs)
    trainer.prepare(algorithm)
    store = Checkpoints(folder / "checkpoints")
    checkpointer = Checkpointer(
        store, Fence(folder), Collective(), config, algorithm, trainer, lambda: None, env_state
    )
    checkpointer.restore(print)
    return algorithm, trainer, checkpointer


def _recorded(config: Config, algorithm: Algorithm) -> PackedUnrolls:
    with contextlib.closing(open_shard(config, algorithm.spec)) as shard:
        return shard.draw(0, state_size(algorithm), 2)


def _collect(config: Config, algorithm: Algorithm, code: Path, envs: Envs | None) -> Unrolls:
    """Returns a few unrolls, drawn from the dataset or made with the algorithm's weights."""
    if config.algo.is_offline:
        return Unrolls.from_packed(_recorded(config, algorithm), CPU)
    rng = np.random.default_rng(0)
    if envs:
        stepping = make_stepping(config, envs, torch.device(envs.device), rng, code)
        return DeviceSource(config, stepping, algorithm, 0, rng, code, rounds=1).take()[0]
    collector = make_collector(config, 0, rng, code)
    with contextlib.closing(collector.envs):
        collector.load(Weights(0, weights.encode(to_arrays(algorithm.model.state_dict()))))
        lease = Lease(number=0, unrolls=2, oldest=0, version=0, env_steps=0)
        return Unrolls.from_packed(collector.fill(lease)[0], CPU)


def _state(algorithm: Algorithm, trainer: Trainer) -> bytes:
    return weights.encode(to_arrays(algorithm.model.state_dict()) | trainer.state())
