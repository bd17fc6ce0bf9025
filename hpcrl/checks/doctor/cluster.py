"""Checks a Slurm partition: finds a job that it accepts, runs the checks in it, and reads its report."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from hpcrl.checks.doctor import job_checks
from hpcrl.checks.doctor.findings import SHARE_A_FOLDER, Report
from hpcrl.checks.doctor.job_rules import JobRules, Refused
from hpcrl.checks.doctor.trial_jobs import TrialJobs
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.site_python import job_python
from hpcrl.platforms.slurm import calls, job_builders
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.sbatch_options import format_time
from hpcrl.store.identity import Directives, SlurmOptions
from hpcrl.store.logs import last_lines

_JOB_SECONDS = 600


def check_cluster(
    report: Report, profile: Profile, options: SlurmOptions, say: Callable[[str], None]
) -> bool:
    """Adds the partition's findings to `report`, and returns whether the job got through all its checks.

    `say` gets progress messages.
    """
    partition, _ = calls.until_answered(
        lambda: job_builders.partition_of(options.directives | {"time": None}, options=options)
    )
    assert partition
    try:
        folder = Path(tempfile.mkdtemp(prefix="hpcrl-doctor-", dir=Path.cwd()))
    except OSError as error:
        report.add("shared folder", False, f"{Path.cwd()}: {error.strerror}", SHARE_A_FOLDER)
        return False
    fixed: Directives = {
        **job_builders.common(folder / "job.log", str(Path.cwd())),
        "time": format_time(min(_JOB_SECONDS, partition.max_seconds or _JOB_SECONDS)),
        **dict.fromkeys(("mail-type", "error", "array", "ntasks")),
    }
    del fixed["requeue"]  # which is for the trials to decide
    jobs = TrialJobs(fixed, options.cluster, say)
    try:
        with jobs.cleaned_up():
            job_id = _run_job(report, jobs, partition, profile, options, folder)
        return _collect(report, folder, job_id)
    except Refused as error:
        report.add(
            "job", False, str(error), "Add what the site asks for: --account, --qos or --sbatch KEY=VALUE."
        )
    except calls.LimitReached as error:
        report.add("job", False, str(error), "Try again when fewer of your jobs are in the queue.")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return False


def _run_job(
    report: Report,
    jobs: TrialJobs,
    partition: Partition,
    profile: Profile,
    options: SlurmOptions,
    folder: Path,
) -> str:
    """Runs the checks in a job that fits the site's rules, reports those rules, and returns the job's id."""
    (folder / "secret").write_bytes(os.urandom(32))
    # `sbatch --test-only` does not show every rule, and a held job does not show a limit on nodes.
    for trial, most_nodes in (jobs.pretend, 2), (jobs.hold, 2), (jobs.hold, 1):
        try:
            rules, found = JobRules(partition, options, trial, most_nodes), Report()
        except Refused:
            if trial == jobs.hold:
                raise
            continue
        rules.report_to(found)
        order = job_checks.Order(profile.model_dump_json(), jobs.directives(rules.job), partition.name, found)
        (folder / job_checks.ORDER).write_bytes(msgspec.json.encode(order))
        command = python_module(job_checks.__name__, folder, python=job_python(profile.site))
        try:
            job_id = jobs.run(rules.job, profile.setup, command, folder / job_checks.DONE)
        except Refused as error:
            refusal = error
        else:
            report.include(found)
            return job_id
    raise refusal


def _collect(report: Report, folder: Path, job_id: str) -> bool:
    names = {path.name for path in folder.iterdir()}  # listing the folder refreshes NFS's cache
    if job_checks.REPORT in names:
        report.include(msgspec.json.decode((folder / job_checks.REPORT).read_bytes(), type=Report))
    if job_checks.DONE in names:
        return True
    if "job.log" in names:
        fix = f"Compute nodes must be able to run {sys.executable}. Check the profile's setup and job_python."
        report.add("job", False, f"job {job_id} ended early:\n{last_lines(folder / 'job.log', 5)}", fix)
    else:
        report.add("shared folder", False, f"job {job_id} left nothing in {folder.parent}", SHARE_A_FOLDER)
    return False
