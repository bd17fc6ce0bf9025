"""This module holds the checks of a Slurm partition, which run in a short job on up to two nodes.

`check_cluster` submits the job, and the job runs this module as a script.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from hpcrl.checks.doctor.findings import Report, probe
from hpcrl.checks.doctor.gradients import check_gradients
from hpcrl.config.schema import ClusterConfig
from hpcrl.core.errors import InputError, RunError
from hpcrl.core.processes import handling
from hpcrl.platforms import mpi_library
from hpcrl.platforms.child_process import python_module, python_of
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm import calls, commands, job_builders, job_script
from hpcrl.platforms.slurm.sbatch_options import format_time, overlay
from hpcrl.platforms.slurm.step_command import step_command
from hpcrl.store.identity import Directives, SlurmOptions
from hpcrl.store.logs import last_lines

_JOB_SECONDS = 600
_MPI_SECONDS = 45
_SUM_SECONDS = 90
_SHARE = "Work in a folder that all nodes mount, such as your home or scratch space, and keep runs there."


def check_cluster(
    report: Report, profile: Profile, options: SlurmOptions, say: Callable[[str], None]
) -> None:
    """Submits the test job, waits for it, and adds its findings to `report`. `say` gets progress messages."""
    commands.require_slurm()
    given = options.directives | {"time": None}
    partition, _ = calls.until_answered(lambda: job_builders.partition_of(given))
    assert partition
    try:
        folder = Path(tempfile.mkdtemp(prefix="hpcrl-doctor-", dir=Path.cwd()))
    except OSError as error:
        report.add("shared folder", False, f"{Path.cwd()}: {error.strerror}", _SHARE)
        return
    try:
        (folder / "secret").write_bytes(os.urandom(32))
        (folder / "profile.json").write_text(profile.model_dump_json())
        gpus = min(partition.gpus, 1 if partition.nodes > 1 else 2)  # one for each of two ranks
        ours: Directives = {
            "job-name": "hpcrl-doctor",
            "ntasks-per-node": "1",
            "cpus-per-task": str(min(2, partition.cpus)),
            "gpus-per-node": str(gpus) if gpus else None,
            "mem": f"{min(8000 if gpus > 1 else 4000, partition.megabytes)}M"
            if partition.megabytes > 1
            else None,
            **job_builders.common(folder / "job.log", str(Path.cwd())),
        }
        seconds = min(_JOB_SECONDS, partition.max_seconds or _JOB_SECONDS)
        fixed: Directives = {
            "nodes": str(min(2, partition.nodes)),
            "time": format_time(seconds),
            "requeue": None,
        }
        job = job_script.Script(overlay(ours, given) | fixed, profile.setup, python_module(__name__, folder))
        try:
            job_id = job.submit()
        except RunError as error:
            report.add(
                "job",
                False,
                str(error),
                "Add what the site asks for: --account, --qos or --sbatch KEY=VALUE.",
            )
            return
        _await(job_id, job.cluster, say)
        _collect(report, folder, job_id)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _await(job_id: str, cluster: str | None, say: Callable[[str], None]) -> None:
    """Waits for the job to end and reports each change of its state. An interrupt cancels the job."""
    signals: list[signal.Signals] = []
    began, said = time.monotonic(), ""
    with handling(signals.append, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        while not signals and (news := _news(job_id, cluster)):
            if news != said:
                say(said := news)
            due = time.monotonic() + min(1 + (time.monotonic() - began) / 10, 15)
            while not signals and time.monotonic() < due:
                time.sleep(0.1)
    if signals:
        commands.cancel([job_id], cluster=cluster)
        raise RunError(f"Interrupted; job {job_id} is cancelled.")


def _news(job_id: str, cluster: str | None) -> str | None:
    """Returns a sentence on the job's state, or None once the job has ended."""
    try:
        job = commands.job(job_id, cluster)
    except calls.NoAnswer:
        return "Slurm does not answer. Waiting for it."
    if job and job.is_live:
        return f"Job {job_id} is {job.state.lower()}" + (f" ({job.reason})." if job.reason else ".")
    return None


def _collect(report: Report, folder: Path, job_id: str) -> None:
    """Adds the job's findings to `report`, or adds a failure if the job wrote none."""
    names = {path.name for path in folder.iterdir()}  # listing the folder refreshes NFS's cache
    if "report.json" in names:
        theirs = msgspec.json.decode((folder / "report.json").read_bytes(), type=Report)
        report.findings += theirs.findings
        report.profile |= theirs.profile
    elif "job.log" in names:
        fix = f"Compute nodes must be able to run {sys.executable}. Check that, and the profile's setup."
        report.add("job", False, f"job {job_id} gave no report:\n{last_lines(folder / 'job.log', 5)}", fix)
    else:
        report.add("shared folder", False, f"job {job_id} left nothing in {folder.parent}", _SHARE)


