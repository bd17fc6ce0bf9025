"""This module holds the functions that wait for, stop and scale a run from outside it."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcrl.config.loading import load
from hpcrl.core.errors import HpcrlError, InputError, RunError, SiteError, Superseded
from hpcrl.core.retry import Retry
from hpcrl.platforms.child_process import kill_leftovers
from hpcrl.platforms.run_status import Schedulers, Status, read_status, read_statuses
from hpcrl.platforms.scheduler import Scheduler, scheduler_of
from hpcrl.platforms.search_status import has_jobs, shared_jobs
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_QUIET_SECONDS = 15.0  # for which a command waits without saying why
_SCHEDULER_SECONDS = 10.0  # between queries while no run changes, as all users share Slurm
_PATIENCE_SECONDS = 180.0


def follow(runs: Sequence[RunDir], seconds: float = _POLL_SECONDS) -> Iterator[list[Status]]:
    """Yields the runs' statuses forever, pausing for `seconds` between readings (longer for many runs)."""
    schedulers = Schedulers(_SCHEDULER_SECONDS)
    while True:
        yield read_statuses(runs, schedulers)
        time.sleep(max(seconds, len(runs) / 100))


def have_ended(statuses: Sequence[Status]) -> bool:
    return all(status.state not in LIVE_STATES for status in statuses)


def follow_folder(path: Path, seconds: float = _POLL_SECONDS) -> Iterator[list[Status]]:
    """Like `follow`, but for the runs at or below `path`, and only until they have ended.

    A search has ended once no job is left to start another trial.
    """
    runs, schedulers, pause = RunDir.find_all(path), Schedulers(_SCHEDULER_SECONDS), seconds
    searches = [] if RunDir(path).exists() else SearchDir.of(runs)
    while True:
        yield (statuses := read_statuses(runs, schedulers))
        goes_on = not have_ended(statuses) or any(map(has_jobs, searches))
        before, runs = runs, RunDir.find_all(path) if searches else runs
        if not goes_on and len(runs) == len(before):
            return
        pause = min(2 * pause, _SCHEDULER_SECONDS) if have_ended(statuses) else seconds
        time.sleep(max(pause, len(runs) / 100))


def wait(path: Path, seconds: float = math.inf) -> list[Status]:
    """Waits until the runs have ended and their jobs have left the queue, and returns their statuses.

    Raises TimeoutError if a run is still live after `seconds`.
    """
    deadline, search = time.monotonic() + seconds, SearchDir(path)
    for statuses in follow_folder(path):
        live = next((status for status in statuses if status.state in LIVE_STATES), None)
        if time.monotonic() > deadline and (live or (search.exists() and has_jobs(search))):
            what = f"{live.run_dir} is still {live.state}" if live else f"{path} still waits for a job"
            raise TimeoutError(f"{what} after {seconds:g} s.")
    _await_empty_queue([RunDir(Path(status.run_dir)) for status in statuses])
    if search.exists():
        refresh_best(search)
    return statuses


def refresh_best(search: SearchDir) -> None:
    """Updates best.py, which the search's jobs do not if they were killed, or if a run was resumed alone."""
    from hpcrl.search.best_config import update_best

    with contextlib.suppress(OSError, SiteError):  # such as in someone else's folder
        update_best(search)


def stop_all(path: Path) -> list[Status]:
    """Stops a run, a sweep or a search, as `stop` does."""
    if not (search := SearchDir(path)).exists():
        stopped: list[Path] = []
        # The command that starts a sweep may still be writing its runs.
        while (paths := [run.path for run in RunDir.open_all(path)]) != stopped:
            statuses, stopped = stop(list(map(RunDir, paths))), paths
        return statuses
    search.request_stop()
    stop(search.runs())
    end_jobs(search)
    stop(runs := search.runs())  # one may have been created meanwhile
    refresh_best(search)
    return read_statuses(runs)


def end_jobs(search: SearchDir) -> None:
    """Ends the jobs that would start the search's next trials, and waits a limited time for that."""
    runs = search.runs()
    if runs and all(run.original() for run in runs):
        return
    if has_jobs(search):
        search.request_stop()
        jobs = _own_shared_jobs(runs, of_search=True)
        if not (jobs or search.has_foreground):
            return
        for scheduler, launch in jobs:
            scheduler.cancel_shared(launch)
        for _ in Retry(_POLL_SECONDS).attempts(_PATIENCE_SECONDS, longest_pause=2.0):
            if not has_jobs(search):
                return


def await_ending_jobs(runs: Sequence[RunDir]) -> None:
    """Waits a limited time while a run seems live only because its job has not quite left the queue."""
    for _ in Retry(_POLL_SECONDS).attempts(_PATIENCE_SECONDS, longest_pause=2.0):
        if not any(status.job_is_ending for status in read_statuses(runs)):
            return


