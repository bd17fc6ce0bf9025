"""The first process of a run's job. It keeps a coordinator alive, and decides what follows the job."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from hpcrl.errors import HpcrlError, RunError
from hpcrl.launch.children import kill_leftovers
from hpcrl.launch.slurm import commands, script
from hpcrl.launch.slurm.array import CollectorArray
from hpcrl.launch.slurm.commands import Job
from hpcrl.launch.slurm.launcher import SlurmLauncher
from hpcrl.processes import Clock, describe_exit, handling, log_to_output
from hpcrl.roles.coordinator import STOP_SIGNALS, Observer, coordinate
from hpcrl.store.files import Superseded, await_path
from hpcrl.store.record import LIVE_STATES, Record
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger("hpcrl.keeper")

_QUICK_SECONDS = 10.0  # a coordinator that dies sooner has probably done nothing
_ASKING_SECONDS = 20.0
_SUPERSEDED = 3  # its exit status


class Keeper:
    def __init__(self, run: RunDir, job_id: str, observer: Observer = lambda _: None) -> None:
        self._run = run
        self._job_id = job_id
        self._observer = observer
        self._launch = run.identity().launch
        self._limits = run.config().coordinator
        self._signals: list[signal.Signals] = []
        # Forking is safe, as this process has neither threads nor sockets.
        self._context = multiprocessing.get_context("fork")
        self._ticks = self._context.RawValue("q", 0)
        self._save_at: float | None = None
        self._margin: int | None = None

    def keep(self) -> None:
        with handling(self._signals.append, *STOP_SIGNALS), contextlib.suppress(Superseded):
            record = self._run.record()
            if record.state not in LIVE_STATES or record.job_ids[:1] not in ([], [self._job_id]):
                log.info(
                    "The run is %s in job %s, so this job has nothing to do.", record.state, record.job_ids
                )
                return
            self._check_time()
            owner = self._keep_coordinator()
            owner.record = self._run.record()
            kill_leftovers(owner.record)
            if owner.record.state in LIVE_STATES:
                self._settle(owner)
            if owner.record.state not in LIVE_STATES:
                commands.cancel_named(script.array_name(self._run))

    def _keep_coordinator(self) -> Owner:
        crashes = 0
        while True:
            owner, started = self._run.claim(), time.monotonic()
            owner.record.job_ids = [self._job_id]
            child = self._context.Process(target=self._coordinate, args=(owner,))
            child.start()
            self._watch(child)
            owner.fence.check()
            if child.exitcode == 0 or self._signals:
                return owner
            ending = f"The coordinator {describe_exit(child.exitcode or 0)}"
            crashes = crashes + 1 if time.monotonic() - started < _QUICK_SECONDS else 1
            if self._run.record().main.fruitless_starts == 0:
                crashes = 1
            if crashes >= self._limits.max_fruitless_starts:
                owner.declare("failed", f"{ending}, {crashes} times in a row. See `hpcrl logs RUN job`.")
                return owner
            log.warning("%s. Starting another.", ending)

    def _coordinate(self, owner: Owner) -> None:
        def observe(record: Record) -> None:
            self._ticks.value += 1
            self._observer(record)

        elastic = self._launch.is_elastic
        launcher = SlurmLauncher(self._run, self._job_id, CollectorArray(self._run) if elastic else None)
        try:
            coordinate(owner, launcher, observe, self._signals)
        except Superseded:
            sys.exit(_SUPERSEDED)

    def _watch(self, child: multiprocessing.process.BaseProcess) -> None:
        """Passes signals on, and kills a coordinator that hangs."""
        clock, passed = Clock(), 0
        ticks, deadline = self._ticks.value, self._limits.start_seconds
        while child.exitcode is None and child.pid:
            if self._save_at and time.monotonic() > self._save_at and self._check_time():
                self._signals.append(signal.SIGUSR2)
            for number in self._signals[passed:]:
                passed += 1
                if number != signal.SIGINT or not sys.stdin.isatty():  # a terminal sends it to both
                    os.kill(child.pid, number)
            if self._ticks.value != ticks:
                ticks, deadline = self._ticks.value, clock.now() + 2 * self._limits.hang_seconds
            elif clock.now() > deadline:
                log.warning("The coordinator hangs.")
                child.kill()
            child.join(0.05)

    def _check_time(self) -> bool:
        """Whether it is time to save. Slurm's own warning does not come in every kind of allocation."""
        job = self._job()
        left = job.seconds_left if job else None
        if job is None:
            self._save_at = time.monotonic() + _ASKING_SECONDS
            return False
        self._margin = self._margin or script.warning_seconds(left)
        is_due = left is not None and left <= self._margin + 1
        self._save_at = None if left is None or is_due else time.monotonic() + left - self._margin
        return is_due

    def _job(self) -> Job | None:
        """None if Slurm does not answer."""
        try:
            return commands.patiently(lambda: commands.job(self._job_id), _ASKING_SECONDS)
        except RunError:
            return None

    def _settle(self, owner: Owner) -> None:
        """After an interruption: the run is requeued, continues in a new job, or stays stopped."""
        job, ended = self._job(), signal.SIGTERM in self._signals
        cause = _cause(job, ended)
        if job and job.restarts > commands.own_restarts():
            owner.declare("pending", f"Slurm has requeued job {self._job_id}")
        elif "stop" in self._run.requests():
            owner.declare("stopped", "stopped by hpcrl stop")
        elif job is None and ended:  # if it was cancelled, `status` will see that for itself
            owner.declare("pending", f"Slurm is ending job {self._job_id}")
        elif cause is None:
            owner.declare("stopped", f"job {self._job_id} was cancelled")
        elif self._launch.slurm is None:
            owner.declare("stopped", f"allocation {self._job_id} ended: {cause}")
        else:
            owner.declare("pending", f"continuing after {cause}")
            self._continue(owner, cause, may_requeue=not ended and job is not None and job.state == "RUNNING")

    def _continue(self, owner: Owner, cause: str, *, may_requeue: bool) -> None:
        options = self._launch.slurm
        assert options
        # Requeueing a job that is no longer RUNNING would bring a cancelled one back.
        if may_requeue and not options.directives.get("no-requeue"):
            try:
                commands.call("scontrol", "requeue", self._job_id)
                log.info("Requeued after %s.", cause)
                return
            except RunError as error:
                if signal.SIGTERM in self._signals:  # the requeue itself has ended scontrol
                    return
                log.info("Requeue is refused: %s", error)
        after = {**options.directives, "dependency": f"afterany:{self._job_id}", "begin": None, "hold": None}
        try:
            successor = script.main_job(
                self._run, self._run.config(), replace(self._launch, slurm=replace(options, directives=after))
            )
            owner.record.job_ids[0] = successor.submit()
            owner.declare("pending", f"continuing after {cause}")
            log.info("Job %s continues the run after %s.", owner.record.job_ids[0], cause)
        except HpcrlError as error:
            owner.declare("failed", f"No job could follow {cause}. {error} Continue with `hpcrl resume`.")


def _cause(job: Job | None, ended: bool) -> str | None:
    """Why the cluster is taking the job away, or None if a person has cancelled it."""
    if job and (job.preempted or job.state == "PREEMPTED"):
        return "preemption"
    if job and (job.reason == "TimeLimit" or job.state == "TIMEOUT"):
        return "the wall limit"
    if job and (job.reason == "NodeDown" or job.state == "NODE_FAIL"):
        return "a node's failure"
    return "the wall limit" if not ended and (job is None or job.state == "RUNNING") else None


def _main(*paths: str) -> None:
    """Of a sweep's runs, each element of its array takes one."""
    path = paths[int(os.environ["SLURM_ARRAY_TASK_ID"]) if len(paths) > 1 else 0]
    run = RunDir(await_path(Path(path, "run.json")).parent)
    log_to_output(run.log("job") if "SLURM_ARRAY_TASK_ID" in os.environ else None)
    Keeper(run, commands.own_job_id() or "").keep()


if __name__ == "__main__":
    _main(*sys.argv[1:])
