"""Holds the first process of a job that trains several runs, at once or in turn."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hpcrl.core.errors import InputError, Superseded
from hpcrl.core.processes import describe_exit, handling
from hpcrl.core.retry import Retry
from hpcrl.platforms.child_process import THREAD_DEFAULTS, python_module
from hpcrl.platforms.visible_gpus import starting_with, visible_gpus
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.search.supply import TrialSupply
from hpcrl.store.files import names_in
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES, State
from hpcrl.store.rundir import Owner, RunDir
from hpcrl.store.searches import SearchDir, has_identity

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_BEST_SECONDS = 60.0  # between updates of best.py while no run ends
_MAX_CRASHES = 3  # of one run's watchdog
_VISIBLE_SECONDS = 150.0  # within which NFS shows the runs that were written for this job


class Share(NamedTuple):
    """Says which of a packing's runs a job begins with."""

    folder: Path
    name: str  # of the packing
    jobs: int
    number: int | None  # None: a later job, which begins with those that name it, if any


class _Slot(NamedTuple):
    run: RunDir
    process: subprocess.Popen[bytes]


def members(folder: Path, name: str) -> Iterator[tuple[RunDir, Launch]]:
    """Yields the folder's runs that were last started with the packing of that name."""
    for run in (RunDir(folder / one) for one in sorted(names_in(folder))):
        launch = run.identity().launch if has_identity(run) else None
        if launch and launch.packing and launch.packing.name == name:
            yield run, launch


