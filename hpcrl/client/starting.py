"""Holds `start` and `resume`, through which every run, sweep and search goes to its job."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hpcrl.client import control, foreground, searching, sweep
from hpcrl.client.repeating import present_packages
from hpcrl.client.request import Request
from hpcrl.client.searching import SearchStart
from hpcrl.client.sources import Given
from hpcrl.client.sweep_folders import default_folder
from hpcrl.client.where import Where
from hpcrl.compat.loading import load_any
from hpcrl.core.errors import InputError
from hpcrl.core.user_code import restoring_env_ids
from hpcrl.platforms.job.job import JobObserver, unobserved
from hpcrl.platforms.run_status import Status, read_statuses
from hpcrl.platforms.scheduler import scheduler_named
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.slurm import commands
from hpcrl.results.output import printable
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RUNS, RunDir
from hpcrl.store.searches import SearchDir

Kind = Literal["run", "sweep", "search"]


class Started(NamedTuple):
    """What a start has done."""

    kind: Kind
    path: Path  # of the run, or the folder of the runs
    statuses: list[Status]
    job_ids: list[str] | None = None  # of each run that was queued. None: the start was in the foreground
    script: str | None = None  # of a dry run, which does nothing else
    starts_trials: bool = False


def start(
    sources: Sequence[Given],
    where: Where,
    *,
    kind: Kind = "run",
    run_dir: Path | None = None,
    overrides: Mapping[str, Any],
    axes: sweep.Axes | None = None,
    check: bool,
    observer: JobObserver = unobserved,
) -> Started:
    """Queues the configs' runs, or trains them to their end. Runs that exist already are continued.

    A sweep has a run for each config and each combination of the values in `axes`. A source that is a run
    directory, or a sweep's folder, is repeated.
    """
    profile = load_profile()
    swept = _runs_of_repeated_sweep(sources, run_dir, axes) if kind != "search" else []
    kind = "sweep" if swept else kind
    with restoring_env_ids():
        if _may_be_requeued(where):
            path = run_dir or _default_path(sources, kind, overrides)
            if foreground.train_requeued(path, observer):
                return Started(kind, path, read_statuses(RunDir.open_all(path)))
        if kind == "search":
            with searching.starting(sources[0], run_dir, overrides, profile, where, check=check) as search:
                return _carry_out(search.requests, kind, where, observer, search)
        options = where.options(profile)
        if swept and run_dir:
            requests = sweep.repeats(swept, run_dir, overrides, profile, check=check)
        elif kind == "sweep":
            requests = sweep.requests(sources, run_dir, overrides, axes or {}, profile, check=check)
        else:
            requests = [Request.from_config(sources[0], run_dir, overrides, profile, check=check)]
        requests = [
            replace(request, slurm=options, runs_per_job=where.runs_per_job or 1) for request in requests
        ]
        _warn_of_repeats(requests, where)
        return _carry_out(requests, kind, where, observer)


def _runs_of_repeated_sweep(
    sources: Sequence[Given], run_dir: Path | None, axes: sweep.Axes | None
) -> list[RunDir]:
    """Returns the runs of the source if it is a sweep's folder. Refuses a folder that cannot be repeated."""
    for folder in [source for source in sources if isinstance(source, Path) and source.is_dir()]:
        if SearchDir(folder).exists():
            raise InputError(
                f"{folder} is a search, whose choices cannot be repeated. Name one of its trials' runs, or "
                f"{folder / 'best.py'}."
            )
        runs = RunDir.within(folder)
        known = {RunDir(path).path for path in (folder, run_dir or folder)}  # the repeats may be inside
        if deeper := [run for run in RunDir.below(folder) if run.path.parent not in known]:
            raise InputError(
                f"{folder} is not one sweep, as it has runs in further folders, such as {deeper[0].path}. "
                "Repeat each sweep or run by itself."
            )
        if not (runs or RunDir(folder).exists()):
            raise InputError(f"{folder} is a folder without runs. Name a config file, a run or a sweep.")
        if not run_dir:
            raise InputError(
                f"To repeat {folder}, give a new --run-dir. To continue it, use `hpcrl resume` instead."
            )
        if runs and (axes or sources[1:]):
            raise InputError(
                f"{folder} is a sweep, which is repeated by itself and with its own seeds and values. To "
                f"choose others, name one of its runs, such as {runs[0].path}."
            )
        if runs:
            return runs
    return []


