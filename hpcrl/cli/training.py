"""Commands that start, stop and scale runs."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpcrl.cli import parameters as p
from hpcrl.errors import InputError

if TYPE_CHECKING:
    from hpcrl.launch.request import Request
    from hpcrl.launch.scheduler import Wish

# Each command imports what it needs, so that `--help` and `status` are quick.

_NO_FAILURE = ("completed", "stopped", "pending")


def run(
    config: p.ConfigFile,
    run_dir: p.RunDirOption = None,
    settings: p.Set = None,
    serial: Annotated[
        bool, typer.Option("--serial", help="Use one process, where breakpoint() works.")
    ] = False,
    hosts: Annotated[
        str | None,
        typer.Option(metavar="H,...", help="Machines with no scheduler, this one first. See `role`."),
    ] = None,
    check: p.Check = True,
    collector_partition: p.CollectorPartition = None,
    collector_sbatch: p.CollectorSbatch = None,
) -> None:
    """Train in the foreground, on this machine or in its Slurm allocation. Continues an earlier run."""
    from hpcrl.cli import display
    from hpcrl.config.loading import load, parse_overrides
    from hpcrl.launch import starting
    from hpcrl.launch.profile import load_profile
    from hpcrl.launch.request import Request
    from hpcrl.launch.slurm import commands
    from hpcrl.store.rundir import RUNS

    overrides, profile = parse_overrides(settings or []), load_profile()
    if commands.own_restarts() and (
        again := starting.requeued(run_dir or RUNS / load(config, overrides).name)
    ):
        with display.Ticker(again, again.config(), live=False) as ticker:
            display.conclude([starting.go_on(again, ticker.show)], _NO_FAILURE)
        return
    flags = p.SlurmFlags(collector_partition=collector_partition or "", collector_sbatch=collector_sbatch)
    if serial and hosts:
        raise InputError("--serial uses one process, so it takes no --hosts. Leave one or the other out.")
    if collector_partition and (serial or hosts or not commands.is_batch_job()):
        raise InputError("`run` takes --collector-partition only in a batch job. Use `hpcrl submit`.")
    request = Request.from_config(config, run_dir, overrides, profile, check=check)
    foreground(request, serial=serial, hosts=p.host_list(hosts), options=flags.options(profile))


def submit(
    config: p.ConfigFile,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME, or runs/NAME-sweep.")
    ] = None,
    settings: p.Set = None,
    seeds: Annotated[str | None, typer.Option(metavar="0-4", help="A run for each of these seeds.")] = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="A run for each of these values.")
    ] = None,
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
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Queue a run or a sweep and return. Runs continue through wall limits, preemption and eviction."""
    from hpcrl.config.loading import parse_overrides
    from hpcrl.launch.profile import load_profile
    from hpcrl.launch.request import Request
    from hpcrl.launch.sweep import parse_axes, requests

    flags = p.SlurmFlags(
        partition,
        time,
        account,
        qos,
        constraint,
        nodelist,
        sbatch,
        collector_partition,
        collector_sbatch,
        parallel,
    )
    kubernetes = p.kubernetes_overrides(image, volume_claim, namespace)
    scheduler = p.chosen_platform(platform, flags, kubernetes) or "slurm"
    overrides, profile = parse_overrides(settings or []) | kubernetes, load_profile()
    options = flags.options(profile) if scheduler == "slurm" else None
    if axes := parse_axes(sweep or [], seeds):
        found = requests(config, run_dir, overrides, axes, profile, check=check)
    else:
        found = [Request.from_config(config, run_dir, overrides, profile, check=check)]
    _queue(scheduler, [(one, options) for one in found], is_sweep=bool(axes), dry_run=dry_run)


