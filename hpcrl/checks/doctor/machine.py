"""This module holds the checks of the machine on which `hpcrl doctor` runs."""

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import zmq

from hpcrl.checks.doctor.findings import Report, probe
from hpcrl.checks.doctor.gradients import check_gradients
from hpcrl.core.errors import InputError, how_to_install
from hpcrl.core.installation import has_torch
from hpcrl.core.processes import without_launcher_variables
from hpcrl.platforms import mpi_library
from hpcrl.platforms.site_profile import Profile, profile_files
from hpcrl.platforms.site_python import (
    CannotStart,
    has_own_python,
    is_container,
    may_start_only_in_jobs,
    python_of,
    require_fitting,
)
from hpcrl.platforms.slurm import commands
from hpcrl.store.identity import Site
from hpcrl.store.provenance import versions

_LITTLE_SPACE = 5 << 30  # bytes


def check_machine(report: Report, profile: Profile) -> None:
    """Adds findings on the versions, profile, torch, encryption, MPI, disk space, extras and Slurm."""
    report.add("versions", True, _listed(versions()), "")
    files = ", ".join(map(str, profile_files()))
    report.add(
        "profile",
        bool(files),
        files or "none",
        "`hpcrl doctor --partition P --save` writes one.",
        vital=False,
    )
    report.add(
        "encryption",
        zmq.has("curve"),
        f"ZeroMQ {zmq.zmq_version()}",
        "Install pyzmq from its wheel, which has CURVE.",
    )
    if _check_site_python(report, profile.site):
        _check_training(report, profile.site)
    _check_folder(report)
    for extra, module in {"atari": "ale_py", "plot": "matplotlib", "video": "imageio_ffmpeg"}.items():
        if has_torch() and not importlib.util.find_spec(module):  # or else they belong in the image
            report.add(extra, False, "not installed", how_to_install(extra), vital=False)
    report.add(
        "Slurm",
        commands.has_slurm(),
        shutil.which("sbatch") or "no sbatch on PATH",
        "`hpcrl run` works without it.",
        vital=False,
    )


def _check_site_python(report: Report, site: Site) -> bool:
    """Adds a finding on the profile's own Python, if it has one. Returns whether roles can start here."""
    if not has_own_python(site):
        return True
    try:
        found = require_fitting(site)
    except InputError as error:
        is_expected = isinstance(error, CannotStart) and may_start_only_in_jobs(site)
        fix = (
            "`hpcrl doctor --partition P` tries it in a job."
            if is_expected
            else "See docs/how-to/containers.md."
        )
        report.add("roles' Python", False, str(error), fix, vital=not is_expected)
        return False
    report.add("roles' Python", True, _listed(found), "")
    return True


def _listed(packages: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in packages.items())


def _check_training(report: Report, site: Site) -> None:
    python, environment = python_of(site, set_up=True), without_launcher_variables(os.environ)
    answers, trouble = probe([], python, environment, "gpus")
    report.add(
        "torch",
        not trouble,
        trouble or answers[0]["torch"] + ", " + (", ".join(answers[0]["gpus"]) or "with no GPU here"),
        "Install torch and hpcrl in this environment, or correct the profile's setup, wrapper and python.",
    )
    _check_mpi(report, python, environment, gpus=0 if trouble else len(answers[0]["gpus"]))


def _check_mpi(report: Report, python: tuple[str, ...], environment: dict[str, str], *, gpus: int) -> None:
    try:
        prefix = mpi_library.mpiexec(2, python=python)
    except InputError as error:
        report.add("MPI", False, "one learner rank needs none", str(error), vital=False)
        return
    answers, trouble = probe(prefix, python, environment, "allreduce", seconds=60)
    launcher = "the image's mpiexec" if is_container(python) else prefix[0]
    works = [(one["size"], one["correct"]) for one in answers] == [(2, True)] * 2
    report.add(
        "MPI",
        works,
        f"{mpi_library.NAMES[mpi_library.family(python)]}, through {launcher}"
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
