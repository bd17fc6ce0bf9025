"""Frees the replay and the older checkpoints of ended runs, for `hpcrl clean`."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from hpcrl.core.errors import InputError
from hpcrl.platforms.run_status import Status
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import DiskFull, names_in
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, read_trial, snapshot_folder


class Cleaning(NamedTuple):
    """What can be deleted from one ended run."""

    run: RunDir
    status: Status
    generation: int  # the run's latest when this was planned; a later start makes the plan void
    checkpoints: list[Path]
    replay: list[Path]


def plan(run: RunDir, status: Status, generation: int, *, is_named: bool) -> Cleaning:
    """Returns all but each group's newest intact checkpoint, and the replay.

    The run must have completed or, if the user has named this very run, have ended in any way.
    """
    run.require_data()
    if status.state in LIVE_STATES:
        raise InputError(f"{run.path} is {status.state}. Let it end, or use `hpcrl stop`.")
    if status.state != "completed" and not is_named:
        raise InputError(f"{run.path} is unfinished ({status.state}). To clean it, name the run itself.")
    checkpoints, replay = [], []
    for group in names_in(run.checkpoints("")):
        store = Checkpoints(run.checkpoints(group))
        latest, _ = store.latest()
        for name in names_in(store.folder):
            if name.removesuffix(".damaged").isdecimal() and not (latest and name == f"{latest.number:06d}"):
                checkpoints.append(store.folder / name)
        segments = store.folder / "replay"
        replay += [segments / name for name in names_in(segments) if name.endswith(".h5")]
    if snapshot_folder(run).exists() and not _needs_snapshots(run):
        checkpoints.append(snapshot_folder(run))
    return Cleaning(run, status, generation, sorted(checkpoints), replay)


def _needs_snapshots(run: RunDir) -> bool:
    """Returns whether a member of the run's population may yet ask for weights that the run has had."""
    for search in SearchDir.of([run]):
        members = search.runs()
        if len(members) < search.record().tune.runs:
            return True
        for member in members:
            record, trial = member.record(), read_trial(member)
            if record.state != "completed":
                return True
            # A member that ended before it saved the weights that it took asks again if it is resumed.
            saved_steps = record.main.checkpoint.env_steps if record.main.checkpoint else 0
            if trial and any(exploit.env_steps >= saved_steps for exploit in trial.exploits):
                return True
    return False


def size(paths: list[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def carry_out(cleaning: Cleaning) -> None:
    """Deletes the files, unless the run has been started since the plan was made.

    The disk may be full, so this only renames until the files are gone.
    """
    run = cleaning.run
    owner = run.claim_in_place(after=cleaning.generation)
    if cleaning.replay:
        run.mark_replay_deleted()  # first, so that an interruption cannot leave a part of the replay in use
        owner = run.claim_in_place(after=owner.generation)  # fails any start that has not seen the mark
        for group in owner.record.groups.values():
            group.replay_size = None
    for path in cleaning.checkpoints + cleaning.replay:
        # Another member may have been resumed while the user was asked.
        if path != snapshot_folder(run) or not _needs_snapshots(run):
            owner.fence.remove(path)
    with contextlib.suppress(DiskFull):  # still over the quota; the next run may free enough
        if cleaning.replay:
            owner.save_identity(run.identity())
        owner.set_state(cleaning.status.state, cleaning.status.reason)