def core_shares(cores: list[int], parts: int) -> list[list[int]]:
    """Divides the cores evenly into runs of neighbours. With too few, parts have to share one."""
    ends = [part * len(cores) // parts for part in range(parts + 1)]
    return [cores[ends[part] : max(ends[part + 1], ends[part] + 1)] for part in range(parts)]


class SharedJob:
    """Starts a watchdog for each of its runs, and in a search takes new trials until none is left.

    Used as it is, it trains in the foreground. A scheduler's subclass arranges what follows an interruption.
    """

    def __init__(self, share: Share, job_id: str = "") -> None:
        self._share, self._job_id = share, job_id
        self._patiently = RunDir(share.folder).patiently
        self._signals: list[signal.Signals] = []
        self._slots: dict[int, _Slot] = {}
        self._crashes: Counter[Path] = Counter()
        self._launch = self._find_launch()
        assert self._launch.packing
        self._packing = self._launch.packing
        self._waiting = self._find_runs()
        self._supply = (
            TrialSupply(SearchDir(share.folder), self._launch, job_id) if self._packing.is_search else None
        )

    def _find_runs(self) -> list[RunDir]:
        found = self._patiently(lambda: list(members(self._share.folder, self._share.name)))
        return [run for run, _ in found if self._is_mine(run)]

    def _find_launch(self) -> Launch:
        for _ in Retry(0.5).attempts(_VISIBLE_SECONDS, longest_pause=5.0):
            if member := self._patiently(lambda: next(members(self._share.folder, self._share.name), None)):
                return member[1]
        raise InputError(
            f"{self._share.folder} has no run for this job. Either its runs have moved to other jobs, or "
            "this node does not see the folder."
        )

    def _is_mine(self, run: RunDir) -> bool:
        """A job may start before its id is written into the runs. Their positions then decide."""
        if not self._patiently(lambda: has_identity(run)):  # such as after a purge; the other runs go on
            return False
        record, packing = self._patiently(run.record), self._patiently(run.identity).launch.packing
        if record.state not in LIVE_STATES or not packing or packing.name != self._share.name:
            return False
        if record.job_ids:
            return record.job_ids[0] == self._job_id
        return packing.position % self._share.jobs == self._share.number

    def _is_time_up(self) -> bool:
        """Says whether the job's time limit is so near that the runs must save and stop."""
        return False

    def _is_ending(self) -> bool:
        """Says whether the scheduler is taking the nodes back, though this process has had no signal."""
        return False

    def _on_start(self) -> None:
        """Is called whenever a run has been started."""

    def serve(self, observer: Callable[[], None] = lambda: None) -> None:
        """Trains until no run is left or a signal comes, and then settles the runs that are still live."""
        passed, updates = 0, Retry(_BEST_SECONDS)
        updates.postpone()
        with handling(self._signals.append, *STOP_SIGNALS):
            while self._slots or not (self._signals or self._is_done):
                if self._is_time_up():
                    self._signals.append(signal.SIGUSR2)
                if self._collect_ended():
                    updates.reset()
                if not self._signals:
                    self._fill_slots()
                for number in self._signals[passed:]:
                    passed += 1
                    for slot in self._slots.values():
                        slot.process.send_signal(number)
                if self._supply and not self._signals and updates.is_due():
                    self._supply.update_best()
                if not self._slots and (self._signals or self._is_done):
                    self._waiting = self._find_runs()  # NFS may have hidden some at first
                observer()
                time.sleep(_POLL_SECONDS)
            self._finish()

    @property
    def _is_done(self) -> bool:
        return not self._waiting and (self._supply is None or self._supply.is_exhausted)

    def _fill_slots(self) -> None:
        for index in [one for one in range(self._packing.runs_at_once) if one not in self._slots]:
            if self._signals or not (run := self._next_run()):
                return
            self._slots[index] = _Slot(run, self._spawn(run, index))
            self._on_start()

    def _next_run(self) -> RunDir | None:
        while self._waiting:
            if self._is_mine(run := self._waiting.pop(0)):  # a command may have stopped or moved it
                return run
        return self._supply.next_run() if self._supply else None

    def _spawn(self, run: RunDir, index: int) -> subprocess.Popen[bytes]:
        parts, environment, cores = self._packing.runs_at_once, THREAD_DEFAULTS | dict(os.environ), []
        if parts > 1:
            cores = core_shares(sorted(os.sched_getaffinity(0)), parts)[index]
            if len(visible_gpus()) > 1:  # a run uses the first that it sees
                with contextlib.suppress(InputError):  # config.json is lost, which fails this run alone
                    environment |= starting_with(index * self._patiently(run.config).learner.ranks)
        return subprocess.Popen(
            python_module("hpcrl.platforms.packed_run", run.path, self._job_id, ",".join(map(str, cores))),
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches it once, through this process
        )

    def _collect_ended(self) -> bool:
        """Frees the slots of the watchdogs that have exited, and returns whether there were any."""
        ended = {index: slot for index, slot in self._slots.items() if slot.process.poll() is not None}
        for index, (run, process) in ended.items():
            del self._slots[index]
            if not self._is_mine(run):
                continue
            self._crashes[run.path] += bool(process.returncode) and not self._signals
            if self._crashes[run.path] >= _MAX_CRASHES:
                ending = describe_exit(process.returncode)
                self._set_state([run], "failed", f"Its watchdog {ending}. See `hpcrl logs RUN job`.")
                continue
            self._waiting.insert(0, run)
            if not self._signals and self._is_ending():
                self._signals.append(signal.SIGUSR2)
        return bool(ended)

    def _finish(self) -> None:
        self._set_state(self._waiting, "stopped", "interrupted before its turn")
        if self._supply:
            self._supply.update_best()

    def _set_state(self, runs: list[RunDir], state: State, reason: str) -> list[Owner]:
        """Claims those of the runs that are still this job's, records the state, and returns their owners."""
        owners = []
        for run in runs:
            with contextlib.suppress(Superseded, InputError):  # a command has taken it over
                generation = self._patiently(run.latest_generation)
                if self._is_mine(run):
                    owners.append(owner := run.claim(after=generation))
                    owner.fence.be_patient()
                    owner.record.job_ids = [self._job_id] if self._job_id else []
                    is_stopped = "stop" in run.requests()
                    owner.set_state(
                        *(("stopped", "stopped by hpcrl stop") if is_stopped else (state, reason))
                    )
        return owners
