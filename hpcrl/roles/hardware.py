"""Which device and how many threads a role computes with."""

import ctypes
from collections.abc import Callable

import torch
from torch import nn

from hpcrl.algos import Trainer
from hpcrl.config import Config
from hpcrl.errors import InputError
from hpcrl.placement import Slot
from hpcrl.processes import cpu_count, host_name

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALL_MODEL = 200_000  # parameters; below this, threads cost more than they save


def gpu_ordinal(planned: int, visible: int) -> int:
    """A rank may see all of its node's GPUs, or only its own, which is then number 0."""
    return planned % visible


def choose_device(config: Config, slot: Slot, warn: Callable[[str], None]) -> torch.device:
    wanted = config.learner.device if slot.kind == "learner" else "auto"
    if wanted == "cpu" or (wanted == "auto" and slot.gpu is None):
        return torch.device("cpu")
    try:
        torch.cuda.init()
        device = torch.device("cuda", gpu_ordinal(slot.gpu or 0, torch.cuda.device_count()))
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a driver that is too old fails only here
    except (RuntimeError, AssertionError, ZeroDivisionError) as error:
        cause = f"torch {torch.__version__} cannot use a GPU ({str(error).splitlines()[0]})"
        fix = "Install a torch built for this node's CUDA driver, or set learner.gpus_per_rank=0"
        if wanted == "cuda":
            raise InputError(
                f'learner.device is "cuda", but on {host_name()} {cause}. {fix} and device="cpu".'
            ) from None
        warn(f"TRAINING ON THE CPU, WITH A GPU IDLE: {cause}. {fix}.")
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = not config.deterministic
    return device


def tune_allocator() -> None:
    """Makes glibc keep freed memory. Else it maps each large tensor anew, and each of its pages faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def use_threads(config: Config, cpus: int) -> int:
    """Sums depend on the number of threads, so a deterministic run has one."""
    threads = 1 if config.deterministic else min(cpus, cpu_count())
    torch.set_num_threads(threads)
    if config.deterministic:
        torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
    return threads


def use_learning_threads(config: Config, cpus: int, model: nn.Module, trainer: Trainer) -> int:
    """A second core does more by preparing the next batch from replay than by sharing each operation."""
    if sum(parameter.numel() for parameter in model.parameters()) < _SMALL_MODEL:
        return use_threads(config, 1)
    if trainer.replay is not None and (cpus <= 2 or config.deterministic or trainer.device.type == "cuda"):
        trainer.use_helper()
        return use_threads(config, 1)
    return use_threads(config, cpus)
