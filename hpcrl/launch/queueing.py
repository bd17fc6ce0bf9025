"""Hands runs to a scheduler, leaving out those that need no job."""

from collections.abc import Sequence

from hpcrl.launch.request import Request
from hpcrl.launch.scheduler import Wish, scheduler_named
from hpcrl.launch.status import Status, read_statuses
from hpcrl.store.record import LIVE_STATES


def submit(platform: str, wishes: Sequence[Wish], *, is_sweep: bool) -> tuple[list[Status], list[str]]:
    """The status of each run, and the job of each that was queued."""
    jobs = scheduler_named(platform).submit(_missing(wishes, is_sweep), is_sweep=is_sweep)
    return read_statuses([request.run for request, _ in wishes]), jobs


def dry_run(platform: str, wishes: Sequence[Wish], *, is_sweep: bool) -> str:
    wanted = _missing(wishes, is_sweep) if is_sweep else wishes
    if not wanted:
        return "# Every run is live or complete, so there is nothing to queue.\n"
    return scheduler_named(platform).dry_run(wanted, is_sweep=is_sweep)


def _missing(wishes: Sequence[Wish], is_sweep: bool) -> list[Wish]:
    """Of a sweep, the runs that are neither live nor done. A single run that is live is an error."""
    known = [request.run for request, _ in wishes if request.run.exists()]
    statuses = {status.run_dir: status for status in read_statuses(known)}

    def is_wanted(request: Request) -> bool:
        status = statuses.get(str(request.run.path))
        busy = status is not None and status.state in LIVE_STATES and is_sweep
        return not busy and not request.is_done(status)

    return [wish for wish in wishes if is_wanted(wish[0])]