def resume(
    run: p.Runs,
    settings: p.Set = None,
    check: p.Check = True,
    local: Annotated[
        bool, typer.Option("--local", help="Train in the foreground, though it was on a cluster.")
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
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Continue a run or a sweep with its frozen code, as it was last started. Submit's flags move it."""
    from hpcrl.config.loading import parse_overrides
    from hpcrl.launch.profile import load_profile
    from hpcrl.launch.request import Request
    from hpcrl.launch.slurm import commands
    from hpcrl.launch.status import read_statuses
    from hpcrl.store.rundir import RunDir

    flags = p.SlurmFlags(
        partition,
        time,
        account,
        qos,
        constraint,
        nodelist,
        sbatch,
        collector_partition,
        collector_sbatch,
        parallel,
    )
    kubernetes = p.kubernetes_overrides(image, volume_claim, namespace)
    scheduler = p.chosen_platform(platform, flags, kubernetes)
    if local and scheduler:
        raise InputError(
            "--local stays on this machine, so it takes no Slurm or Kubernetes flags. Leave one out."
        )
    overrides, profile, runs = (
        parse_overrides(settings or []) | kubernetes,
        load_profile(),
        RunDir.open_all(run),
    )
    read_statuses(runs)  # which brings the copy of a run on Kubernetes up to date
    found = [(Request.from_run(one, overrides, profile, check=check), one.identity().launch) for one in runs]
    if any(launch.kubernetes for _, launch in found):
        scheduler = scheduler or "k8s"
    if not local and (scheduler or dry_run or any(launch.slurm for _, launch in found)):
        wishes = [
            (one, None if scheduler == "k8s" else flags.options(profile, launch.slurm))
            for one, launch in found
        ]
        _queue(scheduler or "slurm", wishes, is_sweep=bool(RunDir.within(run)), dry_run=dry_run)
        return
    if dry_run:
        raise InputError("--dry-run shows a job's script, and --local makes no job. Leave one out.")
    if not (local or commands.own_job_id()) and any(one.record().job_ids for one in runs):
        raise InputError(
            "The run was last in an interactive allocation. Give --partition, or --local to train here."
        )
    for request, launch in found:
        if (
            foreground(request, serial=launch.serial and not local, hosts=() if local else launch.hosts)
            == "stopped"
        ):
            break


def foreground(request: "Request", **how: Any) -> str:
    """Returns the state in which the run has ended."""
    from hpcrl.cli import display
    from hpcrl.launch import starting

    with display.Ticker(
        request.run, request.config, live=sys.stdout.isatty() and not how["serial"]
    ) as ticker:
        status = starting.run(request, observer=ticker.show, **how)
    display.conclude([status], _NO_FAILURE)
    return status.state


def _queue(scheduler: str, wishes: Sequence["Wish"], *, is_sweep: bool, dry_run: bool) -> None:
    from hpcrl.cli import display
    from hpcrl.launch import queueing

    if dry_run:
        print(queueing.dry_run(scheduler, wishes, is_sweep=is_sweep), end="")
        return
    statuses, jobs = queueing.submit(scheduler, wishes, is_sweep=is_sweep)
    if not jobs and not is_sweep:
        display.conclude(statuses, _NO_FAILURE)
        return
    path = wishes[0][0].run.path
    folder, ids = (
        display.quoted(str(path.parent if is_sweep else path)),
        ", ".join(dict.fromkeys(job.partition("_")[0] for job in jobs)),
    )
    if not is_sweep:
        print(f"Submitted job {ids}.\n  hpcrl status {folder}\n  hpcrl logs {folder} -f")
        return
    others = (
        f" The other {len(wishes) - len(jobs)} are live or complete." if 0 < len(jobs) < len(wishes) else ""
    )
    print(
        f"Submitted {len(jobs)} of {len(wishes)} runs as job {ids}.{others}"
        if jobs
        else "Every run is live or complete."
    )
    print(f"  hpcrl status {folder} --watch")


def stop(run: p.Runs) -> None:
    """Save and stop a run or a sweep. Returns once nothing of it is left."""
    from hpcrl.cli import display
    from hpcrl.launch import control
    from hpcrl.store.rundir import RunDir

    for status in control.stop(RunDir.open_all(run)):
        print(display.summary(status))


def scale(
    run: p.Run, collectors: Annotated[int, typer.Option(metavar="N", help="How many there should be.")]
) -> None:
    """Change the number of collectors of a live run."""
    from hpcrl.launch import control
    from hpcrl.store.rundir import RunDir

    control.scale(RunDir.open(run), collectors)
    print(f"The run now wants {collectors} collector{'s' * (collectors != 1)}.")
