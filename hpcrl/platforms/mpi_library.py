"""Holds the search for the MPI library that mpi4py loads and for its mpiexec. It does not start MPI."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from typing import Literal

from hpcrl.comm.mpich import wheel_library
from hpcrl.core.errors import InputError
from hpcrl.core.processes import without_launcher_variables
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.site_python import is_container

Family = Literal["mpich", "openmpi"]  # Intel MPI, MVAPICH, Cray MPICH and ParaStation MPI are MPICHs

NAMES = {"mpich": "MPICH", "openmpi": "Open MPI"}

_PROBE = (
    "import mpi4py; from hpcrl.comm.mpich import choose_library; choose_library(for_srun={}); "
    "mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(MPI.get_vendor()[0], MPI.Get_library_version())"
)
# By a mark in a library's description: the ways to start it on Slurm, the best first.
_METHODS = {
    "CRAY MPICH": ("cray_shasta", "site"),
    "ParaStation": ("pspmix", "site"),
    "Open MPI": ("pmix", "pspmix", "mpiexec"),
}
_PROGRAMS = ("mpiexec", "mpiexec.hydra", "mpiexec.mpich", "mpiexec.openmpi", "mpirun")


def _output(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    env = without_launcher_variables(os.environ)
    try:
        return subprocess.run(
            command, input="", capture_output=True, text=True, errors="replace", env=env, check=False
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def family(python: tuple[str, ...] = (sys.executable,)) -> Family:
    """Returns the family of the MPI library that mpi4py loads in the given Python, under mpiexec."""
    return "openmpi" if "Open MPI" in _description(python, for_srun=False) else "mpich"


def methods(python: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the values of `cluster.mpi` that suit the library. The last needs no plugin of Slurm."""
    description = _description(python, for_srun=True)
    return next((found for mark, found in _METHODS.items() if mark in description), ("pmi2", "mpiexec"))


@functools.cache
def _description(python: tuple[str, ...], *, for_srun: bool) -> str:
    probe = _output([*python, "-P", "-c", _PROBE.format(for_srun)])
    if probe.returncode and "mpi4py" not in probe.stderr:
        raise InputError(
            f"{probe.stderr.strip()}\nPython does not start. Correct the profile's setup or wrapper."
        )
    if probe.returncode:
        raise InputError(
            "Several learner ranks need an MPI library, and mpi4py found none. Load your site's MPI module, "
            "or `pip install mpich` (not with --target, which leaves its library out), or set learner.nodes "
            "and learner.ranks_per_node to 1."
        )
    return probe.stdout


@functools.cache
def _program(library: Family) -> str:
    """Returns the path of an mpiexec that belongs to the library."""
    wheel = wheel_library()
    of_wheel = [str(wheel.parent.parent / "bin")] if wheel else []
    folders = [*of_wheel, sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = (shutil.which(name, path=folder) for folder in folders for name in _PROGRAMS)
    for path in dict.fromkeys(filter(None, found)):
        version = _output([path, "--version"])
        is_open_mpi = any(mark in version.stdout for mark in ("Open MPI", "OpenRTE", "open-mpi"))
        if version.returncode == 0 and is_open_mpi == (library == "openmpi"):
            return path
    raise InputError(
        f"mpi4py loads {NAMES[library]}, but no mpiexec of that library is on PATH. Put it there."
    )


def mpiexec(ranks: int, hosts: Sequence[str] = (), python: tuple[str, ...] = (sys.executable,)) -> list[str]:
    """Returns the mpiexec command that starts `ranks` ranks on this machine, or evenly across `hosts`."""
    if not hosts and is_container(python):
        family(python)  # which raises if the container has no MPI library
        return python_module("hpcrl.platforms.inner_mpiexec", ranks, len(python), python=python)
    placed = ",".join(f"{host}:{ranks // len(hosts)}" for host in hosts)
    if family(python) == "openmpi":
        where = ["--host", placed, "--map-by", "slot"] if hosts else []
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        return [_program("openmpi"), *options, *where, "-n", str(ranks)]
    return [_program("mpich"), *(["-hosts", placed] if hosts else []), "-n", str(ranks)]
