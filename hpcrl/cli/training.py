"""This module holds the commands that start, stop and scale runs."""

from pathlib import Path
from time import time as now
from typing import Annotated, Any

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.cli.progress import Progress
from hpcrl.cli.started import report
from hpcrl.client import control
from hpcrl.client.where import Where
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import InputError
from hpcrl.platforms.slurm import commands
from hpcrl.store.rundir import RunDir

# Slow imports are inside the commands, so that `--help` and `status` start quickly.


def run(
    config: p.ConfigFiles,
    run_dir: p.SweepDir = None,
    settings: p.Set = None,
    seeds: p.Seeds = None,
    sweep: p.Sweep = None,
    parallel: p.Parallel = None,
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

    A sweep trains as many runs at once as fit. `hpcrl run RUN --run-dir NEW` repeats a run.
    """
    if collector_partition and (serial or hosts or not commands.is_batch_job()):
        raise InputError("`run` takes --collector-partition only in a batch job. Use `hpcrl submit`.")
    flags = p.SlurmFlags(collector_partition=collector_partition or "", collector_sbatch=collector_sbatch)
    where = Where(slurm=flags.arguments, parallel=parallel, serial=serial, hosts=p.host_list(hosts))
    start(config, where, run_dir, parse_overrides(settings), sweep, seeds, check=check)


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
    chain: p.Chain = None,
    parallel: p.Parallel = None,
    runs_per_job: p.RunsPerJob = None,
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Queue a run or a sweep and return. Runs continue through wall limits, preemption and eviction."""
    flags, kubernetes = p.SlurmFlags.of(context), p.kubernetes_overrides(image, volume_claim, namespace)
    where = Where(
        platform=p.chosen_platform(platform, flags, kubernetes) or "slurm",
        slurm=flags.arguments,
        runs_per_job=runs_per_job,
        parallel=parallel,
        dry_run=dry_run,
    )
    start(config, where, run_dir, parse_overrides(settings) | kubernetes, sweep, seeds, check=check)


def start(
    configs: list[Path],
    where: Where,
    run_dir: Path | None,
    overrides: dict[str, Any],
    sweep: list[str] | None = None,
    seeds: str | None = None,
    *,
    check: bool,
) -> None:
    """Starts a run or a sweep, and prints what came of it."""
    from hpcrl.client import starting
    from hpcrl.client.sweep import parse_axes

    axes = parse_axes(sweep or [], seeds)
    with Progress() as progress:
        started = starting.start(
            configs,
            where,
            kind="sweep" if axes or configs[1:] else "run",
            run_dir=run_dir,
            overrides=overrides,
            axes=axes,
            check=check,
            observer=progress.show,
        )
    report(started)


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
    chain: p.Chain = None,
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
    from hpcrl.client import starting

    flags, kubernetes = p.SlurmFlags.of(context), p.kubernetes_overrides(image, volume_claim, namespace)
    where = Where(
        platform=p.chosen_platform(platform, flags, kubernetes),
        slurm=flags.arguments,
        runs_per_job=runs_per_job,
        parallel=parallel,
        dry_run=dry_run,
        local=local,
    )
    overrides = parse_overrides(settings) | kubernetes
    with Progress() as progress:
        started = starting.resume(
            run, where, overrides=overrides, check=check, observer=progress.show, began=began
        )
    report(started)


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
