"""Holds the coordinator's side of elastic collectors, which run as the tasks of Slurm job arrays."""

import logging
import threading
import time

from hpcrl.core.errors import HpcrlError
from hpcrl.platforms.slurm import commands, job_builders
from hpcrl.runtime.coordinator.launcher import Handle
from hpcrl.store.rundir import RunDir

log = logging.getLogger(__name__)

_QUERY_SECONDS = 15.0
_GATHER_SECONDS = 0.2  # a pause, so that collectors that are requested together share an array


class ArrayTask(Handle):
    """The handle of one elastic collector. Its batch process restarts it, and Slurm requeues its job."""

    def __init__(self, changed: threading.Event) -> None:
        super().__init__(is_external=True)
        self.job_id: str | None = None
        self.needs_signal, self._changed = False, changed

    def kill(self) -> None:
        if not self.ending:
            self.ending, self.needs_signal = "was restarted", True
            self._changed.set()


class CollectorArray:
    """The array tasks of a run's elastic collectors.

    A thread submits and cancels tasks to match the plan, because Slurm may be slow to answer.
    """

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._name = job_builders.array_name(run)
        self._wanted: dict[int, ArrayTask] = {}
        self._started: list[ArrayTask] = []
        self._changed = threading.Event()
        self._closed = False
        self.job_ids: list[str] = []
        self._thread = threading.Thread(target=self._reconcile_loop, name="array", daemon=True)

    def want(self, index: int) -> ArrayTask:
        """Requests a task for collector `index`, and returns its handle without waiting for Slurm."""
        if not self._thread.ident:
            self._thread.start()
        self._wanted[index] = task = ArrayTask(self._changed)
        self._started.append(task)
        self._changed.set()
        return task

    def release(self, index: int) -> None:
        self._wanted.pop(index, None)
        self._changed.set()

    def _reconcile_loop(self) -> None:
        while True:
            self._changed.wait(_QUERY_SECONDS)
            time.sleep(_GATHER_SECONDS)
            self._changed.clear()
            if self._closed:
                return
            try:
                self._reconcile()
            except HpcrlError as error:
                log.warning("The collectors' array cannot be checked now: %s", error)

    def _reconcile(self) -> None:
        """Cancels unwanted tasks, signals those whose collector must restart, and submits missing ones."""
        wanted = dict(self._wanted)
        live = {int(job.id.partition("_")[2]): job for job in commands.jobs_named(self._name) if job.is_live}
        commands.cancel([job.id for index, job in live.items() if index not in wanted])
        for task in [one for one in self._started if one.ending]:
            self._started.remove(task)
            if task.needs_signal and any(
                job.id == task.job_id and job.state == "RUNNING" for job in live.values()
            ):
                commands.cancel([str(task.job_id)], "--batch", "--signal=USR1")
        missing = []
        for index, task in wanted.items():
            if index in live:  # perhaps submitted by an earlier coordinator
                task.job_id = live[index].id
            elif task.job_id:
                task.ending = task.ending or f"left the queue (job {task.job_id})"
            elif not task.ending:
                missing.append(index)
        if missing:
            self._submit({index: wanted[index] for index in sorted(missing)})
        ids = {one.job_id.partition("_")[0] for one in wanted.values() if one.job_id}
        self.job_ids = sorted(ids, key=int)

    def _submit(self, tasks: dict[int, ArrayTask]) -> None:
        launch = self._run.identity().launch
        try:
            array_id = job_builders.collector_array(self._run, self._run.config(), launch, tasks).submit()
        except HpcrlError as error:
            if self.job_ids:  # a limit on queued jobs, say
                raise
            for task in tasks.values():
                task.ending = f"could not be submitted. {error}"
            return
        log.info("Submitted %d collectors as job %s.", len(tasks), array_id)
        for index, task in tasks.items():
            task.job_id = f"{array_id}_{index}"

    def close(self, *, run_goes_on: bool) -> None:
        """Stops the thread and cancels the tasks. If the run goes on, running tasks are kept.

        A running task notices if the run is cancelled while it waits in the queue. A pending task cannot.
        """
        self._closed = True
        self._changed.set()
        if self._thread.ident:
            self._thread.join()
        commands.cancel_named(self._name, *(["--state=PENDING"] if run_goes_on else []))
