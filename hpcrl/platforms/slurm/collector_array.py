"""Elastic collectors: a job array, kept equal to the plan by a thread, as Slurm may be slow to answer."""

import logging
import threading
import time

from hpcrl.core.errors import HpcrlError
from hpcrl.platforms.slurm import commands, job_script
from hpcrl.runtime.coordinator.launcher import Handle
from hpcrl.store.rundir import RunDir

log = logging.getLogger(__name__)

_QUERY_SECONDS = 15.0
_GATHER_SECONDS = 0.2  # so that collectors which are wanted together share an array


class ArrayTask(Handle):
    """A collector's place in the queue. Its job restarts the process, and Slurm requeues the job."""

    def __init__(self, changed: threading.Event) -> None:
        super().__init__(is_external=True)
        self.job_id: str | None = None
        self.needs_signal, self._changed = False, changed

    def kill(self) -> None:
        if not self.ending:
            self.ending, self.needs_signal = "was told to start again", True
            self._changed.set()


class CollectorArray:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._name = job_script.array_name(run)
        self._wanted: dict[int, ArrayTask] = {}
        self._started: list[ArrayTask] = []
        self._changed = threading.Event()
        self._closed = False
        self.job_ids: list[str] = []
        self._thread = threading.Thread(target=self._keep, name="array", daemon=True)

    def want(self, index: int) -> ArrayTask:
        if not self._thread.ident:
            self._thread.start()
        self._wanted[index] = task = ArrayTask(self._changed)
        self._started.append(task)
        self._changed.set()
        return task

    def release(self, index: int) -> None:
        self._wanted.pop(index, None)
        self._changed.set()

    def _keep(self) -> None:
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
            if index in live:  # perhaps from an earlier epoch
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
            array_id = job_script.collector_array(self._run, self._run.config(), launch, tasks).submit()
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
        """Running tasks notice if the run is cancelled while it waits. Pending ones cannot."""
        self._closed = True
        self._changed.set()
        if self._thread.ident:
            self._thread.join()
        commands.cancel_named(self._name, *(["--state=PENDING"] if run_goes_on else []))
