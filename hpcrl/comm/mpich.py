"""Chooses between a site's MPICH and the `mpich` wheel, and works around the wheel's bug with pmi2."""

import importlib.metadata
import os
from pathlib import Path

# The variable that a loaded module sets, and the library in that folder that has MPICH's usual interface.
_SITE_MODULES = {"CRAY_MPICH_DIR": "lib-abi-mpich/libmpi.so.12", "EBROOTPSMPI": "lib/libmpi.so.12"}


def wheel_library() -> Path | None:
    """Returns the wheel's MPI library, or None if there is none. `pip install --target` leaves it out."""
    files = [file for one in importlib.metadata.distributions(name="mpich") for file in one.files or ()]
    paths = (Path(file.locate()).resolve() for file in files if file.name.startswith("libmpi.so."))
    return next(filter(Path.is_file, paths), None)


def _site_library() -> Path | None:
    paths = (Path(os.environ[root], file) for root, file in _SITE_MODULES.items() if os.environ.get(root))
    return next(filter(os.path.isfile, paths), None)


def choose_library(*, for_srun: bool | None = None) -> None:
    """Tells mpi4py which library to load, unless the user has. Call it before mpi4py loads one.

    mpi4py finds the wheel only in the running Python's own prefix, and not through PYTHONPATH. Under srun, a
    loaded module of Cray MPICH or ParaStation MPI comes first, because the wheel cannot use those sites'
    networks. They have no mpiexec like the wheel's, so under mpiexec the wheel does.
    """
    if for_srun is None:  # MPICH's mpiexec, which may itself be in a step, sets the second
        for_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    libraries = [_site_library(), wheel_library()]
    if library := next(filter(None, libraries if for_srun else reversed(libraries)), None):
        os.environ.setdefault("MPI4PY_LIBMPI", str(library))


def avoid_long_addresses() -> None:
    """Makes the `mpich` wheel use libfabric under srun. Call it after `choose_library`, before MPI starts.

    With UCX, its default, the wheel publishes an address that is padded with whatever was in memory. That can
    be more than the plugin reads at once, and startup then crashes or hangs. libfabric's addresses are short.
    A site's own MPICH may lack libfabric, so it is left alone.
    """
    under_srun = "PMI_FD" in os.environ and "PMI_JOBID" in os.environ
    if under_srun and os.environ.get("MPI4PY_LIBMPI") == str(wheel_library()):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
