"""Makes this process the first process of a job: on this machine, on a list of hosts, or in a Slurm job."""

import contextlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
from msgspec.structs import replace

from hpcrl.client.request import Request
from hpcrl.client.where import Where
from hpcrl.config.loading import on_one_rank
from hpcrl.core.errors import InputError, RunDirGone, Superseded
from hpcrl.core.installation import has_torch, missing
from hpcrl.core.processes import this_command
from hpcrl.placement import Plan, transform
from hpcrl.platforms import mpi_library, packing
from hpcrl.platforms.job.job import Job, JobObserver
from hpcrl.platforms.job.queue import Assignment, RunQueue
from hpcrl.platforms.local.allocation import ThisMachine
from hpcrl.platforms.local.capacity import runs_that_fit
from hpcrl.platforms.local.launcher import LocalLauncher
from hpcrl.platforms.local.serial_job import SerialJob
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.slurm import calls, commands, job_builders, scripts
from hpcrl.platforms.slurm.allocation import SlurmAllocation
from hpcrl.platforms.slurm.sbatch_options import slurm_options
from hpcrl.store.identity import Launch, Packing, Sizes, SlurmOptions
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir


def train(
    requests: Sequence[Request],
    where: Where,
    writing: AbstractContextManager[None],
    observer: JobObserver,
    *,
    is_sweep: bool,
) -> None:
    """Checks all runs, writes them in the context `writing`, and trains them until they end.

    All are written first, so that later edits of the code reach none. If bad input ends a single run, this
    raises InputError.
    """
    ways = [_way(request, where) for request in requests]
    if any(way.serial for way in ways) and not has_torch():
        raise missing("A serial run", "torch")
    job_id = None if any(way.serial or way.hosts for way in ways) else commands.own_job_id()
    with contextlib.ExitStack() as training:
        with writing, contextlib.ExitStack() as claims:
            checks = [claims.enter_context(request.checked()) for request in requests]
            with calls.asking_once():
                launches = _launches(requests, [sizes for _, sizes in checks], where, job_id, is_sweep)
            for request, (code, _), launch in zip(requests, checks, launches, strict=True):
                reason = "starting, or waiting for its turn" if is_sweep else "starting"
                owner = claims.enter_context(request.claimed(code, launch, reason))
                owner.record.job_ids, owner.record.command = [job_id] if job_id else [], this_command()
                owner.save_record()
            training.enter_context(_showing_search(requests[0].run, launches[0]))
        _serve(requests[0].run, job_id, observer, post_mortem=where.post_mortem)


def _way(request: Request, where: Where) -> Launch | Where:
    """Returns what says whether the run is serial, and which hosts it has."""
    return request.run.identity().launch if where.keeps_ways else where


def train_requeued(path: Path, observer: JobObserver) -> bool:
    """Goes on with the runs at `path` that this batch job had before a requeue. Returns whether it had any.

    They keep their frozen config and code.
    """
    job_id = commands.own_job_id()
    if not (job_id and commands.is_batch_job()):
        return False
    for run in [RunDir(path)] if RunDir(path).exists() else RunDir.within(path):
        if (record := run.record()).state in LIVE_STATES and record.job_ids[:1] == [job_id]:
            with _showing_search(run, run.identity().launch):
                _serve(run, job_id, observer)
            return True
    return False


def _showing_search(run: RunDir, launch: Launch) -> AbstractContextManager[None]:
    """Lets other commands see that this one starts a search's trials."""
    is_search = launch.packing and launch.packing.is_search
    return SearchDir(run.path.parent).in_foreground() if is_search else contextlib.nullcontext()


def _serve(first: RunDir, job_id: str | None, observer: JobObserver, *, post_mortem: bool = False) -> None:
    launch = replace(first.identity().launch, folder=None)
    assignment = Assignment.of(first, launch)
    queue = RunQueue(assignment, launch, job_id or "")
    is_serial = all(run.identity().launch.serial for run in queue.waiting)
    if launch.serial and is_serial and queue.slots == 1 and not queue.supply:
        job: Job = SerialJob(queue, post_mortem=post_mortem)
    else:
        allocation = SlurmAllocation(job_id, assignment, launch) if job_id else ThisMachine()
        job = Job(queue, allocation, has_terminal=not queue.supply)
    # A serial run has no roles of its own, which would change to the folder at which its paths begin.
    with contextlib.chdir(launch.cwd if launch.serial and os.access(launch.cwd, os.X_OK) else Path.cwd()):
        job.serve(observer)
    if launch.packing:
        for error in job.errors.values():  # one run may be stopped, moved or deleted on purpose
            if not isinstance(error, Superseded) or not assignment.path.exists():
                raise error
        return
    _raise_for_single_run(first, job)


