"""This module decides which rows of a run's metrics a tracker gets."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpcrl.config.credentials import hidden, shareable
from hpcrl.core.errors import HpcrlError, RunError
from hpcrl.core.failures import first_line
from hpcrl.placement import MAIN_GROUP
from hpcrl.results.experiments import shown_name
from hpcrl.results.trackers.base import KINDS, RunInfo, TrackerRun
from hpcrl.results.trackers.mlflow import MlflowRun
from hpcrl.results.trackers.weights_and_biases import WandbRun
from hpcrl.store.metrics import Row, has_reached, read_rows
from hpcrl.store.record import State
from hpcrl.store.rundir import RUNS, RunDir

_TRACKERS: dict[str, type[WandbRun | MlflowRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}


class Synced(NamedTuple):
    """The result of one sync of one run."""

    uploaded: int
    held_back: int  # rows that are newer than the checkpoint
    place: str


def sync(run: RunDir, state: State, tracker: str, project: str | None) -> Synced:
    """Uploads the rows that the tracker lacks, up to the checkpoint. A restart could undo later ones."""
    run.require_data()
    checkpoint = run.record().main.checkpoint  # read first, so that the rows are at least as new
    rows = read_rows(run.metrics, MAIN_GROUP)
    final = [row for row in rows if checkpoint and has_reached(row, checkpoint)]
    config = shareable(run.config().model_dump(exclude={"kubernetes"}))
    folder = run.path.parent.name
    name = run.path.name if folder == RUNS.name else f"{folder}/{run.path.name}"
    info = RunInfo(run.identity().id, shown_name(run, name), shown_name(run, folder), config, state)
    try:
        with _alone(info.id):
            target = _TRACKERS[tracker](info, project)
            try:
                target.add(new := _missing(run, rows, final, target))
            finally:
                target.close()
    except HpcrlError:
        raise
    except Exception as error:
        raise RunError(
            f"{tracker} failed, and a later sync will go on from here. {hidden(first_line(error))}"
        ) from None
    return Synced(len(new), len(rows) - len(final), target.place)


def _missing(run: RunDir, rows: list[Row], final: list[Row], target: TrackerRun) -> list[Row]:
    """Returns those of the `final` rows that come after the tracker's last row of their kind."""
    after = {}
    for kind in KINDS:
        last = target.last_time(kind)
        steps = [
            row["env_steps"]
            for row in rows
            if row["kind"] == kind and last and abs(row["time"] - last) < 1e-6
        ]
        if last and not steps:
            raise RunError(
                f"The tracker has rows that {run.path} has not. Either this is an older copy of the run, or "
                "a damaged checkpoint has set it back. To upload it as it is now, choose another --project."
            )
        after[kind] = max(steps, default=-1)
    return [row for row in final if row["env_steps"] > after.get(row["kind"], -1)]


@contextlib.contextmanager
def _alone(run_id: str) -> Iterator[None]:
    """Waits until no other sync of the run is under way on this machine."""
    with Path(tempfile.gettempdir(), f"hpcrl-sync-{os.getuid()}-{run_id}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
