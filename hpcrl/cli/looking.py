"""Commands that look at configs and runs, and change nothing."""

import contextlib
import enum
import statistics
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpcrl.cli import parameters as p


class Platform(enum.StrEnum):
    local = "local"
    slurm = "slurm"


class Weights(enum.StrEnum):
    auto = "auto"
    best = "best"
    latest = "latest"


def plan(
    config: p.ConfigFile,
    settings: p.Set = None,
    platform: Annotated[
        Platform | None, typer.Option(help="Default: slurm with --hosts or --partition.")
    ] = None,
    hosts: Annotated[str | None, typer.Option(metavar="H,...", help="The nodes at hand.")] = None,
    partition: p.Partition = None,
    json: p.Json = False,
) -> None:
    """Show which role would run where."""
    from hpcrl.cli import display
    from hpcrl.config.loading import load, parse_overrides
    from hpcrl.errors import InputError
    from hpcrl.launch.local import this_machine
    from hpcrl.launch.slurm import commands, script
    from hpcrl.placement import transform

    loaded = load(config, parse_overrides(settings or []))
    if platform == Platform.local and (hosts or partition):
        raise InputError(
            "A local run has only this machine. Leave out --hosts and --partition, or use slurm."
        )
    if platform == Platform.slurm or hosts or partition:
        if partition:
            commands.require_slurm()
        names = list(dict.fromkeys(name.strip() for name in (hosts or "").split(",") if name.strip()))
        result = script.imagined_plan(
            loaded, commands.partition(partition) if partition else None, hosts=names
        )
    else:
        result = transform(loaded, [this_machine()], "local")
    display.print_json(result) if json else display.print_plan(result)


def status(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run, or a folder of runs. Default: runs/.")
    ] = None,
    json: p.Json = False,
) -> None:
    """Show the state and progress of a run, or of each run in a folder."""
    from hpcrl.cli import display
    from hpcrl.launch.status import read_status
    from hpcrl.store.rundir import RUNS, RunDir

    runs = RunDir.within(run or RUNS)
    if run and not runs:
        one = read_status(RunDir.open(run))
        display.print_json(one) if json else display.print_status(one)
    else:
        statuses = [read_status(one) for one in runs]
        display.print_json(statuses) if json else display.print_statuses(statuses)


def logs(
    run: p.Run,
    role: Annotated[
        str | None,
        typer.Argument(metavar="[ROLE]", help="Such as collector-0, or learner for all ranks. Default: all."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
) -> None:
    """Print the roles' logs, merged by time."""
    from hpcrl.errors import InputError
    from hpcrl.launch.control import follow as follow_status
    from hpcrl.store.logs import LogReader
    from hpcrl.store.record import LIVE_STATES
    from hpcrl.store.rundir import RunDir

    folder = RunDir.open(run)
    reader = LogReader(folder.logs, role)
    if role and not reader.paths() and not (follow and folder.record().state in LIVE_STATES):
        names = ", ".join(path.stem for path in LogReader(folder.logs, None).paths())
        raise InputError(
            f"{run} has no log of {role!r}. " + (f"It has: {names}." if names else "It has none yet.")
        )

    def print_new(*, last: bool = False) -> None:
        sys.stdout.writelines(reader.read(unfinished_too=last))
        sys.stdout.flush()

    if follow:
        follow_status(folder, lambda status: status.state not in LIVE_STATES, meanwhile=print_new)
    print_new(last=True)


def wait(run: p.Run) -> None:
    """Wait until a run has ended. Exits with 0 if it completed."""
    from hpcrl.cli import display
    from hpcrl.launch import control
    from hpcrl.store.rundir import RunDir

    display.conclude(control.wait(RunDir.open(run)), success=("completed",))


def eval(
    run: p.Run,
    episodes: Annotated[int, typer.Option(min=1, max=100_000, help="How many to play.")] = 10,
    weights: Annotated[
        Weights, typer.Option(help="auto: the best if they met stop.eval_return, else the latest.")
    ] = Weights.auto,
    seed: Annotated[int, typer.Option(min=0, help="Of the episodes.")] = 0,
    json: p.Json = False,
) -> None:
    """Play episodes with a run's policy."""
    from hpcrl.cli import display
    from hpcrl.errors import HpcrlError, RunError, explain
    from hpcrl.store.rundir import RunDir

    folder = RunDir.open(run)  # before the slow import

    from hpcrl.policy import Policy

    policy = Policy(folder, weights.value)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            returns = policy.evaluate(episodes, seed)
    except HpcrlError:
        raise
    except Exception as error:
        raise RunError(explain(error)) from None
    mean = statistics.fmean(returns)
    if json:
        display.print_json(
            {
                "mean_return": mean,
                "returns": returns,
                "weights": policy.weights,
                "env_steps": policy.env_steps,
            }
        )
    else:
        print(
            f"Mean return {mean:.6g} (from {min(returns):.6g} to {max(returns):.6g}) over {episodes} "
            f"episodes, with the {policy.weights} weights, from {policy.env_steps:,} env steps."
        )