def _raise_for_single_run(run: RunDir, job: Job) -> None:
    error = job.errors.get(run.path)
    if error and (isinstance(error, RunDirGone) or "stop" not in run.requests()):
        raise error
    if (record := run.record()).state == "failed" and record.bad_input:
        raise InputError(record.reason)


def _launches(
    requests: Sequence[Request], sizes: Sequence[Sizes], where: Where, job_id: str | None, is_sweep: bool
) -> list[Launch]:
    """Returns each run's launch. Raises InputError if one cannot train here."""
    launches, fitting = [], []
    for request, size in zip(requests, sizes, strict=True):
        launches.append(launch := _launch(request, size, where, job_id))
        plan = calls.until_answered(lambda: _plan(request, launch, job_id))  # noqa: B023
        if plan.platform == "local" and size.replay > (memory := psutil.virtual_memory().total):
            raise InputError(
                f"A full replay needs about {size.replay / 2**30:,.1f} GiB, but this machine has "
                f"{memory / 2**30:,.1f} GiB. Lower algo.replay_capacity."
            )
        if is_sweep:
            fitting.append(runs_that_fit(request.config, plan, size))
    if not is_sweep:
        return launches
    place = _packing(requests, launches, where, min(fitting))
    return [replace(launch, packing=place) for launch in launches]


def _packing(requests: Sequence[Request], launches: Sequence[Launch], where: Where, fitting: int) -> Packing:
    """Returns how the runs share this job, which has room for `fitting` of them."""
    first = requests[0]
    if first.starts_trials and first.config.tune:
        slots = first.config.tune.runs_at_once
    else:
        slots = where.parallel or (1 if where.serial or where.hosts else fitting)
    slots = min(slots, len(requests))
    if slots > 1 and where.hosts:
        raise InputError("The roles of --hosts are started by hand, so runs train in turn. Drop --parallel.")
    for request in requests if slots > 1 and not where.serial else ():
        packing.require_free_ports(request.config)
    place = Packing(
        name=packing.new_name(first.config),
        runs_at_once=slots,
        is_search=first.starts_trials,
        limit=where.parallel,
    )
    if not launches[0].outlives_job:
        return place
    try:
        jobs = [  # for a successor
            job_builders.main_job(request.run, request.config, replace(launch, packing=place))
            for request, launch in zip(requests, launches, strict=True)
        ]
    except InputError:  # the user's own job may hold more than hpcrl would ask for, and can be requeued
        return place
    return replace(place, directives=scripts.shared_directives(jobs, first.run.path.parent, place.name))


def _launch(request: Request, sizes: Sizes, where: Where, job_id: str | None) -> Launch:
    way = _way(request, where)
    launch = Launch(cwd=request.cwd, site=request.site, serial=way.serial, hosts=tuple(way.hosts))
    if not (job_id and commands.is_batch_job()):
        return launch
    options = _own_options(job_id, request.slurm).holding(sizes, keeps_room=request.starts_trials)
    launch = replace(launch, platform="slurm", slurm=options)
    # A job is the runs' own only if its script has become this process. Under any other program than the
    # script, such as Jupyter, nobody expects that a new job appears.
    if (depth := commands.depth_in_job()) != 0:
        return replace(launch, borrowed_job=job_id, stops_with_job=depth != 1)
    return launch


def _own_options(job_id: str, base: SlurmOptions) -> SlurmOptions:
    """Returns options that copy the job's settings.

    With them, `hpcrl resume` gets a similar job, and so does the successor at a site that refuses requeue.
    """
    settings = calls.until_answered(lambda: commands.settings(job_id))
    return slurm_options(settings, {"clusters": None}, None, {}, base)


def _plan(request: Request, launch: Launch, job_id: str | None) -> Plan:
    """Returns the plan of a run that has the job to itself. Raises InputError if MPI or the nodes can't."""
    config, python = on_one_rank(request.config) if launch.serial else request.config, python_of(launch.site)
    if config.learner.ranks > 1:
        mpi_library.family(python) if job_id else mpi_library.mpiexec(config.learner.ranks, python=python)
    if not job_id:
        return LocalLauncher(request.run, launch).plan(config)
    if launch.is_elastic:
        job_builders.collector_array(request.run, config, launch, [0])
    return transform(config, commands.allocation(job_id), "slurm", elastic=launch.is_elastic)
