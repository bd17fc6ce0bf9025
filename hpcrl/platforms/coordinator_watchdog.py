"""Holds the base class for the first process of a run's job, which keeps a coordinator alive."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from abc import ABC, abstractmethod

from hpcrl.core.clock import AwakeClock
from hpcrl.core.errors import Superseded
from hpcrl.core.processes import describe_exit
from hpcrl.core.restarts import MAX_PAUSE, RestartPolicy
from hpcrl.roles.coordinator_main import coordinate
from hpcrl.runtime.coordinator.launcher import Launcher
from hpcrl.runtime.coordinator.progress_log import note_incident
from hpcrl.runtime.coordinator.run_outcome import Observer
from hpcrl.store.record import Record
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger(__name__)

_SITE_FAULT = os.EX_TEMPFAIL  # the exit status of a coordinator that a fault of the site has ended


class CoordinatorWatchdog(ABC):
    """A parent process that runs the coordinator, and restarts it if it crashes or hangs."""

    def __init__(self, run: RunDir, job_id: str, observer: Observer = lambda _: None) -> None:
        self._run, self._job_id, self._observer = run, job_id, observer
        self._launch = run.patiently(run.identity).launch
        self._limits = run.patiently(run.config).coordinator
        self._signals: list[signal.Signals] = []
        # Forking is safe, as this process has neither threads nor sockets.
        self._context = multiprocessing.get_context("fork")
        self._ticks = self._context.RawValue("q", 0)

    @abstractmethod
    def _launcher(self) -> Launcher:
        """Creates the platform's launcher. This is called in the coordinator's process."""

    def _is_time_up(self) -> bool:
        """Says whether the job's time limit is so near that the run must save and stop."""
        return False

    def _supervise(self) -> Owner:
        """Starts coordinators, each in a new generation, until the run ends or is interrupted."""
        restarts = RestartPolicy(self._limits.max_fruitless_starts)
        while True:
            restarts.note_start()
            owner = self._run.patiently(self._run.claim)
            owner.fence.be_patient()
            owner.record.job_ids = [self._job_id] if self._job_id else []
            child = self._context.Process(target=self._coordinate, args=(owner,))
            child.start()
            self._watch(child)
            owner.fence.check()
            owner.record = self._run.patiently(self._run.record)
            if child.exitcode == 0 or self._signals:
                return owner
            if child.exitcode == _SITE_FAULT:
                restarts.forgive()
                time.sleep(MAX_PAUSE)
                continue
            ending = f"The coordinator {describe_exit(child.exitcode or 0)}"
            is_stuck = owner.record.main.fruitless_starts > 0 or owner.record.generation != owner.generation
            restarts.note_exit(failed=is_stuck)
            if restarts.is_exhausted:
                owner.set_state(
                    "failed", f"{ending}, {restarts.limit} times in a row. See `hpcrl logs RUN job`."
                )
                return owner
            note_incident(owner.record, f"{ending}. Starting another.")
            owner.save_record()

    def _coordinate(self, owner: Owner) -> None:
        def observe(record: Record) -> None:
            self._ticks.value += 1
            self._observer(record)

        try:
            outcome = coordinate(owner, self._run.patiently(self._launcher), observe, self._signals)
        except Superseded:
            sys.exit(1)  # the parent finds that out from its own fence
        sys.exit(_SITE_FAULT if outcome.cause == "site" else 0)

    def _watch(self, child: multiprocessing.process.BaseProcess) -> None:
        """Waits for the coordinator to exit, forwards signals to it, and kills it if it hangs."""
        clock, passed = AwakeClock(), 0
        ticks, deadline = self._ticks.value, self._limits.start_seconds
        while child.exitcode is None and child.pid:
            if self._is_time_up():
                self._signals.append(signal.SIGUSR2)
            for number in self._signals[passed:]:
                passed += 1
                if number != signal.SIGINT or not sys.stdin.isatty():  # a terminal sends it to both
                    os.kill(child.pid, number)
            if self._ticks.value != ticks:
                ticks, deadline = self._ticks.value, clock() + 2 * self._limits.hang_seconds
            elif clock() > deadline:
                log.warning("The coordinator hangs.")
                child.kill()
            child.join(0.05)
