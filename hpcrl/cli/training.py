"""This module holds the commands that start, stop and scale runs."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import time as now
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import display, tuning
from hpcrl.cli import parameters as p
from hpcrl.client import control
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import InputError
from hpcrl.platforms.run_status import read_status
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.slurm import commands
from hpcrl.store.rundir import RUNS, RunDir
from hpcrl.store.searches import SearchDir

if TYPE_CHECKING:
    from hpcrl.client.foreground import How
    from hpcrl.client.request import Request
    from hpcrl.runtime.coordinator.run_outcome import Observer

# Slow imports are inside the commands, so that `--help` and `status` start quickly.

_NO_FAILURE = ("completed", "stopped", "pending")


def run(
    config: p.ConfigFiles,
    run_dir: p.SweepDir = None,
    settings: p.Set = None,
    seeds: p.Seeds = None,
    sweep: p.Sweep = None,
    serial: Annotated[
        bool, typer.Option("--serial", help="Use one process, where breakpoint() works.")
    ] = False,
    hosts: Annotated[
        str | None,
        typer.Option(metavar="H,...", help="Hosts with no scheduler, this one first. See `hpcrl role`."),
    ] = None,
    check: p.Check = True,
    collector_partition: p.CollectorPartition = None,
    collector_sbatch: p.CollectorSbatch = None,
) -> None:
    """Train in the foreground, on this machine or in its Slurm allocation. An existing run is continued.

    The runs of a sweep train one after another.
    """
    from hpcrl.client import foreground
    from hpcrl.client.request import Request
    from hpcrl.client.sweep import parse_axes, requests
    from hpcrl.compat.loading import load_any

    overrides, profile = parse_overrides(settings), load_profile()
    is_sweep = bool((axes := parse_axes(sweep or [], seeds)) or config[1:])
    if (
        not is_sweep
        and commands.own_restarts()
        and (again := foreground.requeued(run_dir or RUNS / load_any(config[0], overrides).name))
    ):
        with display.ProgressLine(again, again.config(), live=False) as ticker:
            display.report_and_exit([foreground.run_requeued(again, ticker.show)], _NO_FAILURE)
        return
    flags = p.SlurmFlags(collector_partition=collector_partition or "", collector_sbatch=collector_sbatch)
    if serial and hosts:
        raise InputError("--serial uses one process, so it takes no --hosts. Leave one or the other out.")
    if collector_partition and (serial or hosts or not commands.is_batch_job()):
        raise InputError("`run` takes --collector-partition only in a batch job. Use `hpcrl submit`.")
    how = foreground.How(serial=serial, hosts=p.host_list(hosts), options=flags.options(profile))
    if is_sweep:
        _sweep_here([(one, how) for one in requests(config, run_dir, overrides, axes, profile, check=check)])
    else:
        train_here(Request.from_config(config[0], run_dir, overrides, profile, check=check), how)


def submit(
    context: typer.Context,
    config: p.ConfigFiles,
    run_dir: p.SweepDir = None,
    settings: p.Set = None,
    seeds: p.Seeds = None,
    sweep: p.Sweep = None,
    check: p.Check = True,
    partition: p.Partition = None,
    time: p.Time = None,
    account: p.Account = None,
    qos: p.Plain = None,
    constraint: p.Plain = None,
    nodelist: p.Plain = None,
    sbatch: p.Sbatch = None,
    collector_partition: p.CollectorPartition = None,
    collector_sbatch: p.CollectorSbatch = None,
    parallel: p.Parallel = None,
    runs_per_job: p.RunsPerJob = None,
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Queue a run or a sweep and return. Runs continue through wall limits, preemption and eviction."""
    from hpcrl.client.request import Request
    from hpcrl.client.sweep import parse_axes, requests

    flags, kubernetes = p.SlurmFlags.of(context), p.kubernetes_overrides(image, volume_claim, namespace)
    scheduler = p.chosen_platform(platform, flags, kubernetes) or "slurm"
    overrides, profile = parse_overrides(settings) | kubernetes, load_profile()
    options = flags.options(profile)
    if is_sweep := bool((axes := parse_axes(sweep or [], seeds)) or config[1:]):
        found = requests(config, run_dir, overrides, axes, profile, check=check)
    else:
        found = [Request.from_config(config[0], run_dir, overrides, profile, check=check)]
    found = [replace(one, slurm=options, runs_per_job=runs_per_job or 1) for one in found]
    _queue(scheduler, found, is_sweep=is_sweep, dry_run=dry_run)


