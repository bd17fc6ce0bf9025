"""Holds the first process of a run's Slurm job."""

import logging
import os
import signal
import sys
from pathlib import Path

from msgspec.structs import replace

from hpcrl.core.errors import HpcrlError, RunDirGone, Superseded
from hpcrl.core.failures import PATIENCE
from hpcrl.core.processes import handling, log_to_output
from hpcrl.platforms.child_process import kill_leftovers
from hpcrl.platforms.coordinator_watchdog import CoordinatorWatchdog
from hpcrl.platforms.scheduler import AGAIN
from hpcrl.platforms.slurm import calls, commands, job_builders, job_end
from hpcrl.platforms.slurm.calls import NoAnswer
from hpcrl.platforms.slurm.collector_array import CollectorArray
from hpcrl.platforms.slurm.launcher import SlurmLauncher
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.files import await_path
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger("hpcrl.batch_job")


class BatchJob(CoordinatorWatchdog):
    """The watchdog in a Slurm job. It also decides how the run continues when the job ends."""

    def _launcher(self) -> SlurmLauncher:
        return SlurmLauncher(
            self._run, self._job_id, CollectorArray(self._run) if self._launch.is_elastic else None
        )

    def _is_time_up(self) -> bool:
        return self._wall_limit.is_near()

    def supervise(self) -> None:
        """Keeps a coordinator alive until the run ends or is interrupted, then arranges what follows."""
        self._wall_limit = job_end.WallLimit(self._job_id)
        self._array_name = self._run.patiently(lambda: job_builders.array_name(self._run))
        with handling(self._signals.append, *STOP_SIGNALS):
            record = self._run.patiently(self._run.record)
            if record.state not in LIVE_STATES or record.job_ids[:1] not in ([], [self._job_id]):
                log.info(
                    "The run is %s in job %s, so this job has nothing to do.", record.state, record.job_ids
                )
                return
            self._wall_limit.check()
            try:
                owner = self._supervise()
                kill_leftovers(self._run, owner.record)
                if owner.record.state in LIVE_STATES:
                    self._on_interruption(owner)
            except RunDirGone:
                self._cancel_array()
                raise
            except Superseded:
                return
            if owner.record.state not in LIVE_STATES:
                self._cancel_array()

    def _cancel_array(self) -> None:
        if self._launch.is_elastic:
            commands.cancel_named(self._array_name)

    def _on_interruption(self, owner: Owner) -> None:
        """Arranges what follows, as soon as Slurm answers. The run stays pending until then."""

        def decide() -> None:
            try:
                self._decide(owner)
            except NoAnswer:
                owner.record.note(f"Slurm did not answer as job {self._job_id} was ending.")
                owner.save_record()
                raise

        owner.set_state("pending", f"job {self._job_id} is ending")
        try:
            calls.until_answered(decide, PATIENCE if self._launch.outlives_job else job_end.AGAIN_SECONDS)
        except Superseded:
            raise
        except HpcrlError as error:
            owner.set_state("stopped", f"no job could follow job {self._job_id}. {error} {AGAIN}")

    def _decide(self, owner: Owner) -> None:
        """Decides whether an interrupted run is requeued, continues in a new job, or stays stopped."""
        job, ended = commands.job(self._job_id), signal.SIGTERM in self._signals
        cause = job_end.cause_of_end(job, ended)
        is_running = not ended and job is not None and job.state == "RUNNING"
        must_move = is_running and not self._signals and bool(owner.record.bad_nodes)
        if job and job.restarts > commands.own_restarts() and self._launch.outlives_job:
            owner.set_state("pending", f"Slurm has requeued job {self._job_id}")
        elif "stop" in self._run.requests():
            owner.set_state("stopped", "stopped by hpcrl stop")
        elif job is None and ended:  # if it was cancelled, `status` will see that for itself
            owner.set_state("pending", f"Slurm is ending job {self._job_id}")
        elif cause is None:
            owner.set_state("stopped", f"job {self._job_id} was cancelled")
        elif not self._launch.outlives_job:
            owner.set_state("stopped", f"allocation {self._job_id} ended: {cause}")
        else:
            cause = f"GPU faults on {', '.join(owner.record.bad_nodes)}" if must_move else cause
            owner.set_state("pending", f"continuing after {cause}")
            # Requeueing a job that is no longer RUNNING would bring a cancelled one back.
            if is_running and not must_move and self._requeue():
                log.info("Requeued after %s.", cause)
            else:
                owner.record.job_ids[0] = self._submit_successor(owner)
                owner.save_record()
                log.info("Job %s continues the run after %s.", owner.record.job_ids[0], cause)

    def _requeue(self) -> bool:
        """Requeues this job if it is the run's own and the site allows it. Returns whether it did."""
        assert self._launch.slurm
        return self._launch.owns(self._job_id) and job_end.requeue(self._job_id, self._launch.slurm)

    def _submit_successor(self, owner: Owner) -> str:
        options = self._launch.slurm
        assert options
        # A borrowed job may go on for long, and no longer does anything for the run.
        after = f"afterany:{self._job_id}" if self._launch.owns(self._job_id) else None
        directives = {**options.directives, "dependency": after, "begin": None, "hold": None}
        launch = replace(self._launch, slurm=replace(options, directives=directives))
        successor = job_builders.main_job(self._run, self._run.config(), launch, owner.record.bad_nodes)
        # The array's tasks count against the limit on queued jobs, and the next job submits them again.
        return job_end.submit_successor(successor, self._cancel_array)


def _main(*paths: str) -> None:
    """Runs the job of one run. In a sweep's job array, task i takes the run at `paths[i]`."""
    path = paths[int(os.environ["SLURM_ARRAY_TASK_ID"]) if len(paths) > 1 else 0]
    run = RunDir(await_path(Path(path, "run.json")).parent)
    log_to_output(run.log("job") if "SLURM_ARRAY_TASK_ID" in os.environ else None)
    try:
        BatchJob(run, commands.own_job_id() or "").supervise()
    except HpcrlError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
