"""Holds the command that starts processes on the nodes of the current Slurm job."""

from collections.abc import Mapping, Sequence

from hpcrl.core.errors import InputError
from hpcrl.core.processes import without_launcher_variables
from hpcrl.platforms import mpi_library
from hpcrl.platforms.slurm.sbatch_options import Given, as_flags, checked, overlay
from hpcrl.store.identity import Directives, Site, SlurmOptions

# srun reads these as options. They describe the whole job, or an enclosing step, and not the step to start.
_NOT_FOR_STEPS = (
    "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_NTASKS", "SLURM_NPROCS",
    "SLURM_MEM_PER_", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "SLURM_EXPORT_ENV", "SLURM_STEP", "SLURM_PTY_",
    "SLURM_CPUS_PER_GPU", "SLURM_NTASKS_PER_GPU", "SLURM_CLUSTERS",
)  # fmt: skip
# hpcrl finds its steps by their names, places their tasks by the plan, and talks to them through srun.
_RESERVED = (
    "job-name", "jobid", "nodelist", "nodes", "ntasks", "ntasks-per-node", "input", "output", "label", "pty",
)  # fmt: skip
# Options that begin so hand out cores and GPUs to tasks. A task that starts many roles needs all cores.
_PLACING = (
    "gpu", "gres", "tres-", "cpu-bind", "cpus-per-", "mem-bind", "mem-per-gpu", "ntasks-per-", "distribution",
    "exact",
)  # fmt: skip
# Each launcher of mpiexec adds the words of one of these to its own call of srun.
_MPIEXEC_OPTIONS = ("HYDRA_LAUNCHER_EXTRA_ARGS", "OMPI_MCA_plm_slurm_args", "PRTE_MCA_plm_slurm_args")


def checked_for_steps(given: Given) -> Directives:
    """Validates the options of a profile's `[srun]`, and returns them in the form that Slurm takes."""
    options = checked(given)
    if "mpi" in options:
        raise InputError('Set `mpi` under [cluster]. With "site", srun gets no --mpi.')
    if reserved := [key for key in options if key in _RESERVED]:
        raise InputError(f"hpcrl sets --{reserved[0]} for each step itself. Remove it.")
    return options


def site_options(site: Site, slurm: SlurmOptions | None) -> Directives:
    """Returns the options that the user has added to steps, or removed from them."""
    return {**({"mem": None} if slurm and slurm.forbids_memory else {}), **site.srun}


def without_placing(options: Directives) -> Directives:
    """Returns the options that suit any step, such as those that name a container."""
    return {
        key: value for key, value in options.items() if not (value and key.startswith((*_PLACING, "network")))
    }


def step_command(
    name: str,
    hosts: Sequence[str],
    tasks: int,
    method: str,
    python: tuple[str, ...],
    job_environment: Mapping[str, str],
    *,
    gpus: bool,
    stdin: bool = False,
    options: Directives | None = None,
) -> tuple[list[str], dict[str, str]]:
    """Returns the srun or mpiexec command to put before the tasks' own, and its environment.

    `method` is "mpiexec", "site" or a value of srun's --mpi option. With `stdin`, the tasks get srun's input.
    `options` come from `site_options`, and replace hpcrl's own.
    """
    given = dict(options or {}) if gpus else without_placing(options or {})
    counts_gpus = any(given.get(key) for key in ("gres", "gpus", "gpus-per-task", "gpus-per-socket"))
    dropped = (*_NOT_FOR_STEPS, *(("SLURM_GPUS",) if counts_gpus or not gpus else ()))
    inherited = without_launcher_variables(job_environment, keep_slurm=True)
    environment = {key: value for key, value in inherited.items() if not key.startswith(dropped)}
    environment.pop("SLURM_GPUS", None)  # the job's total, which a step on fewer nodes cannot get
    if method == "mpiexec":  # it calls srun itself, which reads these
        environment |= {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1", "SLURM_EXPORT_ENV": "ALL"}
        environment |= {} if "mem" in given else {"SLURM_MEM_PER_NODE": "0"}
        if flags := as_flags(without_placing(given)):  # its step has one task on each node
            if spaced := [flag for flag in flags if len(flag.split()) > 1]:
                raise InputError(
                    f"mpiexec would split {spaced[0].partition('=')[0]} of the profile's [srun] at its "
                    "spaces. Write it without spaces, or choose another cluster.mpi."
                )
            environment |= dict.fromkeys(_MPIEXEC_OPTIONS, " ".join(flags))
        # Hydra would give each rank this node's variables, such as its GPUs. srun passes the right ones.
        own_variables = ["-genvnone"] if mpi_library.family(python) == "mpich" else []
        program, *arguments = mpi_library.mpiexec(tasks, hosts, python)
        return [program, *own_variables, *arguments], environment
    ours: Directives = {
        "job-name": name,
        "mpi": None if method == "site" else method,
        "nodelist": ",".join(hosts),
        "nodes": str(len(hosts)),
        "ntasks": str(tasks),
        "ntasks-per-node": str(tasks // len(hosts)),
        "distribution": "block",
        # Overlapping steps that ask for some cores may all be given the same ones. So each gets all of
        # the job's, and the plan's thread counts do the sharing.
        "overlap": True,
        "whole": True,
        "cpu-bind": "none",
        "mem": "0",
        "export": "ALL",
        "input": "all" if stdin else "none",
        "kill-on-bad-exit": "1",
        "gres": None if gpus else "none",
    }
    if method == "none" and given.get("network", True):
        given["network"] = "no_vni"  # Slingshot admits only three steps on a node that use its network ids
    return ["srun", *as_flags(overlay(ours, given))], environment