class _JobChecks:
    """These are the checks that run inside the test job. Their findings go into `report`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._profile = Profile.model_validate_json((folder / "profile.json").read_text())
        self._python = python_of(self._profile.site)
        self._nodes = calls.until_answered(lambda: commands.allocation(commands.own_job_id() or ""))
        self._hosts = [node.name for node in self._nodes]
        self._ranks = 2  # one on each node, or both on one if the partition has a single node
        self.report = Report()

    def _probe(self, method: str, *arguments: object, seconds: float = 180) -> tuple[list[dict], str]:
        """Runs a probe as a job step: on each node if `method` is "none", or else as two MPI ranks."""
        tasks = len(self._hosts) if method == "none" else self._ranks
        prefix, environment = step_command(
            "hpcrl-doctor", self._hosts, tasks, method, self._python, os.environ, gpus=True
        )
        return probe(prefix, self._python, environment, *arguments, seconds=seconds)

    def check_network(self) -> None:
        """Checks that the nodes share the working directory and can reach each other's ports."""
        cluster: ClusterConfig = self._profile.cluster
        port = "{}-{}".format(*cluster.port_range) if cluster.port_range else "auto"
        answers, trouble = self._probe(
            "none", "network", self._folder, cluster.interface or "", port, *self._hosts
        )
        if trouble:
            self.report.add(
                "steps", False, trouble, "Correct the profile: its cluster section, wrapper or python."
            )
            return
        shared, nodes = all(one["shared"] for one in answers), " and ".join(self._hosts)
        self.report.add("shared folder", shared, f"{self._folder.parent}, from {nodes}", _SHARE)
        if shared:
            self.report.add(
                "ports",
                all(one["reached"] for one in answers),
                "between " + " and ".join(sorted(one["address"] for one in answers)),
                "Ask your site which network and ports are open between nodes. Put them in the profile's "
                "[cluster] section, as interface and port_range.",
            )

    def check_mpi(self) -> str | None:
        """Returns the first launch method that puts both ranks in one MPI world, or None if none does."""
        try:
            library = mpi_library.family(self._python)
        except InputError as error:
            self.report.add("MPI launch", False, "no library on the nodes", str(error))
            return None
        offered, failures = commands.mpi_plugins(), []
        plugins = ["pmix", "pmi2"] if library == "openmpi" else ["pmi2", "pmix"]
        preferred = [] if self._profile.cluster.mpi in ("auto", "none") else [self._profile.cluster.mpi]
        for method in dict.fromkeys([*preferred, *plugins, "mpiexec", "cray_shasta"]):
            if method not in (*offered, "mpiexec"):
                continue
            try:
                answers, trouble = self._probe(method, "allreduce", seconds=_MPI_SECONDS)
            except InputError as error:
                answers, trouble = [], str(error)
            if [one["size"] for one in answers] != [self._ranks] * self._ranks:
                failures.append(f"{method}: {trouble or 'each rank was alone'}")
                continue
            self.report.add(
                "MPI launch",
                True,
                "\n".join([f"{method} gives one world with {mpi_library.NAMES[library]}", *failures]),
                "",
            )
            milliseconds = max(one["milliseconds"] for one in answers)
            correct = all(one["correct"] for one in answers)
            self.report.add(
                "allreduce",
                correct,
                f"1.7M floats in {milliseconds:.1f} ms",
                "The sum is wrong. Use another MPI library.",
            )
            self.report.profile["cluster"] = {"mpi": method}
            return method
        self.report.add(
            "MPI launch",
            False,
            "\n".join(failures),
            "Load the site's MPI module in the profile's setup lines.",
        )
        return None

    def check_gpus(self, method: str | None) -> None:
        """Checks that torch can use the GPUs and, given a launch `method`, times the sums between them."""
        if not any(node.gpus for node in self._nodes):
            self.report.add("GPUs", True, "the job has none", "")
            return
        answers, trouble = self._probe("none", "gpus")
        usable = not trouble and all(one["gpus"] for one in answers)
        found = (
            f"{one['host']}: " + (", ".join(one["gpus"]) or f"torch {one['torch']}: {one['why']}")
            for one in answers
        )
        self.report.add(
            "GPUs",
            usable,
            trouble or "\n".join(sorted(found)),
            "Install a torch built for the nodes' GPUs and driver, or train with learner.device=cpu.",
        )
        if method and usable:
            where = "cuda", self._profile.cluster.interface or "", *self._hosts
            check_gradients(
                self.report, lambda way: self._probe(method, "gpu_sums", way, *where, seconds=_SUM_SECONDS)
            )


if __name__ == "__main__":
    job_checks = _JobChecks(Path(sys.argv[1]))
    job_checks.check_network()
    job_checks.check_gpus(job_checks.check_mpi())
    with contextlib.suppress(FileNotFoundError):  # an interrupted doctor has removed the folder
        Path(sys.argv[1], "report.json").write_bytes(msgspec.json.encode(job_checks.report))
