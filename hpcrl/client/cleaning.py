"""This module holds `hpcrl clean`, which frees the replay and the older checkpoints of ended runs."""

from pathlib import Path
from typing import NamedTuple

from hpcrl.core.errors import InputError
from hpcrl.platforms.run_status import Status
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import names_in
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import snapshot_folder


class Cleaning(NamedTuple):
    """What can be deleted from one ended run."""

    run: RunDir
    status: Status
    generation: int  # the run's latest when this was planned; a later start makes the plan void
    checkpoints: list[Path]
    replay: list[Path]


def plan(run: RunDir, status: Status, generation: int) -> Cleaning:
    """Returns all but each group's newest intact checkpoint, and the replay. The run must have ended."""
    run.require_data()
    if status.state in LIVE_STATES:
        raise InputError(f"{run.path} is {status.state}. Let it end, or use `hpcrl stop`.")
    checkpoints, replay = [], []
    for group in names_in(run.checkpoints("")):
        store = Checkpoints(run.checkpoints(group))
        latest, _ = store.latest()
        for name in names_in(store.folder):
            if name.removesuffix(".damaged").isdecimal() and not (latest and name == f"{latest.number:06d}"):
                checkpoints.append(store.folder / name)
        replay += [store.folder / "replay" / name for name in names_in(store.folder / "replay")]
    checkpoints += [path for path in [snapshot_folder(run)] if path.exists()]
    return Cleaning(run, status, generation, sorted(checkpoints), replay)


def size(paths: list[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def carry_out(cleaning: Cleaning) -> None:
    """Deletes the files. It claims the run first, so that nothing can resume it meanwhile."""
    owner = cleaning.run.claim(after=cleaning.generation)
    if cleaning.replay:  # recorded first, so that an interruption cannot leave a part of the replay in use
        identity = cleaning.run.identity()
        identity.replay_deleted = True
        owner.save_identity(identity)
        for group in owner.record.groups.values():
            group.replay_size = None
    owner.set_state(cleaning.status.state, cleaning.status.reason)
    for path in cleaning.checkpoints + cleaning.replay:
        owner.fence.remove(path)
