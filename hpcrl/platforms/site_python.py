"""Starts the Python that a profile names for the roles, such as an image's, and finds out if it fits."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hpcrl.core.errors import InputError
from hpcrl.core.processes import describe_exit, without_launcher_variables
from hpcrl.platforms import python_probe
from hpcrl.store.identity import Site
from hpcrl.store.provenance import PACKAGES

INSIDE = "HPCRL_IN_SITE_PYTHON"  # set for what runs in the profile's Python, so that it is not wrapped again
_ENGINES = {"apptainer", "singularity", "shifter", "ch-run", "enroot", "podman", "podman-hpc", "sarus"}
_STEP_ENGINES = {"container", "container-image", "container-name", "environment"}  # options of srun
# Most engines pass these on and mount the home folder, so the host's packages would replace the image's.
_ISOLATION = ("-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONNOUSERSITE=1")
_PROBE_SECONDS = 120
_SHOWN_CHARACTERS = 2000


class CannotStart(InputError):
    """The profile's Python does not start on this machine. It may still start on compute nodes."""


def is_container(command: Iterable[str]) -> bool:
    return any(Path(word).name in _ENGINES for word in command)


def is_started_by_srun(site: Site) -> bool:
    """Returns whether an option of srun starts the site's container, which then exists only in job steps."""
    return any(site.srun.get(key) for key in _STEP_ENGINES)


def may_start_only_in_jobs(site: Site) -> bool:
    """A profile that names the job's Python says that compute nodes differ from the submitting machine."""
    return bool(site.job_python) or is_started_by_srun(site)


def has_own_python(site: Site) -> bool:
    """Returns whether roles run in another Python than this process, or inside a wrapper."""
    return bool(site.wrapper or site.python or is_started_by_srun(site)) and INSIDE not in os.environ


def python_of(site: Site, *, set_up: bool = False) -> tuple[str, ...]:
    """Returns the command that starts a role's Python.

    With `set_up`, the command first runs the site's setup lines, which is needed outside a job.
    """
    if INSIDE in os.environ:
        return (sys.executable,)
    python: tuple[str, ...] = (sys.executable,)
    if has_own_python(site):
        isolation = _ISOLATION if is_container(site.wrapper) else ()
        python = ("env", *isolation, f"{INSIDE}=1", *site.wrapper, site.python or "python3")
    return after_setup(site, python) if set_up else python


def job_python(site: Site) -> tuple[str, ...]:
    """Returns the Python of a job's first process, which runs after the site's setup lines."""
    return (site.job_python or sys.executable,)


def agent_python(site: Site) -> tuple[str, ...]:
    """Returns the Python of a step's first process, which srun may start inside a container."""
    return (site.python or "python3",) if is_started_by_srun(site) else (sys.executable,)


def after_setup(site: Site, command: Sequence[str]) -> tuple[str, ...]:
    """Returns a command that runs the site's setup lines, and then `command`, which alone has stdout."""
    if not site.setup:
        return tuple(command)
    # As in a job, the lines get no arguments: a script that they source would take them for its own.
    before = ["set -e", 'hpcrl_command=("$@")', "set --", "exec 19>&1 >&2"]
    after = 'exec "${hpcrl_command[@]}" >&19 19>&-'
    return ("bash", "-c", "\n".join([*before, *site.setup, after]), "setup", *command)


def require_fitting(site: Site, paths: Iterable[Path] = (), *, set_up: bool = True) -> dict[str, str]:
    """Returns the versions of the packages in the site's Python.

    Raises InputError unless that Python has this hpcrl and torch, gets the caller's variables, and sees the
    `paths` and the working folder. Raises CannotStart if nothing can be known here.
    """
    if is_started_by_srun(site):
        raise CannotStart("The profile's container is started by srun, so it exists only inside a job.")
    needed = dict.fromkeys(map(_nearest_existing, (Path.cwd(), *paths)))
    facts = _probe(python_of(site, set_up=set_up), tuple(needed))
    if not facts["has_variable"]:
        raise InputError(
            "The profile's wrapper drops the environment, which tells roles their GPUs and their MPI ranks. "
            "Remove options such as --cleanenv and --containall from it."
        )
    for package in "hpcrl", "torch":
        if not facts[package]:
            raise InputError(
                f"The profile's Python, {facts['python']}, has no {package}. Install it there, or correct "
                "the profile's wrapper and python."
            )
    if facts["digest"] != python_probe.source_digest(here := Path(__file__).parent.parent):
        raise InputError(
            f"The profile's Python has another version of hpcrl, in {facts['hpcrl']}, than this one, in "
            f"{here}. Install both from the same commit."
        )
    seen = zip(needed, facts["files"], strict=True)
    if hidden := [path for path, found in seen if found != python_probe.file_id(path)]:
        folders = dict.fromkeys(name for path in hidden for name in (str(path), str(path.resolve())))
        raise InputError(
            f"The profile's wrapper hides {', '.join(map(str, hidden))}, which hpcrl needs. Mount it under "
            f'the same path: for Apptainer, add "--bind", "{",".join(folders)}" to the wrapper.'
        )
    return facts["versions"]


def _nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))


def _probe(python: tuple[str, ...], paths: tuple[Path, ...]) -> dict[str, Any]:
    # The probe goes as text, because the hpcrl at the other end may be too old to have it.
    command = [*python, "-P", "-c", _probe_source(), INSIDE, ",".join(PACKAGES), *map(str, paths)]
    try:
        probe = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=without_launcher_variables(os.environ),
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else f"no answer within {_PROBE_SECONDS} s"
        raise CannotStart(f"The profile's Python does not start: {reason}.") from None
    if python_probe.MARK not in probe.stdout:
        raise CannotStart(
            f"{probe.stderr.strip()[-_SHOWN_CHARACTERS:]}\nThe profile's Python "
            f"{describe_exit(probe.returncode)}. Correct the profile's setup, wrapper and python.".strip()
        )
    return json.loads(probe.stdout.partition(python_probe.MARK)[2].partition("\n")[0])


@functools.cache
def _probe_source() -> str:
    return Path(python_probe.__file__).read_text()
