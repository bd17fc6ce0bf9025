"""Keeps the coordinator of the run in one slot alive, by starting another if it crashes or hangs."""

import contextlib
import logging
import math
import os
import signal
import subprocess

import msgspec

from hpcrl.core.clock import AwakeClock
from hpcrl.core.processes import describe_exit
from hpcrl.core.restarts import MAX_PAUSE, RestartPolicy
from hpcrl.placement import Share
from hpcrl.platforms.child_process import THREAD_DEFAULTS, python_module
from hpcrl.platforms.job.allocation import Allocation
from hpcrl.platforms.job.queue import RunQueue
from hpcrl.runtime.coordinator.progress_log import note_incident
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir

log = logging.getLogger(__name__)

SITE_FAULT = os.EX_TEMPFAIL  # the exit status of a coordinator that a fault of the site has ended


class Briefing(msgspec.Struct, frozen=True, kw_only=True):
    """What a coordinator's process is told."""

    generation: int  # which the watchdog has claimed for it
    allocation: str  # the class, as "module:name"
    job_id: str
    share: Share
    ticks: int  # the descriptor of a pipe, to which it writes while it works
    has_terminal: bool  # then a callback prints where the command does, and otherwise to the run's job.log


class Watchdog:
    """One run's time in a slot. Call `poll` until it says that this is over."""

    def __init__(
        self, run: RunDir, queue: RunQueue, allocation: Allocation, share: Share, *, has_terminal: bool
    ) -> None:
        self.run = run
        self._queue = queue
        self._allocation = allocation
        self._share = share
        self._has_terminal = has_terminal
        self._limits = run.patiently(run.config).coordinator
        self._is_serial = run.patiently(run.identity).launch.serial
        self._restarts = RestartPolicy(self._limits.max_fruitless_starts)
        self._clock = AwakeClock()
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = -math.inf

    def poll(self, *, is_stopping: bool) -> bool:
        """Returns True once the run has left the slot. Raises Superseded if someone has taken it over."""
        if self._process is None:
            if not is_stopping and self._clock() >= self._start_at:
                self._start()
            return is_stopping
        if self._process.poll() is None:
            self._kill_if_hung(self._process)
            return False
        status, self._process = self._process.returncode, None
        os.close(self._ticks)
        self._owner.fence.check()
        self._owner.record = self.run.patiently(self.run.record)
        if status == 0 or is_stopping or self._owner.record.state not in LIVE_STATES:
            return True
        return not self._plan_restart(status)

    def send_signal(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)

    def abandon(self) -> None:
        """Lets the coordinator know that nobody watches it any more, so that it saves and ends."""
        if self._process:
            os.close(self._ticks)

    def _start(self) -> None:
        self._restarts.note_start()
        self._owner = self._queue.claim(self.run)
        self._ticks, their_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        kind = type(self._allocation)
        briefing = Briefing(
            generation=self._owner.generation,
            allocation=f"{kind.__module__}:{kind.__qualname__}",
            job_id=self._allocation.job_id,
            share=self._share,
            ticks=their_end,
            has_terminal=self._has_terminal,
        )
        module, text = "hpcrl.platforms.job.coordinator_process", msgspec.json.encode(briefing).decode()
        # The child inherits the mask, so a signal waits until it has installed its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                python_module(module, self.run.path, text),
                env=THREAD_DEFAULTS | dict(os.environ),
                stdin=subprocess.DEVNULL,
                pass_fds=[their_end],
                start_new_session=True,  # Ctrl-C reaches it once, through the job's process
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(their_end)
        self._deadline = self._clock() + self._limits.start_seconds

    def _kill_if_hung(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(BlockingIOError):
            if os.read(self._ticks, 1 << 16):
                self._deadline = self._clock() + 2 * self._limits.hang_seconds
        # A serial run does not tick while it computes, however long that rightly takes.
        if self._clock() > self._deadline and not self._is_serial:
            log.warning("The coordinator of %s hangs.", self.run.path)
            process.kill()
            self._deadline = math.inf

    def _plan_restart(self, status: int) -> bool:
        """Returns whether another coordinator follows one that has exited so. If not, the run has failed."""
        owner = self._owner
        if status == SITE_FAULT:
            self._restarts.forgive()
            self._start_at = self._clock() + MAX_PAUSE
            return True
        ending = f"The coordinator {describe_exit(status)}"
        is_stuck = owner.record.main.fruitless_starts > 0 or owner.record.generation != owner.generation
        self._restarts.note_exit(failed=is_stuck)
        if self._restarts.is_exhausted:
            advice = "Its messages are above." if self._has_terminal else "See `hpcrl logs RUN job`."
            owner.set_state("failed", f"{ending}, {self._restarts.limit} times in a row. {advice}")
            return False
        note_incident(owner.record, f"{ending}. Starting another.")
        owner.save_record()
        return True