def stop(runs: Sequence[RunDir]) -> list[Status]:
    """Asks the runs to save and stop, and returns their statuses once their processes and jobs are gone.

    A coordinator that does not answer is killed.
    """
    for run in runs:
        with contextlib.suppress(OSError):  # also in an ended run, which a `resume` may be starting
            run.request_stop()
    live = [run for run in runs if run.record().state in LIVE_STATES]
    for run in live:
        run.request_stop()
        _send_request(run, "stop", "yes")
    hang = max((run.config().coordinator.hang_seconds for run in live), default=0)
    deadline = time.monotonic() + _PATIENCE_SECONDS + 2 * hang
    for statuses in follow(live):
        saving = [run for run, status in zip(live, statuses, strict=True) if _saves_by_itself(run, status)]
        for run, status in zip(live, statuses, strict=True):
            if run not in saving or time.monotonic() > deadline:
                _kill(run, status)
        if not saving or time.monotonic() > deadline:
            break
    for scheduler, its_runs in Schedulers().of(runs):
        for run in its_runs:
            scheduler.clean_up(run)
    for scheduler, launch in _idle_shared_jobs(runs):
        scheduler.cancel_shared(launch)
    _await_empty_queue(runs)
    return read_statuses(runs)


def _idle_shared_jobs(runs: Sequence[RunDir]) -> list[tuple[Scheduler, Launch]]:
    """Returns the shared jobs of a sweep's runs, unless another of its runs still needs them."""
    if not (jobs := _own_shared_jobs(runs, of_search=False)):
        return []
    folders = dict.fromkeys(run.path.parent for run in runs)
    live = [run for folder in folders for run in RunDir.within(folder) if run.record().state in LIVE_STATES]
    needed = {launch.packing and launch.packing.name for _, launch in shared_jobs(live, of_search=False)}
    return [one for one in jobs if one[1].packing and one[1].packing.name not in needed]


def _own_shared_jobs(runs: Sequence[RunDir], *, of_search: bool) -> list[tuple[Scheduler, Launch]]:
    """Like `shared_jobs`, but the scheduler must confirm jobs whose runs do not record their folder."""
    own = []
    for scheduler, launch in shared_jobs(runs, of_search=of_search):
        with contextlib.suppress(RunError):
            if launch.folder or not scheduler.shared_serves_another(launch, runs[0].path.parent):
                own.append((scheduler, launch))
    return own


def _send_request(run: RunDir, request: str, text: str) -> None:
    """Forwards a request through the scheduler, as the coordinator may not see this run directory."""
    if scheduler := scheduler_of(run):
        scheduler.send_request(run, request, text)


def _saves_by_itself(run: RunDir, status: Status) -> bool:
    """Returns whether the run has a responsive coordinator, which will act on the stop request."""
    may_be_saving = status.job_is_ending and run.record().state == "running"
    return (status.state == "running" or may_be_saving) and not status.unresponsive


def _kill(run: RunDir, status: Status) -> None:
    """Kills the processes and jobs of a run whose record says it is live, and records its final state."""
    try:
        _take_over_and_kill(run, status)
    except (Superseded, InputError):  # its job has claimed it just now, to start it
        _take_over_and_kill(run, status)


def _take_over_and_kill(run: RunDir, status: Status) -> None:
    if (record := run.record()).state in LIVE_STATES:
        owner = run.claim()
        kill_leftovers(run, record, coordinator=True)
        if scheduler := scheduler_of(run):
            scheduler.cancel(run, record)
        if status.state in LIVE_STATES:
            owner.set_state("stopped", "stopped by hpcrl stop")
        else:
            owner.set_state(status.state, status.reason)


def _await_empty_queue(runs: Sequence[RunDir]) -> None:
    """Waits up to `_PATIENCE_SECONDS` for the jobs of ended runs to leave the scheduler's queue."""
    schedulers, explain_at = Schedulers(), time.monotonic() + _QUIET_SECONDS
    with contextlib.suppress(HpcrlError):  # the scheduler cannot be asked from here
        for _ in Retry(_POLL_SECONDS).attempts(_PATIENCE_SECONDS, longest_pause=2.0):
            ended = [run for run in runs if run.record().state not in LIVE_STATES]
            with contextlib.suppress(SiteError):
                own = (scheduler.holds_any(its_runs) for scheduler, its_runs in schedulers.of(ended))
                shared = (scheduler.holds_shared(launch) for scheduler, launch in _idle_shared_jobs(ended))
                if not (any(own) or any(shared)):
                    return
            if time.monotonic() > explain_at:
                log.warning("The run has ended. Waiting for the scheduler to release its job.")
                explain_at = math.inf


def scale(run: RunDir, collectors: int) -> None:
    """Sets the number of collectors of a live run, and waits until the coordinator has the new plan.

    New collectors may still have to queue or start.
    """
    if not run.config().collectors:
        source = "learner.envs" if run.config().learner.envs else "a dataset"
        raise InputError(f"{run.path} learns from {source}, so it has no collectors to scale.")
    load(run.config().model_dump(), {"collector.count": collectors})  # only to validate the count
    state = read_status(run).state
    if state not in LIVE_STATES or run.identity().launch.serial:
        raise InputError(
            f"{run.path} is {'serial' if state in LIVE_STATES else state}, so there is nothing to scale. "
            f"Use `hpcrl resume --set collector.count={collectors}`."
        )
    run.request_collectors(collectors)
    _send_request(run, "collectors", str(collectors))
    deadline, statuses = time.monotonic() + _PATIENCE_SECONDS, follow([run])
    while state == "running" and run.config().collector.count != collectors:  # a pending run finds it later
        if time.monotonic() > deadline:
            raise RunError("The coordinator has not taken the request yet. See `hpcrl logs RUN coordinator`.")
        state = next(statuses)[0].state
