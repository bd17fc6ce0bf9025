"""Chooses the number of threads that a role computes with."""

import os

import torch
from torch import nn

from hpcrl.config import Config
from hpcrl.core.processes import cpu_count
from hpcrl.learning.trainer import Trainer

# Below both of these, threads cost more than they save.
_SMALL_MODEL = 200_000  # parameters
_SMALL_UPDATE = 40_000_000  # parameters times a rank's steps


def use_threads(config: Config, cpus: int) -> int:
    """Sets and returns the number of torch threads.

    Floating-point sums depend on that number, so a deterministic run gets one thread, and also torch's
    deterministic algorithms.
    """
    threads = 1 if config.deterministic else min(cpus, cpu_count())
    torch.set_num_threads(threads)
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch before 2.10 demands it on a GPU
        torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
    return threads


def use_learning_threads(
    config: Config, cpus: int, model: nn.Module, trainer: Trainer, ranks: int = 1
) -> int:
    """Sets and returns the number of torch threads for one of `ranks` learner ranks on this host.

    A small update gets one. With replay and one core or a GPU, a second thread prepares the next batch.
    """
    if trainer.replays and not config.learner.cpus:
        cpus = max(cpus, 2)  # the collectors mostly wait for the replay ratio, so their core is free
    cpus, on_gpu = min(cpus, max(1, cpu_count() // ranks)), trainer.device.type == "cuda"
    parameters = sum(parameter.numel() for parameter in model.parameters())
    steps = getattr(config.algo, "minibatch_size", 0) or getattr(config.algo, "batch_size", 0)
    if parameters < _SMALL_MODEL and parameters * trainer.share(steps) < _SMALL_UPDATE:
        return use_threads(config, 1)
    if trainer.replays and (cpus == 1 or config.deterministic or on_gpu):
        trainer.transfers.enable_prefetch()
        return use_threads(config, 1)
    return use_threads(config, cpus)
