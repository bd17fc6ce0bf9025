"""This module holds the code that starts or continues a run in the foreground.

The run may be serial, on this machine, on a list of hosts, or in the current Slurm job.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from hpcrl.client.request import Request
from hpcrl.config.loading import on_one_rank
from hpcrl.core.errors import InputError
from hpcrl.core.processes import this_process
from hpcrl.placement import Plan, transform
from hpcrl.platforms import mpi_library
from hpcrl.platforms.child_process import python_of
from hpcrl.platforms.local_launcher import LocalLauncher, this_machine
from hpcrl.platforms.run_status import Status, read_status
from hpcrl.platforms.slurm import calls, commands, job_builders
from hpcrl.platforms.slurm.batch_job import BatchJob
from hpcrl.platforms.slurm.sbatch_options import slurm_options
from hpcrl.roles.coordinator_main import coordinate
from hpcrl.runtime.coordinator.run_outcome import Observer
from hpcrl.store.identity import Launch, SlurmOptions
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner, RunDir


class How(NamedTuple):
    """The way in which a run trains in the foreground."""

    serial: bool = False
    post_mortem: bool = False
    hosts: Sequence[str] = ()
    options: SlurmOptions | None = None  # for the jobs that a batch job submits: collectors and its successor
    in_sweep: bool = False  # then other runs follow in the same job, which is therefore not this run's own


class Start(NamedTuple):
    """A start that has passed its checks."""

    request: Request
    code: Path
    launch: Launch
    plan: Plan
    job: str | None

    @contextlib.contextmanager
    def claimed(self, reason: str) -> Iterator[Owner]:
        with self.request.claimed(self.code, self.launch, reason) as owner:
            owner.record.job_ids = [self.job] if self.job else []
            yield owner
            owner.save_record()


@contextlib.contextmanager
def checked(request: Request, how: How) -> Iterator[Start]:
    """Checks that the run can train here. It writes nothing to the run directory."""
    job = None if how.serial or how.hosts else commands.own_job_id()
    slurm = _own_options(job, how.options) if job and commands.is_batch_job() else None
    launch = Launch(
        cwd=request.cwd, site=request.site, serial=how.serial, hosts=tuple(how.hosts), slurm=slurm
    )
    # A job is the run's own only if its script has become this process. Under any other program than the
    # script, such as Jupyter, nobody expects that a new job appears.
    if slurm and ((depth := commands.depth_in_job()) != 0 or how.in_sweep):
        launch = replace(launch, borrowed_job=job, stops_with_job=depth != 1 or how.in_sweep)
    with request.checked() as (code, sizes):
        launch = replace(launch, slurm=slurm and slurm.holding(sizes, keeps_room=False))
        plan = calls.until_answered(lambda: _plan(request, launch, job))
        if plan.platform == "local" and sizes.replay > (memory := psutil.virtual_memory().total):
            raise InputError(
                f"A full replay needs about {sizes.replay / 2**30:,.1f} GiB, but this machine has "
                f"{memory / 2**30:,.1f} GiB. Lower algo.replay_capacity."
            )
        yield Start(request, code, launch, plan, job)


def run(request: Request, how: How, observer: Observer = lambda _: None) -> Status:
    """Trains until the run ends, and returns its status. Raises InputError if bad input ended it."""
    if request.is_done():
        return read_status(request.run)
    with checked(request, how) as start, start.claimed("starting") as owner:
        owner.record.roles.append(this_process("coordinator", "coordinator"))
    train(start, owner, observer, post_mortem=how.post_mortem)
    return _result(request.run)


def train(start: Start, owner: Owner, observer: Observer, *, post_mortem: bool = False) -> None:
    """Trains a run that has been claimed, until it ends."""
    if start.launch.serial:
        from hpcrl.roles.serial import run_serially

        run_serially(owner, start.plan, observer, post_mortem=post_mortem)
    elif start.job:
        BatchJob(owner.run, start.job, observer).supervise()
    else:
        coordinate(owner, LocalLauncher(owner.run, start.launch), observer, [])


def requeued(run_dir: Path) -> RunDir | None:
    """Returns the run if this process is in the run's own batch job after a requeue, or else None."""
    run, job = RunDir(run_dir), commands.own_job_id()
    if job and commands.is_batch_job() and commands.own_restarts() and run.exists():
        record = run.record()
        return run if record.state in LIVE_STATES and record.job_ids[:1] == [job] else None
    return None


def run_requeued(run: RunDir, observer: Observer) -> Status:
    """Continues a requeued run with its frozen config and code, and returns its final status."""
    BatchJob(run, run.record().job_ids[0], observer).supervise()
    return _result(run)


def _result(run: RunDir) -> Status:
    record = run.record()
    if record.state == "failed" and record.bad_input:
        raise InputError(record.reason)
    return read_status(run)


def _own_options(job: str, base: SlurmOptions | None) -> SlurmOptions:
    """Returns options that copy the settings of `job`.

    With them, `hpcrl resume` gets a similar job, and so does the successor at a site that refuses requeue.
    """
    return slurm_options(
        calls.until_answered(lambda: commands.settings(job)), {"clusters": None}, None, {}, base
    )


def _plan(request: Request, launch: Launch, job: str | None) -> Plan:
    """Returns the run's plan. Raises InputError if MPI or the nodes cannot run the config."""
    config, python = request.config, python_of(launch.site)
    if launch.serial:
        return transform(on_one_rank(config), [this_machine()], "local")
    if config.learner.ranks > 1:
        mpi_library.family(python) if job else mpi_library.mpiexec(config.learner.ranks, python=python)
    if not job:
        return LocalLauncher(request.run, launch).plan(config)
    if launch.is_elastic:
        job_builders.collector_array(request.run, config, launch, [0])
    return transform(config, commands.allocation(job), "slurm", elastic=launch.is_elastic)
