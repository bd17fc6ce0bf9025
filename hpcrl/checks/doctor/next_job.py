"""Tries, from inside a job, the ways in which a run gets its next job at the wall limit."""

from hpcrl.checks.doctor.findings import Report
from hpcrl.checks.doctor.trial_jobs import refusal_of
from hpcrl.core.errors import RunError
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm import calls, commands
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.identity import Directives

CHAIN = 3  # few enough for most limits on queued jobs
_PATIENCE = 20.0  # seconds. A site may also refuse by keeping compute nodes from its controller.


def try_submitting(job_id: str, directives: Directives) -> str | None:
    """Submits a successor and cancels it. Returns the refusal, if there is one."""
    successor = Script(directives | {"dependency": f"afterany:{job_id}", "output": "/dev/null"}, (), ["true"])
    try:
        return refusal_of(lambda: commands.cancel([successor.submit(_PATIENCE)]))
    except calls.LimitReached:  # which is no rule against jobs that submit, and would stop a chain too
        return None
    except RunError as error:
        return str(error)


def try_requeueing(job_id: str) -> str | None:
    """Requeues this job, which ends this process soon. Returns the refusal, if there is one."""
    try:
        return refusal_of(lambda: calls.run("scontrol", "requeue", job_id))
    except calls.NoAnswer:  # the requeue has ended scontrol too
        return None


def report_to(report: Report, requeueing: str | None, submitting: str | None, profile: Profile) -> None:
    """Reports the two refusals, and asks for a chain if there are both."""
    report.add("requeue", True, f"refused: {requeueing}" if requeueing else "a job may requeue itself", "")
    report.add("submit", True, f"refused in a job: {submitting}" if submitting else "a job may submit", "")
    if requeueing and submitting:
        chain = profile.chain or CHAIN
        if profile.collector_partition:  # with which submit would refuse the chain
            report.set("collector_partition", value="")
        report.set("chain", value=chain)
        report.add(
            "wall limit",
            False,
            f"chain = {chain}: submit queues {chain} more jobs behind each job, and cancels those not needed",
            f"A run stops after {chain + 1} jobs, and has no elastic collectors. For more jobs, pass "
            "--chain N or use `hpcrl resume`.",
            vital=False,
        )
