"""The two ways to start or continue a run: in the foreground, and through Slurm's queue."""

import contextlib

import psutil
from msgspec.structs import replace

from hpcrl.config.loading import load
from hpcrl.errors import InputError, RunError
from hpcrl.launch import mpi
from hpcrl.launch.local import LocalLauncher, this_machine
from hpcrl.launch.request import Request
from hpcrl.launch.slurm import commands, script
from hpcrl.launch.slurm.keeper import Keeper
from hpcrl.launch.slurm.launcher import SlurmLauncher
from hpcrl.launch.status import Status, read_status
from hpcrl.placement import transform
from hpcrl.processes import this_process
from hpcrl.roles.coordinator import Observer, coordinate
from hpcrl.store.files import Superseded
from hpcrl.store.rundir import Launch, SlurmOptions


def run(request: Request, *, serial: bool, observer: Observer = lambda _: None) -> Status:
    """Returns when the run has ended. Raises InputError if bad input ended it."""
    config, job = request.config, None if serial else commands.own_job_id()
    if request.is_done():
        return read_status(request.run)
    with request.checked() as (code, replay_bytes):
        if serial:
            one_rank = {"learner.nodes": 1, "learner.ranks_per_node": 1, "learner.hosts": []}
            plan = transform(load(config.model_dump(), one_rank), [this_machine()], "local")
        else:
            plan = (SlurmLauncher(request.run, job, None) if job else LocalLauncher(request.run)).plan(config)
        if len(plan.groups[0].ranks) > 1:
            mpi.family() if job else mpi.mpiexec(config.learner.ranks)
        if not job and replay_bytes > (memory := psutil.virtual_memory().total):
            raise InputError(
                f"A full replay needs about {replay_bytes / 2**30:,.1f} GiB, but this machine has "
                f"{memory / 2**30:,.1f} GiB. Lower algo.replay_capacity."
            )
        with request.claimed(code, Launch(cwd=request.cwd, serial=serial), "starting") as owner:
            owner.record.roles.append(this_process("coordinator", "coordinator"))
            owner.record.job_ids = [job] if job else []
            owner.save_record()
    if serial:
        from hpcrl.roles.serial import run_serially

        run_serially(owner, plan, observer)
    elif job:
        Keeper(request.run, job, observer).keep()
    else:
        coordinate(owner, LocalLauncher(request.run), observer)
    record = request.run.record()
    if record.state == "failed" and record.bad_input:
        raise InputError(record.reason)
    return read_status(request.run)


def dry_run(request: Request, options: SlurmOptions) -> str:
    """The scripts that `submit` would queue."""
    with request.checked() as (_, replay_bytes):
        options = replace(options, replay_bytes=replay_bytes or options.replay_bytes)
    scripts = [script.main_job(request.run, request.config, request.cwd, options)]
    if options.collector_directives is not None:
        indices = range(request.config.collector.count)
        scripts.append(script.collector_array(request.run, request.config, request.cwd, options, indices))
    return "\n".join(one.text() for one in scripts)


def submit(request: Request, options: SlurmOptions) -> Status:
    run, config = request.run, request.config
    commands.require_slurm()
    if request.is_done():
        return read_status(run)
    if config.learner.ranks > 1:
        mpi.family()
    with request.checked() as (code, replay_bytes):
        options = replace(options, replay_bytes=replay_bytes or options.replay_bytes)
        job = script.main_job(run, config, request.cwd, options)
        if options.collector_directives is not None:  # the coordinator submits it; its faults should show now
            script.collector_array(run, config, request.cwd, options, [0])
        earlier = run.record().job_ids
        with request.claimed(code, Launch(cwd=request.cwd, slurm=options), "submitting") as owner:
            owner.record.roles = []
            try:
                owner.record.job_ids = [job.submit()]
            except RunError as error:
                raise InputError(
                    f"{error}\nChange that with a flag, or with --sbatch KEY=VALUE or KEY=."
                ) from None
    with contextlib.suppress(Superseded):  # the job has started already
        owner.declare("pending", "queued")
    commands.cancel(earlier[:1])  # an unresponsive one, if it is still there
    return read_status(run)