def _warn_of_repeats(requests: Sequence[Request], where: Where) -> None:
    """Says why the repeats among the requests may not give what their originals did."""
    originals = {request.original.run.path: request.original for request in requests if request.original}
    if not originals:
        return
    if where.serial and len({request.cwd for request in requests}) > 1:
        raise InputError(
            "These runs were started in different folders, and --serial trains in one. Leave it out, or "
            "repeat them one by one."
        )
    present = present_packages(requests[0].site, where)
    for original in originals.values():
        for text in original.warnings(where, present):
            requests[0].shared.warn(printable(text))


def _may_be_requeued(where: Where) -> bool:
    """Returns whether this may be the command of a user's job script, which a requeue has started again."""
    return not (where.platform or where.needs_job) and commands.own_restarts() > 0


def _default_path(sources: Sequence[Given], kind: Kind, overrides: Mapping[str, Any]) -> Path:
    names = [load_any(source, overrides).name for source in sources]
    if kind == "sweep":
        return default_folder(names)
    return searching.default_folder(names[0]) if kind == "search" else RUNS / names[0]


def resume(
    path: Path,
    where: Where,
    *,
    overrides: Mapping[str, Any],
    check: bool,
    observer: JobObserver = unobserved,
    began: float | None = None,
) -> Started:
    """Continues a run, a sweep or a search as it was last started, except in what `where` says.

    An `hpcrl stop` after the Unix time `began` is meant for this start.
    """
    began, profile = began or time.time(), load_profile()
    with restoring_env_ids():
        folder = SearchDir(path)
        kind: Kind = "search" if folder.exists() else "sweep" if RunDir.within(path) else "run"
        if _may_be_requeued(where) and foreground.train_requeued(path, observer):
            return Started(kind, path, read_statuses(RunDir.open_all(path)))
        if kind == "search":
            search = searching.resuming(folder, overrides, profile, where, check=check)
            return _carry_out(search.requests, kind, search.where, observer, search)
        runs = RunDir.open_all(path)
        read_statuses(runs)  # updates the local copy of a run that is on Kubernetes
        launches = [run.identity().launch for run in runs]
        where, requests = replace(where.after(launches), keeps_ways=not where.local), []
        if not (where.platform or where.local or commands.own_job_id()):
            _refuse_after_allocation(runs)
        for run, launch in zip(runs, launches, strict=True):
            request = Request.from_run(run, overrides, profile, check=check)
            request.began, request.slurm = began, where.options(profile, launch.slurm)
            request.runs_per_job = where.runs_per_job or launch.runs_per_job
            requests.append(request)
        return _carry_out(requests, kind, where, observer)


def _refuse_after_allocation(runs: Sequence[RunDir]) -> None:
    if any(run.record().job_ids for run in runs):
        raise InputError(
            "The run was last in an interactive allocation. Give --partition, or --local to train here."
        )


def _carry_out(
    requests: Sequence[Request],
    kind: Kind,
    where: Where,
    observer: JobObserver,
    search: SearchStart | None = None,
) -> Started:
    """Gives a job to each of the runs that needs one."""
    is_sweep = kind != "run"
    path = search.search.path if search else requests[0].run.path.parent if is_sweep else requests[0].run.path
    wanted = list(requests) if where.dry_run and not is_sweep else _lacking_a_job(requests, is_sweep=is_sweep)
    if where.platform and where.dry_run:
        script = "# Every run is live or complete, so there is nothing to queue.\n"
        if wanted:
            script = scheduler_named(where.platform).dry_run(wanted, is_sweep=is_sweep)
        return Started(kind, path, [], script=script)
    writing = search.written() if search else contextlib.nullcontext()
    job_ids: list[str] | None = [] if where.platform else None
    if wanted and where.platform:
        scheduler = scheduler_named(where.platform)
        with writing:
            job_ids = scheduler.submit(wanted, is_sweep=is_sweep)
        if stopped := [request.run for request in wanted if "stop" in request.run.requests()]:
            control.stop(stopped)  # that came while they were checked
    elif wanted:
        foreground.train(wanted, where, writing, observer, is_sweep=is_sweep)
    runs = search.search.runs() if search else [request.run for request in requests]
    return Started(kind, path, read_statuses(runs), job_ids, None, any(run.starts_trials for run in wanted))


def _lacking_a_job(requests: Sequence[Request], *, is_sweep: bool) -> list[Request]:
    """Returns the runs that are neither live nor done. Outside a sweep, a live run is an error."""
    existing = [request.run for request in requests if request.run.exists()]
    statuses = {status.run_dir: status for status in read_statuses(existing)}

    def lacks_job(request: Request) -> bool:
        status = statuses.get(str(request.run.path))
        if is_sweep and status and status.state in LIVE_STATES and not status.unresponsive:
            return False
        return not request.is_done(status)

    return list(filter(lacks_job, (replace(request, shared=requests[0].shared) for request in requests)))
