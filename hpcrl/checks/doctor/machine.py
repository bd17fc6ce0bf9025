"""This module holds the checks of the machine on which `hpcrl doctor` runs."""

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import zmq

from hpcrl.checks.doctor.findings import Report, probe
from hpcrl.checks.doctor.gradients import check_gradients
from hpcrl.core.errors import InputError
from hpcrl.core.processes import without_launcher_variables
from hpcrl.platforms import mpi_library
from hpcrl.platforms.child_process import python_of
from hpcrl.platforms.site_profile import Profile, profile_files
from hpcrl.platforms.slurm import commands
from hpcrl.store.provenance import versions

_LITTLE_SPACE = 5 << 30  # bytes


def check_machine(report: Report, profile: Profile) -> None:
    """Adds findings on the versions, profile, torch, encryption, MPI, disk space, extras and Slurm."""
    python, environment = python_of(profile.site, set_up=True), without_launcher_variables(os.environ)
    report.add("versions", True, ", ".join(f"{name} {version}" for name, version in versions().items()), "")
    files = ", ".join(map(str, profile_files()))
    report.add(
        "profile",
        bool(files),
        files or "none",
        "`hpcrl doctor --partition P --save` writes one.",
        vital=False,
    )
    answers, trouble = probe([], python, environment, "gpus")
    report.add(
        "torch",
        not trouble,
        trouble or answers[0]["torch"] + ", " + (", ".join(answers[0]["gpus"]) or "with no GPU here"),
        "Install torch and hpcrl in this environment, or correct the profile's setup, wrapper and python.",
    )
    report.add(
        "encryption",
        zmq.has("curve"),
        f"ZeroMQ {zmq.zmq_version()}",
        "Install pyzmq from its wheel, which has CURVE.",
    )
    _check_mpi(report, python, environment, gpus=0 if trouble else len(answers[0]["gpus"]))
    _check_folder(report)
    for extra, module in {"atari": "ale_py", "plot": "matplotlib", "video": "imageio_ffmpeg"}.items():
        if not importlib.util.find_spec(module):
            report.add(
                extra, False, "not installed", f"If you need it: pip install '.[{extra}]'", vital=False
            )
    report.add(
        "Slurm",
        commands.has_slurm(),
        shutil.which("sbatch") or "no sbatch on PATH",
        "`hpcrl run` works without it.",
        vital=False,
    )


def _check_mpi(report: Report, python: tuple[str, ...], environment: dict[str, str], *, gpus: int) -> None:
    try:
        prefix = mpi_library.mpiexec(2, python=python)
    except InputError as error:
        report.add("MPI", False, "one learner rank needs none", str(error), vital=False)
        return
    answers, trouble = probe(prefix, python, environment, "allreduce", seconds=60)
    works = [(one["size"], one["correct"]) for one in answers] == [(2, True)] * 2
    report.add(
        "MPI",
        works,
        f"{mpi_library.NAMES[mpi_library.family(python)]}, through {prefix[0]}"
        + ("" if works else f": {trouble or 'the ranks did not join one MPI world'}"),
        "Several ranks will not start on this machine. On a login node this does not affect jobs.",
        vital=not commands.has_slurm(),
    )
    if works and gpus > 1 and not commands.has_slurm():  # a login node's GPUs say nothing of a job's
        check_gradients(report, lambda way: probe(prefix, python, environment, "gpu_sums", way))


def _check_folder(report: Report) -> None:
    try:
        with tempfile.TemporaryFile(dir="."):
            free = shutil.disk_usage(".").free
    except OSError as error:
        report.add(
            "folder", False, f"{Path.cwd()}: {error.strerror}", "Work in a folder that you can write to."
        )
        return
    detail, fix = f"{Path.cwd()} has {free / 2**30:,.0f} GiB free", "Keep runs on a scratch file system."
    report.add("folder", free > _LITTLE_SPACE, detail, fix, vital=False)
