"""Chooses how a learner group sums tensors that are on GPUs: over NCCL, or over MPI with or without a copy.

An MPI library that cannot read a GPU's memory crashes when it is given some. So the library is asked first,
then a child process tries it alone, and only then do the ranks try it together.
"""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from hpcrl.comm.mpi import MpiCollective
from hpcrl.comm.nccl import use_nccl, why_not_nccl
from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.core.processes import describe_exit, host_name, without_launcher_variables

log = logging.getLogger(__name__)

_PROBE_SECONDS = 120.0


def route_sums(
    config: Config,
    ranks: MpiCollective,
    device: torch.device,
    host: str,
    marker: Path,
    warn: Callable[[str], None],
) -> None:
    """Gives the ranks the most direct way that is safe. All call it, each with its address as `host`.

    The file `marker` exists while they try MPI together, so that the start after a crash does not try again.
    """
    cluster = config.cluster
    if config.deterministic:
        log.info("Gradients go through host memory, where they are summed in the order of the ranks.")
        return
    if cluster.allreduce == "nccl":
        if not (trouble := why_not_nccl(ranks, device)):
            use_nccl(ranks, device, host, cluster.interface)
            log.info("Gradients go over NCCL.")
            return
        warn(f"Gradients go over MPI in place of NCCL, as {trouble}.")
    if cluster.cuda_aware_mpi == "auto":
        trouble = _refusal(ranks) or _try_apart(ranks, device) or _try_once(ranks, device, marker)
    elif cluster.cuda_aware_mpi:
        require_direct(ranks, device)
        trouble = ""
    else:
        trouble = "cluster.cuda_aware_mpi is False"
    log.info("Gradients go %s.", f"through host memory, as {trouble}" if trouble else "from the GPU to MPI")


def require_direct(ranks: MpiCollective, device: torch.device) -> None:
    """Makes MPI read the GPU's memory, or raises InputError. A library that errs about it may crash."""
    if trouble := _refusal(ranks) or _try_together(ranks, device):
        raise InputError(f'MPI cannot sum on the GPU, as {trouble}. Set cluster.cuda_aware_mpi="auto".')


def _first(ranks: MpiCollective, trouble: str) -> str:
    """Returns the first trouble that any rank has, so that all decide alike."""
    return next(filter(None, ranks.gather(trouble)), "")


def _refusal(ranks: MpiCollective) -> str:
    return _first(ranks, ranks.why_no_gpu_buffers(is_amd=bool(torch.version.hip)))


def _try_apart(ranks: MpiCollective, device: torch.device) -> str:
    is_first_here = ranks.gather(host_name()).index(host_name()) == ranks.rank
    return _first(ranks, _try_in_child(device) if is_first_here else "")


def _try_in_child(device: torch.device) -> str:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "hpcrl.comm.gpu_probe", str(device)],
            env=without_launcher_variables(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"a process that was to try MPI on the GPU gave no answer ({type(error).__name__})"
    if child.returncode:
        return f"a process that tried MPI on the GPU {describe_exit(child.returncode)}"
    return ""


def _try_once(ranks: MpiCollective, device: torch.device, marker: Path) -> str:
    """Tries the network between the ranks too, which may lack the support that the library has."""
    if trouble := _first(ranks, _mark(marker) if ranks.rank == 0 else ""):
        return trouble
    trouble = _try_together(ranks, device)
    if ranks.rank == 0:
        with contextlib.suppress(OSError):
            marker.unlink()
    return trouble


def _mark(marker: Path) -> str:
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return f"an earlier start ended while it tried MPI on the GPU (to try again, delete {marker})"
    except OSError as error:
        return f"{marker} cannot be written ({error.strerror})"
    return ""


def _try_together(ranks: MpiCollective, device: torch.device) -> str:
    """Makes the ranks sum without a copy if that gives the right results, and otherwise says so."""
    is_right = True
    for size, dtype in (2, torch.float64), (1 << 20, torch.float32):  # libraries treat the sizes differently
        probe = torch.ones(size, dtype=dtype, device=device)
        ranks.sum_directly(probe)
        is_right &= bool((probe == ranks.size).all())
    if not (trouble := _first(ranks, "" if is_right else "MPI got a sum on the GPU wrong")):
        ranks.sums_by_device[device.type] = ranks.sum_directly
    return trouble
