"""Finds out whether the torch of a job's Python is built for GPUs, without importing it."""

import functools
import subprocess

from hpcrl.config import Config

_MARK = "only for the CPU: "
_PROBE = f"""
import importlib.util, os, runpy
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
version = runpy.run_path(os.path.join(folder, "version.py"))
if not (version["cuda"] or version.get("hip")):
    print({_MARK!r} + version["__version__"])
"""


def why_gpus_would_idle(config: Config, python: tuple[str, ...]) -> str | None:
    """Returns why a job with GPUs could not compute on them, with the fix, or None if no reason is known."""
    learner = config.learner
    if learner.device == "cpu" or (learner.gpus_per_rank == 0 and not config.inference.gpus):
        return None
    if not (version := _cpu_only_version(python)):
        return None
    return (
        f"The job asks for GPUs, but torch {version} is built for the CPU only. Install a torch built for "
        'the nodes\' GPUs and driver, or set learner.device="cpu" to train without them.'
    )


@functools.cache
def _cpu_only_version(python: tuple[str, ...]) -> str:
    try:
        probe = subprocess.run(
            [*python, "-P", "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):  # that Python may start only on compute nodes
        return ""
    return probe.stdout.partition(_MARK)[2].partition("\n")[0]
