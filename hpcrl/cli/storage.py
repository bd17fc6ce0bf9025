"""This module holds the commands that upload a run's metrics and free its disk space: `sync` and `clean`."""

import enum
import sys
from typing import Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.client import control
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.platforms.run_status import read_statuses
from hpcrl.results.output import say
from hpcrl.store.rundir import RunDir

_FOLLOW_SECONDS = 2.0


class Tracker(enum.StrEnum):
    wandb = "wandb"
    mlflow = "mlflow"


def sync(
    run: p.Runs,
    to: Annotated[Tracker, typer.Option(help="The tracker. Its own environment variables say where it is.")],
    project: Annotated[
        str | None, typer.Option(help="W&B's project or MLflow's experiment. Default: hpcrl.")
    ] = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Upload again after each checkpoint, until the runs have ended."),
    ] = False,
) -> None:
    """Upload the config and metrics of each run to a tracker, as one run there. It is safe to repeat."""
    from hpcrl.results.trackers import syncing

    runs = RunDir.find_all(run)
    synced: dict[RunDir, object] = {}  # what each run had reached at its last sync
    failed = False
    for statuses in control.follow(runs, _FOLLOW_SECONDS):
        is_last = not follow or control.have_ended(statuses)
        for one, status in zip(runs, statuses, strict=True):
            if synced.get(one) == (
                reached := (status.checkpoint_env_steps, status.checkpoint_time, status.state)
            ):
                continue
            try:
                result = syncing.sync(one, status.state, to.value, project)
            except InputError:
                raise
            except HpcrlError as error:
                say(f"{display.quoted(status.run_dir)}: {error}", file=sys.stderr)
                failed |= is_last
                continue
            synced[one] = reached
            later = f" {result.held_back:,} more are newer than its checkpoint." * bool(result.held_back)
            print(
                f"{display.quoted(status.run_dir)}: sent {result.uploaded:,} rows to {result.place}.{later}",
                flush=True,
            )
        if is_last:
            raise typer.Exit(int(failed))


def clean(
    run: p.Runs,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Delete the replay and older checkpoints of an ended run, or of a folder's completed runs."""
    from hpcrl.client import cleaning
    from hpcrl.roles.limits import readable

    runs, plans = RunDir.find_all(run), []
    is_named = RunDir(run).exists()
    generations = [one.latest_generation() for one in runs]  # before the statuses, so that no start is missed
    for one, status, generation in zip(runs, read_statuses(runs), generations, strict=True):
        try:
            plans.append(cleaning.plan(one, status, generation, is_named=is_named))
        except HpcrlError as error:
            if is_named:
                raise
            say(f"Left alone: {error}", file=sys.stderr)
    if not (plans := [one for one in plans if one.checkpoints or one.replay]):
        print("There is nothing to delete.")
        return
    sizes = [(cleaning.size(one.checkpoints), cleaning.size(one.replay)) for one in plans]
    total = readable(sum(map(sum, sizes)))
    rows = [
        (
            display.quoted(one.status.run_dir),
            one.status.state,
            f"{len(one.checkpoints)} ({readable(checkpoint_bytes)})",
            readable(replay_bytes) if one.replay else None,
            "no" if one.replay or one.run.identity().replay_deleted else "yes",
        )
        for one, (checkpoint_bytes, replay_bytes) in zip(plans, sizes, strict=True)
    ]
    display.print_table([("RUN", "STATE", "OLDER CHECKPOINTS", "REPLAY", "CAN STILL RESUME"), *rows])
    print(
        f"\nThis deletes {total}. A run that loses its replay can never be resumed, and no run can fall back "
        "to an older checkpoint.\nThe metrics and the latest, best and kept weights stay, so eval, plot, "
        "table, export and init_from still work."
    )
    if dry_run or not (yes or _is_confirmed()):
        print("Nothing was deleted.")
        return
    for plan in plans:
        cleaning.carry_out(plan)
    print(f"Freed {total}.")


def _is_confirmed() -> bool:
    try:
        return typer.confirm("Delete these files?")
    except typer.Abort:
        raise InputError("\nNothing was deleted, as no answer came. In a script, give --yes.") from None
