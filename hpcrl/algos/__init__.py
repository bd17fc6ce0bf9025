"""Algorithms. They know nothing of sockets, MPI or schedulers."""

import torch

from hpcrl.algos.base import Algorithm
from hpcrl.algos.dqn import DQN
from hpcrl.algos.ppo import PPO
from hpcrl.algos.trainer import Trainer
from hpcrl.config import Config
from hpcrl.envs import Spec
from hpcrl.errors import InputError

__all__ = ["Algorithm", "Trainer", "make_algorithm"]

_ALGORITHMS: dict[str, type[Algorithm]] = {"dqn": DQN, "ppo": PPO}


def make_algorithm(config: Config, spec: Spec) -> Algorithm:
    """On the CPU, with weights that depend on the seed alone."""
    if problem := config.algo.unsupported(discrete_actions=bool(spec.actions.choices)):
        raise InputError(problem)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        algorithm = _ALGORITHMS[config.algo.name](config.algo, config.model, spec)
    algorithm.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return algorithm
