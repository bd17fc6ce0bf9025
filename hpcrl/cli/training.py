"""Commands that start, stop and scale runs."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import parameters as p

if TYPE_CHECKING:
    from hpcrl.launch.request import Request
    from hpcrl.store.rundir import SlurmOptions

# Each command imports what it needs, so that `--help` and `status` are quick.


def run(
    config: p.ConfigFile,
    run_dir: p.RunDirOption = None,
    settings: p.Set = None,
    serial: Annotated[
        bool, typer.Option("--serial", help="Use one process, where breakpoint() works.")
    ] = False,
    check: p.Check = True,
) -> None:
    """Train in the foreground, on this machine or in its Slurm allocation. Continues an earlier run."""
    from hpcrl.config.loading import parse_overrides
    from hpcrl.launch.request import Request

    _run(Request.from_config(config, run_dir, parse_overrides(settings or []), check=check), serial)


def submit(
    config: p.ConfigFile,
    run_dir: p.RunDirOption = None,
    settings: p.Set = None,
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
    dry_run: p.DryRun = False,
) -> None:
    """Queue a run on Slurm and return. It continues through wall limits and preemption."""
    from hpcrl.config.loading import parse_overrides
    from hpcrl.launch.request import Request
    from hpcrl.launch.slurm.options import parse_directives, slurm_options

    named = {
        "partition": partition,
        "time": time,
        "account": account,
        "qos": qos,
        "constraint": constraint,
        "nodelist": nodelist,
    }
    options = slurm_options(
        named, parse_directives(sbatch or []), collector_partition, parse_directives(collector_sbatch or [])
    )
    _submit(
        Request.from_config(config, run_dir, parse_overrides(settings or []), check=check), options, dry_run
    )


def resume(
    run: p.Run,
    settings: p.Set = None,
    check: p.Check = True,
    local: Annotated[
        bool, typer.Option("--local", help="Train in the foreground, though it was submitted.")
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
    dry_run: p.DryRun = False,
) -> None:
    """Continue a run with its frozen code, the way it was last started. Any Slurm flag submits it."""
    from hpcrl.config.loading import parse_overrides
    from hpcrl.errors import InputError
    from hpcrl.launch.request import Request
    from hpcrl.launch.slurm.options import parse_directives, slurm_options
    from hpcrl.store.rundir import RunDir

    folder = RunDir.open(run)
    request = Request.from_run(folder, parse_overrides(settings or []), check=check)
    launch = folder.identity().launch
    named = {
        "partition": partition,
        "time": time,
        "account": account,
        "qos": qos,
        "constraint": constraint,
        "nodelist": nodelist,
    }
    flagged = any([*named.values(), sbatch, collector_partition, collector_sbatch, dry_run])
    if local and flagged:
        raise InputError(
            "--local trains in the foreground, so it takes no Slurm flags. Leave one or the other out."
        )
    if local or not (flagged or launch.slurm):
        _run(request, launch.serial and not local)
        return
    directives = parse_directives(sbatch or []), parse_directives(collector_sbatch or [])
    _submit(
        request,
        slurm_options(named, directives[0], collector_partition, directives[1], launch.slurm),
        dry_run,
    )


def _run(request: "Request", serial: bool) -> None:
    from hpcrl.cli import display
    from hpcrl.launch import starting

    with display.Ticker(request.run, request.config, live=sys.stdout.isatty() and not serial) as progress:
        status = starting.run(request, serial=serial, observer=progress.show)
    display.conclude(status, success=("completed", "stopped", "pending"))


def _submit(request: "Request", options: "SlurmOptions", dry_run: bool) -> None:
    from hpcrl.cli import display
    from hpcrl.launch import starting

    if dry_run:
        print(starting.dry_run(request, options), end="")
        return
    status = starting.submit(request, options)
    if status.state == "completed":
        display.conclude(status, success=("completed",))
    else:
        folder = display.quoted(status.run_dir)
        print(f"Submitted job {status.job_ids[0]}.\n  hpcrl status {folder}\n  hpcrl logs {folder} -f")


def stop(run: p.Run) -> None:
    """Save and stop a run. Returns once nothing of it is left."""
    from hpcrl.cli import display
    from hpcrl.launch import control
    from hpcrl.store.rundir import RunDir

    print(display.summary(control.stop(RunDir.open(run))))


def scale(
    run: p.Run, collectors: Annotated[int, typer.Option(metavar="N", help="How many there should be.")]
) -> None:
    """Change the number of collectors of a live run."""
    from hpcrl.launch import control
    from hpcrl.store.rundir import RunDir

    control.scale(RunDir.open(run), collectors)
    print(f"The run now wants {collectors} collector{'s' * (collectors != 1)}.")
