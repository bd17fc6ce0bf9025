"""Defines `Job`, the loop of every job's first process."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hpcrl.core.errors import HpcrlError, RunDirGone, Superseded
from hpcrl.core.processes import handling
from hpcrl.core.retry import Retry
from hpcrl.placement import Share
from hpcrl.platforms.child_process import kill_leftovers
from hpcrl.platforms.job.allocation import BEFORE_ITS_TURN, Allocation, Interruption, Sequel
from hpcrl.platforms.job.queue import RunQueue
from hpcrl.platforms.job.watchdog import Watchdog
from hpcrl.platforms.scheduler import AGAIN
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_BEST_SECONDS = 60.0  # between updates of best.py while no run ends
_FROM_A_USER = (signal.SIGINT, signal.SIGHUP)

JobObserver = Callable[[Sequence[RunDir]], None]  # is called often, with the runs that have a slot


def unobserved(_: Sequence[RunDir]) -> None:
    pass


class Job:
    """Gives the runs of a queue their turns in the slots, until none is left or the job is interrupted."""

    def __init__(self, queue: RunQueue, allocation: Allocation, *, has_terminal: bool = False) -> None:
        self._queue = queue
        self._allocation = allocation
        self._has_terminal = has_terminal
        self._slots: dict[int, Watchdog] = {}
        self._signals: list[signal.Signals] = []
        self._signals_passed = 0
        self._is_interrupted = False
        self._best_updates = Retry(_BEST_SECONDS)
        self.errors: dict[Path, HpcrlError] = {}  # why the job has had to give a run up
        self.goes_on = False  # whether work is left for this job's next start, or for another job

    def serve(self, observer: JobObserver = unobserved) -> None:
        """Trains the runs, and then has the allocation decide what follows for any that are left."""
        self._observer = observer
        self._best_updates.postpone()
        with handling(self._signals.append, *STOP_SIGNALS):
            try:
                while self._slots or self._has_work():
                    self._step()
                    observer([watchdog.run for watchdog in self._slots.values()])
                    time.sleep(_POLL_SECONDS)
            finally:
                for watchdog in self._slots.values():
                    watchdog.abandon()
            self._finish()

    @property
    def _is_stopping(self) -> bool:
        return self._is_interrupted or bool(self._signals)

    def _has_work(self) -> bool:
        if self._is_stopping or self._queue.is_empty:
            self._queue.refresh()  # which finds the runs that have saved, and any that NFS hid at first
        return not (self._is_stopping or self._queue.is_empty)

    def _step(self) -> None:
        if self._allocation.is_time_up():
            self._signals.append(signal.SIGUSR2)
        for index in range(self._queue.slots):
            if index not in self._slots and not self._is_stopping and (run := self._queue.next_run()):
                with self._giving_up_on_error(run, index):
                    self._allocation.on_start(run)
                    self._occupy(run, index)
        for index, watchdog in list(self._slots.items()):
            with self._giving_up_on_error(watchdog.run, index):
                if watchdog.poll(is_stopping=self._is_stopping):
                    del self._slots[index]
                    self._on_leaving(watchdog.run)
        for number in self._signals[self._signals_passed :]:
            self._signals_passed += 1
            self._send_to_all(number)
        if self._queue.supply and not self._is_stopping and self._best_updates.is_due():
            self._queue.supply.update_best()

    def _occupy(self, run: RunDir, index: int) -> None:
        share = Share(index, self._queue.slots)
        self._slots[index] = Watchdog(
            run, self._queue, self._allocation, share, has_terminal=self._has_terminal
        )

    def _send_to_all(self, number: signal.Signals) -> None:
        for watchdog in self._slots.values():
            watchdog.send_signal(number)

    def _on_leaving(self, run: RunDir) -> None:
        self._best_updates.reset()
        kill_leftovers(run, record := run.patiently(run.record))
        if record.state not in LIVE_STATES:
            self._allocation.on_end(run)
        elif not self._is_stopping and self._queue.holds(run):
            # Its coordinator has seen the job's end coming, or must leave a node. That holds for all runs.
            self._is_interrupted = True
            self._send_to_all(signal.SIGUSR2)

    @contextlib.contextmanager
    def _giving_up_on_error(self, run: RunDir, index: int) -> Iterator[None]:
        """Keeps the other runs going if this one has been taken over, or has lost its files."""
        try:
            yield
        except HpcrlError as error:
            log.info("%s leaves this job. %s", run.path, error)
            self.errors[run.path] = error
            self._queue.give_up(run)
            self._slots.pop(index, None)
            if isinstance(error, RunDirGone):
                self._allocation.on_end(run)

    def _finish(self) -> None:
        supply = self._queue.supply
        if not self._queue.is_empty:
            self._hand_over()
        if supply:
            supply.update_best()
        self._allocation.close(goes_on=self.goes_on, is_search_over=bool(supply and supply.is_exhausted))

    def _hand_over(self) -> None:
        """Settles the runs that an interruption has left. They are pending while the scheduler is asked."""
        job_id, owners = self._allocation.job_id, []
        for run in self._queue.waiting:
            with contextlib.suppress(Superseded):
                owners.append(self._queue.claim(run))
        if job_id:
            owners = self._record(owners, Sequel("pending", f"job {job_id} is ending", job_id))
        if owners or self._queue.supply:
            sequel = self._decide(owners)
            self.goes_on = sequel.state == "pending"
            self._record(owners, sequel)

    def _decide(self, owners: Sequence[Owner]) -> Sequel:
        def note(text: str) -> None:
            for owner in owners:
                with contextlib.suppress(Superseded):
                    owner.record.note(text)
                    owner.save_record()

        job_id = self._allocation.job_id
        if any(number in _FROM_A_USER for number in self._signals):
            return Sequel("stopped", BEFORE_ITS_TURN, job_id)
        try:
            interruption = Interruption(self._signals, self._queue.bad_nodes(), note)
            return self._allocation.after_interruption(interruption)
        except HpcrlError as error:
            return Sequel("stopped", f"no job could follow job {job_id}. {error} {AGAIN}", job_id)

    def _record(self, owners: Sequence[Owner], sequel: Sequel) -> list[Owner]:
        """Writes the sequel into each run that is not asked to stop. Returns those that are still live."""
        live = []
        for owner in owners:
            with contextlib.suppress(Superseded):
                owner.record.job_ids = [sequel.job_id] if sequel.job_id else []
                if "stop" in owner.run.requests():
                    owner.set_state("stopped", "stopped by hpcrl stop")
                else:
                    owner.set_state(sequel.state, sequel.reason)
                if owner.record.state in LIVE_STATES:
                    live.append(owner)
                else:
                    self._allocation.on_end(owner.run)
        return live
