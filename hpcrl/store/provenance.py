"""This module holds the functions that find the package versions and the git commit of a run's start."""

import contextlib
import importlib.metadata
import platform
import subprocess
import time
from pathlib import Path

from hpcrl.core.processes import host_name
from hpcrl.store.identity import Origin

PACKAGES = ("hpcrl", "torch", "numpy", "gymnasium", "ale-py", "mpi4py", "mpich")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def origin(code: Path | Origin, code_digest: str, data_digest: str) -> Origin:
    """Returns the time, host, versions and git commit of this start.

    `code` is the folder whose code is being frozen. If the run keeps its frozen code, `code` is the previous
    origin, whose commit is copied.
    """
    if isinstance(code, Origin):
        commit, dirty = code.git_commit, code.git_dirty
    else:
        commit = _git(code, "rev-parse", "HEAD")
        dirty = bool(_git(code, "status", "--porcelain", "--untracked-files=no")) if commit else None
    return Origin(
        time=time.time(),
        host=host_name(),
        versions=versions(),
        git_commit=commit,
        git_dirty=dirty,
        code_digest=code_digest,
        data_digest=data_digest,
    )


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=10, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
