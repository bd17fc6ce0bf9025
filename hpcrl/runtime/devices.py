"""Chooses the device that a role computes on, and sets torch up for it."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Event, Warned
from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.failures import GpuFault, cause_of
from hpcrl.core.processes import host_name
from hpcrl.placement import Slot


def gpu_ordinal(planned: int, visible: int) -> int:
    """Returns the CUDA index of the planned GPU. A rank sees all GPUs of its node, or only its own as 0."""
    return planned % visible


def choose_device(
    config: Config, slot: Slot, ranks: Collective, tell: Callable[[Event], None], *, in_job: bool = False
) -> torch.device:
    """Returns this role's device. All ranks call this together, and all get a GPU or all use the CPU.

    A role `in_job` has a GPU that a job pays for, so it does not go on without it. It raises GpuFault if
    another GPU might work, and otherwise InputError.
    """
    wanted = config.learner.device if slot.kind == "learner" else "auto"
    is_planned = wanted == "cuda" or (wanted == "auto" and slot.gpu is not None)
    if not ranks.max(np.array([is_planned], np.int8))[0]:
        return torch.device("cpu")
    trouble = _try_gpu(slot.gpu or 0, in_job) if is_planned else f"{host_name()} has no GPU for {slot.name}"
    if not (cause := next(filter(None, ranks.gather(trouble)), "")):
        _configure_kernels(config)
        if in_job and torch.version.hip:
            keep_miopen_cache_on_node()
        return torch.device("cuda", torch.cuda.current_device())
    fix = 'Install a torch built for that node\'s GPUs and driver, or set learner.device="cpu"'
    if wanted == "cuda":
        raise InputError(f'learner.device is "cuda", but {cause}. {fix}.')
    if in_job and config.learner.device != "cpu":
        raise InputError(f"The job asked for GPUs, but {cause}. {fix} to train without them.")
    tell(Warned(f"TRAINING ON THE CPU, WITH A GPU IDLE: {cause}. {fix}."))
    return torch.device("cpu")


def _try_gpu(planned: int, in_job: bool) -> str:
    """Makes the planned GPU the current device. Returns why that failed, or "" if it worked."""
    try:
        torch.cuda.init()
        torch.cuda.set_device(gpu_ordinal(planned, torch.cuda.device_count()))
        torch.ones(1, device="cuda").item()  # a GPU that this torch has no kernels for fails only here
    except (RuntimeError, AssertionError, ZeroDivisionError) as error:
        cause = str(error).strip().partition("\n")[0]
        # A GPU that has no room for one number is full of another process's memory.
        if in_job and (cause_of(error) == "gpu" or "out of memory" in cause):
            raise GpuFault(cause) from error
        return f"on {host_name()} torch {torch.__version__} cannot use a GPU ({cause})"
    return ""


def keep_miopen_cache_on_node() -> None:
    """Moves ROCm's cache of kernels out of the home folder. Its SQLite files fail on a shared disk."""
    folder = Path(tempfile.gettempdir(), f"hpcrl-miopen-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if folder.lstat().st_uid != os.getuid():  # its owner could choose the kernels that this process runs
        folder = Path(tempfile.mkdtemp(prefix="hpcrl-miopen-"))
    for name in "MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR":
        os.environ.setdefault(name, str(folder))


def _configure_kernels(config: Config) -> None:
    # On ROCm, benchmarking is an exhaustive search that can take minutes for each new shape.
    torch.backends.cudnn.benchmark = not config.deterministic and not torch.version.hip
    # Not the newer `fp32_precision`, after which torch refuses to read these, as simulators still do.
    torch.backends.cuda.matmul.allow_tf32 = config.learner.tf32 is True
    torch.backends.cudnn.allow_tf32 = config.learner.tf32 is not False
