"""Finds how the doctor's job starts two MPI ranks, and checks their GPUs."""

from collections.abc import Sequence

from hpcrl.checks.doctor.findings import Report
from hpcrl.checks.doctor.gradients import check_gradients
from hpcrl.checks.doctor.steps import Steps
from hpcrl.core.errors import InputError
from hpcrl.platforms import mpi_library
from hpcrl.platforms.slurm import commands

_MPI_SECONDS = 45
_SUM_SECONDS = 90


def launch_methods(promising: Sequence[str], offered: Sequence[str]) -> list[str]:
    """Returns every way to start ranks, given the plugins that srun has `offered`."""
    ways = [name for name in (*offered, "site", "mpiexec") if name != "none"]
    return list(dict.fromkeys([*(name for name in promising if name in ways), *ways]))


def check_mpi(report: Report, steps: Steps, preferred: str) -> str | None:
    """Returns the first launch method that puts both ranks in one MPI world, or None if none does."""
    promising, fix, failures = [preferred], "Load the site's MPI module in the profile's setup lines.", []
    try:
        promising += mpi_library.methods(steps.python)
    except InputError as error:  # a container that srun starts may have a library all the same
        fix = str(error)
    for method in launch_methods(promising, commands.mpi_plugins()):
        try:
            answers, trouble = steps.probe(method, "allreduce", seconds=_MPI_SECONDS)
        except InputError as error:
            answers, trouble = [], str(error)
        if [one["size"] for one in answers] != [2, 2]:
            failures.append(f"{method}: {trouble or 'each rank was alone'}")
            continue
        works = f"{method} gives one world with {answers[0]['library']}"
        report.add("MPI launch", True, "\n".join([works, *failures]), "")
        report.add(
            "allreduce",
            all(one["correct"] for one in answers),
            f"1.7M floats in {max(one['milliseconds'] for one in answers):.1f} ms",
            "The sum is wrong. Use another MPI library.",
        )
        report.set("cluster", "mpi", value=method)
        return method
    report.add("MPI launch", False, "\n".join(failures), fix)
    return None


def check_gpus(report: Report, steps: Steps, method: str | None, interface: str | None) -> None:
    """Checks that torch can use the GPUs and, given a launch `method`, times the sums between them."""
    if not any(node.gpus for node in steps.nodes):
        report.add("GPUs", True, "the job has none", "")
        return
    answers, trouble = steps.probe("none", "gpus")
    usable = not trouble and all(one["gpus"] for one in answers)
    found = (
        f"{one['host']}: " + (", ".join(one["gpus"]) or f"torch {one['torch']}: {one['why']}")
        for one in answers
    )
    report.add(
        "GPUs",
        usable,
        trouble or "\n".join(sorted(found)),
        "Install a torch built for the nodes' GPUs and driver, or train with learner.device=cpu.",
    )
    if method and usable:
        where = "cuda", interface or "", *steps.hosts
        check_gradients(
            report, lambda way: steps.probe(method, "gpu_sums", way, *where, seconds=_SUM_SECONDS)
        )
