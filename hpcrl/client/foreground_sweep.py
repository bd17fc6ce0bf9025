"""This module trains a sweep's runs one after another, on this machine or in the current allocation."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from hpcrl.client import foreground
from hpcrl.client.foreground import How, Start
from hpcrl.client.request import Request
from hpcrl.core.errors import Superseded
from hpcrl.core.processes import this_process
from hpcrl.platforms.run_status import Status, read_status, read_statuses
from hpcrl.platforms.scheduler import AGAIN
from hpcrl.runtime.coordinator.run_outcome import Observer
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner

# Returns the observer of one run's training, for as long as that lasts.
Watch = Callable[[Request], contextlib.AbstractContextManager[Observer]]


def unwatched(_: Request) -> contextlib.AbstractContextManager[Observer]:
    return contextlib.nullcontext(lambda _: None)


def run(sweep: Sequence[tuple[Request, How]], watch: Watch = unwatched) -> list[Status]:
    """Trains the runs that are neither live nor done, and returns the status of every run.

    A run that fails, or that `hpcrl stop` ends, gives way to the next. A signal or the end of the allocation
    ends the sweep.
    """
    waiting = _queue(sweep)
    try:
        while waiting:
            start, owner = waiting.pop(0)
            if not _begin(owner):
                continue
            with watch(start.request) as observer:
                foreground.train(start, owner, observer)
            if (
                read_status(owner.run).state not in ("completed", "failed")
                and "stop" not in owner.run.requests()
            ):
                break
    finally:
        for _, owner in waiting:
            with contextlib.suppress(Superseded):
                owner.set_state("stopped", f"its sweep ended before its turn. {AGAIN}")
    return read_statuses([request.run for request, _ in sweep])


def _queue(sweep: Sequence[tuple[Request, How]]) -> list[tuple[Start, Owner]]:
    """Checks all runs, and then writes their directories, so that later edits of the code reach none."""
    existing = [request.run for request, _ in sweep if request.run.exists()]
    statuses = {status.run_dir: status for status in read_statuses(existing)}

    def is_wanted(request: Request) -> bool:
        status = statuses.get(str(request.run.path))
        if status and status.state in LIVE_STATES:
            return foreground.requeued(request.run.path) is not None
        return not request.is_done(status)

    sweep = [(replace(request, shared=sweep[0][0].shared), how) for request, how in sweep]
    wanted = [(request, how._replace(in_sweep=True)) for request, how in sweep if is_wanted(request)]
    queued = []
    with contextlib.ExitStack() as stack:
        starts = [stack.enter_context(foreground.checked(request, how)) for request, how in wanted]
        for start in starts:
            with start.claimed("waiting for its turn in the sweep") as owner:
                owner.record.queued_in = this_process("sweep", "sweep")
            queued.append((start, owner))
    return queued


def _begin(owner: Owner) -> bool:
    """Makes this process the coordinator of a waiting run. Returns False if a command has taken it over."""
    try:
        if "stop" in owner.run.requests():
            owner.set_state("stopped", "stopped by hpcrl stop")
            return False
        owner.record.queued_in, owner.record.reason = None, "starting"
        owner.record.roles.append(this_process("coordinator", "coordinator"))
        owner.start_clock()
        owner.save_record()
    except Superseded:
        return False
    return True
