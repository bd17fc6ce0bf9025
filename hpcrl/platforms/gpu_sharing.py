"""Refuses to put several processes on a GPU that admits only one."""

import os
import shutil
import subprocess
from pathlib import Path

from hpcrl.core.errors import InputError
from hpcrl.placement import Plan

_SECONDS = 20.0


def require_shareable(plan: Plan, runs: int) -> None:
    """Raises InputError if the processes of `runs` such runs would share this node's GPUs, and may not."""
    host = plan.nodes[0]
    gpus = [slot.gpu for slot in plan.roles if slot.host == host.name and slot.gpu is not None]
    in_one_run = len(gpus) > len(set(gpus))
    if (in_one_run or runs * len(gpus) > host.gpus > 0) and _admits_one_process() and not _has_mps():
        fix = "set eval.every_steps=None" if in_one_run else "lower --runs-per-job"
        raise InputError(
            f"The GPUs of {host.name} are in exclusive-process mode, so processes cannot share one. Start "
            f"MPS in the profile's setup (nvidia-cuda-mps-control -d), or {fix}."
        )


def _admits_one_process() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    try:
        modes = subprocess.run(query, capture_output=True, text=True, timeout=_SECONDS, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return set(modes.split()) == {"Exclusive_Process"}  # it may also list the GPUs of other jobs


def _has_mps() -> bool:
    """Says whether NVIDIA's Multi-Process Service runs, through which processes share even such a GPU."""
    return os.path.exists(Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))  # noqa: PTH110
