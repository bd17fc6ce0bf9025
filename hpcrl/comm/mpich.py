"""Works around a bug between the `mpich` wheel and Slurm's pmi2 plugin."""

import importlib.metadata
import os


def avoid_long_addresses() -> None:
    """Makes the `mpich` wheel use libfabric under srun. Call it before MPI starts.

    With UCX, its default, the wheel publishes an address that is padded with whatever was in memory. That can
    be more than the plugin reads at once, and startup then crashes or hangs. libfabric's addresses are short.
    A site's own MPICH may lack libfabric, so it is left alone.
    """
    under_srun = "PMI_FD" in os.environ and "PMI_JOBID" in os.environ
    is_wheel = "MPI4PY_LIBMPI" not in os.environ and any(importlib.metadata.distributions(name="mpich"))
    if under_srun and is_wheel:
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
