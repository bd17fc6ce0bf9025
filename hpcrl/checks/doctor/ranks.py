"""Finds how the doctor's job starts two MPI ranks, and checks their GPUs."""

from hpcrl.checks.doctor.findings import Report
from hpcrl.checks.doctor.gradients import check_gradients
from hpcrl.checks.doctor.steps import Steps
from hpcrl.core.errors import InputError
from hpcrl.platforms import mpi_library
from hpcrl.platforms.slurm import commands

_MPI_SECONDS = 45
_SUM_SECONDS = 90


def launch_methods(preferred: str, library: str, offered: list[str]) -> list[str]:
    """Returns every way to start ranks, with the most promising first."""
    suited = ["pmix", "pmi2"] if library == "openmpi" else ["pmi2", "pmix"]
    # A site that has added a plugin of its own has done so for its own MPI.
    added = [name for name in offered if not name.startswith(("none", "pmi", "cray_"))]
    order = dict.fromkeys([preferred, *added, *suited, "site", *offered, "mpiexec"])
    return [name for name in order if name != "none" and name in (*offered, "site", "mpiexec")]


def check_mpi(report: Report, steps: Steps, preferred: str) -> str | None:
    """Returns the first launch method that puts both ranks in one MPI world, or None if none does."""
    try:
        library = mpi_library.family(steps.python)
    except InputError as error:
        report.add("MPI launch", False, "no library on the nodes", str(error))
        return None
    failures = []
    for method in launch_methods(preferred, library, commands.mpi_plugins()):
        try:
            answers, trouble = steps.probe(method, "allreduce", seconds=_MPI_SECONDS)
        except InputError as error:
            answers, trouble = [], str(error)
        if [one["size"] for one in answers] != [2, 2]:
            failures.append(f"{method}: {trouble or 'each rank was alone'}")
            continue
        works = f"{method} gives one world with {mpi_library.NAMES[library]}"
        report.add("MPI launch", True, "\n".join([works, *failures]), "")
        report.add(
            "allreduce",
            all(one["correct"] for one in answers),
            f"1.7M floats in {max(one['milliseconds'] for one in answers):.1f} ms",
            "The sum is wrong. Use another MPI library.",
        )
        report.set("cluster", "mpi", value=method)
        return method
    report.add(
        "MPI launch", False, "\n".join(failures), "Load the site's MPI module in the profile's setup lines."
    )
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
