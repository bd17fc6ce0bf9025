"""This module holds the commands that only read configs and runs: `plan`, `status`, `logs` and `wait`."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpcrl.cli import display, search_display
from hpcrl.cli import parameters as p
from hpcrl.client import control
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import InputError
from hpcrl.placement import transform
from hpcrl.platforms.run_status import read_statuses
from hpcrl.platforms.scheduler import scheduler_of
from hpcrl.platforms.search_status import read_search
from hpcrl.platforms.site_profile import load_profile
from hpcrl.store.logs import LogReader
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RUNS, RunDir
from hpcrl.store.searches import SearchDir


class Platform(enum.StrEnum):
    local = "local"
    slurm = "slurm"
    k8s = "k8s"


def plan(
    config: p.ConfigFile,
    settings: p.Set = None,
    platform: Annotated[Platform | None, typer.Option(help="Default: slurm with --partition.")] = None,
    hosts: Annotated[str | None, typer.Option(metavar="H,...", help="The hosts to plan for.")] = None,
    partition: p.Partition = None,
    json: p.Json = False,
) -> None:
    """Show the host, port, CPUs and GPU that each role of a config would get."""
    from hpcrl.compat.loading import load_any
    from hpcrl.placement.kubernetes import object_name, transform_for_kubernetes
    from hpcrl.platforms.local.launcher import plan_for_hosts, this_machine
    from hpcrl.platforms.slurm import calls, commands, job_builders, resources

    profile = load_profile()
    loaded = load_any(config, parse_overrides(settings), profile.config_defaults)
    if platform in (Platform.local, Platform.k8s) and (hosts or partition):
        raise InputError(
            f"--platform {platform} takes no --hosts or --partition. Leave them out, or use slurm."
        )
    if platform == Platform.k8s:
        result = transform_for_kubernetes(loaded, object_name(loaded.name, "xxxxxx"))
    elif platform == Platform.slurm or partition:
        if partition:
            commands.require_slurm()
        asks_slurm = commands.has_slurm() and (partition or not hosts)
        given = p.SlurmFlags(partition).options(profile).directives | {"time": None}
        known = calls.until_answered(lambda: job_builders.partition_of(given))[0] if asks_slurm else None
        result = resources.provisional_plan(
            loaded, known, elastic=bool(profile.collector_partition), hosts=p.host_list(hosts)
        )
    elif p.host_list(hosts):
        result = plan_for_hosts(loaded, p.host_list(hosts))
    else:
        result = transform(loaded, [this_machine()], "local")
    display.print_json(result) if json else display.print_plan(result)


def status(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run, or a folder of runs. Default: runs/.")
    ] = None,
    json: p.Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep a table up to date until all runs have ended.")
    ] = False,
) -> None:
    """Show the state and progress of a run, or of each run in a folder and its subfolders."""
    runs = RunDir.find_all(run) if run else RunDir.below(RUNS)
    if watch and json:
        raise InputError("--watch draws a table. For JSON, call `hpcrl status --json` when you need it.")
    if watch and runs:
        from hpcrl.cli.watch import watch as follow

        follow(run or RUNS)
    elif run and RunDir(run).exists():
        (one,) = read_statuses(runs)
        display.print_json(one) if json else display.print_status(one)
    elif run and not json and SearchDir(run).exists():
        search_display.print_search(read_search(SearchDir(run)))
    else:
        display.print_json(read_statuses(runs)) if json else display.print_statuses(read_statuses(runs))


def logs(
    run: p.Run,
    role: Annotated[
        str | None,
        typer.Argument(metavar="[ROLE]", help="Such as collector-0, or learner for all ranks. Default: all."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
) -> None:
    """Print the roles' logs, merged by time."""
    folder = RunDir.open(run)
    reader, scheduler = LogReader(folder.logs, role), scheduler_of(folder)

    def fetch() -> None:
        if scheduler:
            scheduler.fetch_logs(folder)

    fetch()
    if role and not reader.paths() and not (follow and folder.record().state in LIVE_STATES):
        names = ", ".join(path.stem for path in LogReader(folder.logs, None).paths())
        raise InputError(
            f"{run} has no log of {role!r}. " + (f"It has: {names}." if names else "It has none yet.")
        )

    for statuses in control.follow([folder], 0.5) if follow else ():
        fetch()
        sys.stdout.writelines(reader.read(unfinished_too=False))
        sys.stdout.flush()
        if control.have_ended(statuses):
            break
    sys.stdout.writelines(reader.read(unfinished_too=True))


def wait(run: p.Runs) -> None:
    """Wait until a run, a sweep or a search has ended. The exit status is 0 if it has completed."""
    statuses = control.wait(run)
    if SearchDir(run).exists():
        search_display.report_and_exit(read_search(SearchDir(run)), ("completed",))
    else:
        display.report_and_exit(statuses, success=("completed",))
