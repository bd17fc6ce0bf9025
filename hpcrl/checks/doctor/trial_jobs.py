"""Submits the doctor's jobs, waits for them, and leaves none behind."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hpcrl.checks.doctor.job_rules import Refused
from hpcrl.core.errors import RunError
from hpcrl.core.processes import handling
from hpcrl.core.retry import Retry
from hpcrl.platforms.slurm import calls, commands
from hpcrl.platforms.slurm.job_script import Script, sbatch_command
from hpcrl.store.identity import Directives

# Slurm's own reasons for a job that is queued but breaks a limit by its size, and so can never start.
_HOPELESS = re.compile(r"Partition(Node|Time)Limit|BadConstraints|(QOS|Assoc)(Min|Max\w+Per(Job|Node))")
_LEAVING_SECONDS = 30.0


class TrialJobs:
    """The jobs of one call of the doctor. They have the `fixed` directives, and a name of their own."""

    def __init__(self, fixed: Directives, cluster: str | None, say: Callable[[str], None]) -> None:
        self._name = f"hpcrl-doctor-{os.urandom(4).hex()}"
        self._fixed = fixed | {"job-name": self._name}
        self._cluster, self._say = cluster, say
        self._signals: list[signal.Signals] = []

    @contextlib.contextmanager
    def cleaned_up(self) -> Iterator[None]:
        """Cancels all the jobs at the block's end, also after an interrupt."""
        with handling(self._signals.append, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            try:
                yield
            finally:
                self._cancel()

    def _cancel(self) -> None:
        for _ in Retry(0.5).attempts(_LEAVING_SECONDS):
            jobs = calls.until_answered(lambda: commands.jobs_named(self._name, self._cluster))
            if not any(job.is_live for job in jobs):
                return
            commands.cancel_named(self._name, cluster=self._cluster)

    def _stop_if_interrupted(self) -> None:
        if self._signals:
            raise RunError("Interrupted. The doctor's jobs are cancelled.")

    def directives(self, job: Directives) -> Directives:
        return job | self._fixed

    def pretend(self, job: Directives) -> str | None:
        """Returns the refusal of `sbatch --test-only`, if there is one."""
        self._stop_if_interrupted()
        command, script = [*sbatch_command(), "--test-only"], Script(self.directives(job), (), ["true"])
        return refusal_of(lambda: calls.until_answered(lambda: calls.run(*command, script=script.text())))

    def hold(self, job: Directives) -> str | None:
        """Submits a job that cannot start, and cancels it. Returns the refusal, if there is one."""
        self._stop_if_interrupted()
        refusal = refusal_of(Script(self.directives(job) | {"hold": True}, (), ["true"]).submit)
        if not refusal:
            self._cancel()
        return refusal

    def run(self, job: Directives, setup: Sequence[str], command: list[str], done: Path) -> str:
        """Runs a job to its end, or until it is requeued after making the file `done`. Returns its id."""
        self._stop_if_interrupted()
        ids: list[str] = []
        if refusal := refusal_of(lambda: ids.append(Script(self.directives(job), setup, command).submit())):
            raise Refused(refusal)
        began, said = time.monotonic(), ""
        while news := self._news(ids[0], done):
            if news != said:
                self._say(said := news)
            due = time.monotonic() + min(1 + (time.monotonic() - began) / 10, 15)
            while time.monotonic() < due:
                self._stop_if_interrupted()
                time.sleep(0.1)
        return ids[0]

    def _news(self, job_id: str, done: Path) -> str | None:
        """Returns a sentence on the job's state, or None once there is nothing to wait for."""
        try:
            job = commands.job(job_id, self._cluster)
        except calls.NoAnswer:
            return "Slurm does not answer. Waiting for it."
        # Listing the folder refreshes NFS's cache.
        if not job or not job.is_live or (job.restarts and done in done.parent.iterdir()):
            return None
        if job.state == "PENDING" and _HOPELESS.match(job.reason):
            self._cancel()
            raise Refused(f"job {job_id} could never start: {job.reason}")
        return f"Job {job_id} is {job.state.lower()}" + (f" ({job.reason})." if job.reason else ".")


def refusal_of(request: Callable[[], object]) -> str | None:
    """Makes a request of Slurm and returns the words of its refusal. Silence and a full queue are raised."""
    try:
        request()
    except (calls.NoAnswer, calls.LimitReached):
        raise
    except RunError as error:
        words = re.sub(r"^\w+ failed: |(?:sbatch|scontrol): (?:error: )?", "", str(error))
        return " ".join(words.split())[:400] or "refused"
    return None