def resume(
    context: typer.Context,
    run: p.Runs,
    settings: p.Set = None,
    check: p.Check = True,
    local: Annotated[
        bool, typer.Option("--local", help="Train in the foreground, even if the run was on a cluster.")
    ] = False,
    partition: p.Partition = None,
    time: p.Time = None,
    account: p.Account = None,
    qos: p.Plain = None,
    constraint: p.Plain = None,
    nodelist: p.Plain = None,
    sbatch: p.Sbatch = None,
    collector_partition: p.CollectorPartition = None,
    collector_sbatch: p.CollectorSbatch = None,
    parallel: p.Parallel = None,
    runs_per_job: p.RunsPerJob = None,
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Continue a run, a sweep or a search with its saved code, in the way that it was last started.

    Give any of the flags of `hpcrl submit` to move it to another partition or platform.
    """
    began = now()
    from hpcrl.client import resuming, searching

    flags, kubernetes = p.SlurmFlags.of(context), p.kubernetes_overrides(image, volume_claim, namespace)
    if (as_job := bool(dry_run or runs_per_job)) and local:
        raise InputError(
            "--dry-run and --runs-per-job are for jobs, and --local makes no job. Leave one out."
        )
    overrides, profile = parse_overrides(settings) | kubernetes, load_profile()
    if (search := SearchDir(run)).exists():
        flags, overrides = flags._replace(parallel=None), overrides | tuning.parallel_override(parallel)
        options, chosen = (
            functools.partial(flags.options, profile),
            p.chosen_platform(platform, flags, kubernetes),
        )
        where = searching.Where(options, chosen, runs_per_job)
        start = searching.resuming(search, overrides, profile, where, local=local, check=check, as_job=as_job)
        tuning.carry_out(start, dry_run=dry_run)
        return
    scheduler, requests, hows = resuming.plan(
        run,
        overrides,
        profile,
        functools.partial(flags.options, profile),
        scheduler=p.chosen_platform(platform, flags, kubernetes),
        local=local,
        check=check,
        as_job=as_job,
        runs_per_job=runs_per_job,
        began=began,
    )
    if scheduler:
        _queue(scheduler, requests, is_sweep=bool(RunDir.within(run)), dry_run=dry_run)
    elif RunDir.within(run):
        _sweep_here(list(zip(requests, hows, strict=True)))
    else:
        train_here(requests[0], hows[0])


@contextlib.contextmanager
def _progress(request: "Request", *, serial: bool) -> Iterator["Observer"]:
    with display.ProgressLine(request.run, request.config, live=sys.stdout.isatty() and not serial) as line:
        yield line.show


def train_here(request: "Request", how: "How") -> None:
    """Trains in the foreground with a progress line. Exits with 1 if the run failed."""
    from hpcrl.client import foreground

    with _progress(request, serial=how.serial) as observer:
        status = foreground.run(request, how, observer)
    display.report_and_exit([status], _NO_FAILURE)


def _sweep_here(sweep: Sequence[tuple["Request", "How"]]) -> None:
    """Trains the runs in turn, and prints how each has ended. Exits with 1 if any failed."""
    from hpcrl.client import foreground_sweep

    @contextlib.contextmanager
    def watch(request: "Request") -> Iterator["Observer"]:
        with _progress(request, serial=sweep[0][1].serial) as observer:
            yield observer
        status = read_status(request.run)
        print(
            display.summary(status), file=sys.stderr if status.state == "failed" else sys.stdout, flush=True
        )

    statuses = foreground_sweep.run(sweep, watch)
    print()
    display.print_statuses(statuses)
    if any(status.state == "failed" for status in statuses):
        raise typer.Exit(1)


def _queue(scheduler: str, requests: Sequence["Request"], *, is_sweep: bool, dry_run: bool) -> None:
    """Submits the requests and prints how to follow them. With `dry_run`, it only prints the jobs."""
    from hpcrl.client import submission

    if dry_run:
        print(submission.dry_run(scheduler, requests, is_sweep=is_sweep), end="")
        return
    statuses, jobs = submission.submit(scheduler, requests, is_sweep=is_sweep)
    if not jobs and not is_sweep:
        display.report_and_exit(statuses, _NO_FAILURE)
        return
    path = requests[0].run.path
    folder = display.quoted(str(path.parent if is_sweep else path))
    ids = ", ".join(dict.fromkeys(job.partition("_")[0] for job in jobs))
    if not is_sweep:
        print(f"Submitted job {ids}.\n  hpcrl status {folder}\n  hpcrl logs {folder} -f")
        return
    others = f" The other {len(requests) - len(jobs)} are live or complete." * (len(jobs) < len(requests))
    submitted = f"Submitted {len(jobs)} of {len(requests)} runs as job {ids}.{others}"
    print(submitted if jobs else "Every run is live or complete.")
    print(f"  hpcrl status {folder} --watch")


def stop(run: p.Runs) -> None:
    """Save and stop a run, a sweep or a search, and wait until all its processes and jobs have ended."""
    for status in control.stop_all(run):
        print(display.summary(status))


def scale(
    run: p.Run, collectors: Annotated[int, typer.Option(metavar="N", help="The new number of collectors.")]
) -> None:
    """Change the number of collectors of a live run."""
    control.scale(RunDir.open(run), collectors)
    print(f"The run now wants {collectors} collector{'s' * (collectors != 1)}.")
