"""This module holds the functions that hand runs to a scheduler, leaving out those that need no job."""

from collections.abc import Sequence
from dataclasses import replace

from hpcrl.client import control
from hpcrl.client.request import Request
from hpcrl.platforms.run_status import Status, read_statuses
from hpcrl.platforms.scheduler import scheduler_named
from hpcrl.store.record import LIVE_STATES


def submit(platform: str, requests: Sequence[Request], *, is_sweep: bool) -> tuple[list[Status], list[str]]:
    """Queues the runs that need a job. Returns every run's status and the job id of each queued run."""
    wanted = _missing(requests, is_sweep)
    jobs = scheduler_named(platform).submit(wanted, is_sweep=is_sweep)
    if stopped := [one.run for one in wanted if "stop" in one.run.requests()]:  # while they were checked
        control.stop(stopped)
    return read_statuses([request.run for request in requests]), jobs


def dry_run(platform: str, requests: Sequence[Request], *, is_sweep: bool) -> str:
    """Returns the script or manifests that `submit` would hand to the scheduler."""
    if not (wanted := _missing(requests, is_sweep) if is_sweep else requests):
        return "# Every run is live or complete, so there is nothing to queue.\n"
    return scheduler_named(platform).dry_run(wanted, is_sweep=is_sweep)


def _missing(requests: Sequence[Request], is_sweep: bool) -> list[Request]:
    """Returns the runs that are neither live nor done. Outside a sweep, a live run is an error."""
    statuses = {one.run_dir: one for one in read_statuses([one.run for one in requests if one.run.exists()])}

    def is_wanted(request: Request) -> bool:
        status = statuses.get(str(request.run.path))
        busy = status is not None and status.state in LIVE_STATES and is_sweep
        return not busy and not request.is_done(status)

    return list(filter(is_wanted, (replace(request, shared=requests[0].shared) for request in requests)))
