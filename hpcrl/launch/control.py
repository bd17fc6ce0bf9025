"""Acting on a run from outside: waiting for it, stopping it, and scaling it."""

import contextlib
import time
from collections.abc import Callable

from hpcrl.config.loading import load
from hpcrl.errors import InputError, RunError
from hpcrl.launch.children import kill_leftovers
from hpcrl.launch.slurm import commands, script
from hpcrl.launch.status import Status, read_status
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir

_POLL_SECONDS = 0.2
_SCHEDULER_SECONDS = 15.0  # the most between two questions to Slurm, which all users share
_PATIENCE_SECONDS = 180.0


def follow(
    run: RunDir, until: Callable[[Status], bool], meanwhile: Callable[[], None] = lambda: None
) -> Status:
    """Reads the record often, but asks Slurm only when its state changes, or ever more seldom."""
    began, due, seen = time.monotonic(), 0.0, None
    while True:
        record, now = run.record(), time.monotonic()
        if now >= due or (record.state, record.epoch) != seen or not record.job_ids:
            due, seen = now + min(1 + (now - began) / 10, _SCHEDULER_SECONDS), (record.state, record.epoch)
            if until(status := read_status(run)):
                return status
        meanwhile()
        time.sleep(_POLL_SECONDS)


def wait(run: RunDir) -> Status:
    status = follow(run, lambda status: status.state not in LIVE_STATES)
    _await_empty_queue(run)
    return status


def stop(run: RunDir) -> Status:
    """Returns once nothing of the run is left. A coordinator that does not answer is killed."""
    if read_status(run).state in LIVE_STATES:
        run.request_stop()
    deadline = time.monotonic() + _PATIENCE_SECONDS + 2 * run.config().coordinator.hang_seconds
    status = follow(
        run,
        lambda status: (
            not _saves_by_itself(run, status) or status.unresponsive or time.monotonic() > deadline
        ),
    )
    record = run.record()
    if record.state in LIVE_STATES:
        owner = run.claim()
        reason = "stopped by hpcrl stop" if status.state in LIVE_STATES else status.reason
        kill_leftovers(record, coordinator=True)
        if record.job_ids and run.identity().launch.slurm:  # an interactive allocation is the user's to end
            commands.cancel(record.job_ids[:1])
        owner.declare("stopped" if status.state in LIVE_STATES else status.state, reason)
    if record.job_ids and commands.has_slurm():
        commands.cancel_named(script.array_name(run))
        _await_empty_queue(run)
    return read_status(run)


def _saves_by_itself(run: RunDir, status: Status) -> bool:
    return status.state == "running" or (status.state == "pending" and run.record().coordinator is not None)


def _await_empty_queue(run: RunDir) -> None:
    if not run.identity().launch.slurm:
        return
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _POLL_SECONDS
    with contextlib.suppress(RunError):  # Slurm cannot be asked from here
        while time.monotonic() < deadline and (record := run.record()).state not in LIVE_STATES:
            if not any(job.is_live for job in commands.jobs(record.job_ids)):
                return
            time.sleep(pause := min(1.5 * pause, 2.0))


def scale(run: RunDir, collectors: int) -> None:
    """Returns once the coordinator has the new plan. Collectors may still have to start or queue."""
    load(run.config().model_dump(), {"collector.count": collectors})
    state = read_status(run).state
    if state not in LIVE_STATES or run.identity().launch.serial:
        raise InputError(
            f"{run.path} is {'serial' if state in LIVE_STATES else state}, so there is nothing to scale. "
            f"Use `hpcrl resume --set collector.count={collectors}`."
        )
    run.request_collectors(collectors)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while state == "running" and run.config().collector.count != collectors:  # a pending run finds it later
        if time.monotonic() > deadline:
            raise RunError("The coordinator has not taken the request yet. See `hpcrl logs RUN coordinator`.")
        time.sleep(_POLL_SECONDS)
        state = run.record().state
