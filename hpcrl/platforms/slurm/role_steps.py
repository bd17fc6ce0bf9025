"""Decides which job step each of a run's roles is in, and how MPI starts its ranks there."""

from collections.abc import Mapping

from hpcrl.core.errors import InputError
from hpcrl.placement import Unit
from hpcrl.platforms import mpi_library
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.slurm import commands
from hpcrl.platforms.slurm.step_command import site_options, step_command
from hpcrl.store.identity import Launch

Command = tuple[list[str], dict[str, str]]  # to put before the tasks' own, and its environment


def is_in_node_step(unit: Unit) -> bool:
    """Says whether its node's agent starts the unit. That step has no GPUs."""
    return unit.kind in ("collector", "evaluator") and unit.slots[0].gpu is None


def mpi_method(setting: str, python: tuple[str, ...]) -> str:
    """Returns the `method` of `step_command` for a value of `cluster.mpi`."""
    if setting in ("mpiexec", "site"):
        return setting
    offered = commands.mpi_plugins()
    if setting == "auto":
        return next(one for one in mpi_library.methods(python) if one in (*offered, "site", "mpiexec"))
    if setting not in offered:
        raise InputError(
            f"cluster.mpi is {setting!r}, which srun does not offer. "
            f"Choose auto, site, mpiexec, or one of: {', '.join(offered)}."
        )
    return setting


class RoleSteps:
    """The commands of one run's steps. Their names begin with `prefix`."""

    def __init__(self, run_id: str, launch: Launch) -> None:
        self.prefix = f"hpcrl-{run_id}-"
        self._python = python_of(launch.site)
        self._options = site_options(launch.site, launch.slurm)

    def of_unit(self, unit: Unit, method: str, environment: Mapping[str, str]) -> Command:
        """Returns the step of a learner group, or of another role that may use a GPU."""
        name, tasks = self.prefix + unit.name, len(unit.slots)
        return step_command(
            name, unit.hosts, tasks, method, self._python, environment, gpus=True, options=self._options
        )

    def of_node(self, host: str, environment: Mapping[str, str]) -> Command:
        """Returns the step of the agent that starts a node's collectors and evaluator."""
        name = f"{self.prefix}collectors"
        return step_command(
            name, [host], 1, "none", self._python, environment, gpus=False, stdin=True, options=self._options
        )
