"""Finds the files that a search has lost, as to a purge of scratch space, and says how to mend that."""

from collections.abc import Sequence
from pathlib import Path

from hpcrl.core.errors import InputError
from hpcrl.search.trials import Trial
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, SearchRecord, has_identity, is_unbegun, read_trial

_MOST_NAMED = 5


def unread_folders(search: SearchDir, trials: Sequence[Trial]) -> list[RunDir]:
    """Returns the runs' folders that are not among the trials, because they lack a file."""
    known = {seed.run.path for trial in trials for seed in trial.runs}
    # A whole folder is unknown only if another job has just created it.
    return [run for run in search.folders() if run.path not in known and _lost_files(run)]


def _lost_files(run: RunDir) -> list[str]:
    is_readable = {"run.json": has_identity(run), "trial.json": read_trial(run) is not None}
    return [name for name in is_readable if not is_readable[name]]


def trial_damage(search: SearchDir, trials: Sequence[Trial]) -> str:
    """Returns which runs the search cannot read and how to mend them, or "" if there are none."""
    damaged = [run for run in unread_folders(search, trials) if not is_unbegun(run)]
    if not damaged:
        return ""
    lines = [f"{run.path} has no readable {' or '.join(_lost_files(run))}." for run in damaged[:_MOST_NAMED]]
    if len(damaged) > _MOST_NAMED:
        lines.append(f"{len(damaged) - _MOST_NAMED} more runs lack such a file.")
    lines.append(
        "The search leaves such a run out, and keeps its other files. Restore the file, or move the run's "
        "folder out of the search so that it is trained anew. Then `hpcrl resume` the search."
    )
    return "\n".join(lines)


def code_damage(search: SearchDir, record: SearchRecord, code: Path) -> str:
    """Returns what a copy of the frozen code lacks and how to mend it, or "" if it is whole.

    Without one of its modules, a run would import the user's present one.
    """
    if not (lost := _lost_code(record, code)):
        return ""
    problem = f"{code} has lost {', '.join(lost[:_MOST_NAMED])}."
    for copy in search.code, *(run.code for run in search.folders()):
        if not _lost_code(record, copy):
            return f"{problem} Copy the files of {copy} into it, and then `hpcrl resume` the search."
    return f"{problem} Restore that, or start a new search in another --run-dir."


def _lost_code(record: SearchRecord, code: Path) -> list[str]:
    return [name for name in record.code_files if not (code / name).is_file()]


def require_whole(damage: str) -> None:
    if damage:
        raise InputError(damage)
