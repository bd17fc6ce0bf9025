"""Holds the files of a search: search.json in its folder, and trial.json in each of its runs.

No file has two writers that depend on each other, so a search's jobs need no lock. Its commands take turns.
"""

import contextlib
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from hpcrl.config.algos.transitions import FIRST_HINDSIGHT_STEPS
from hpcrl.config.class_answers import ClassAnswer
from hpcrl.config.tune import TuneConfig
from hpcrl.core.errors import InputError
from hpcrl.core.processes import Process, find, host_name, this_process
from hpcrl.store.files import FORMAT, Fence, names_in, read_json, to_json
from hpcrl.store.identity import Identity, Origin
from hpcrl.store.rundir import RunDir

Values = dict[str, Any]  # dotted key -> value

_RUN_NAME = re.compile(r"trial=([0-9]+),seed=([0-9]+)")
# What a command writes into a new run's folder before run.json.
_SET_UP_NAME = re.compile(
    r"epochs|requests|logs|code|trial\.json|config\.json|secret|\.reserve|\.draft-[0-9]+"
)


class Exploit(Struct, frozen=True):
    """One step of a lineage: a run took the weights that its parent had at a comparison, and new values."""

    comparison: int
    env_steps: int
    parent: int
    parent_comparison: int
    values: Values


class TrialRecord(Struct, kw_only=True):
    """The contents of trial.json. After the run's creation, only its coordinator writes them."""

    format: int = FORMAT
    number: int
    values: Values  # as they were drawn
    score: float | None = None  # the latest
    scores: list[float | None] = []  # at comparison 1, 2 and so on
    is_nan: bool = False  # the metric's latest value is not a finite number, so there is no `score`
    nan_at: list[int] = []  # the comparisons at which that was so
    retest_score: float | None = None  # of the weights that earned `score`, on episodes that rank nothing
    judged: int = 0  # the last comparison on which the scheduler has decided
    pruned: str | None = None  # the reason
    exploits: list[Exploit] = []
    has_left: bool = False  # it ended, and was then resumed with other settings, which the search ignores

    def values_before(self, comparison: float = float("inf")) -> Values:
        """Returns the values with which the run trained up to that comparison, by default the latest."""
        return [self.values, *(one.values for one in self.exploits if one.comparison < comparison)][-1]


def trial_path(run: RunDir) -> Path:
    return run.path / "trial.json"


def read_trial(run: RunDir) -> TrialRecord | None:
    """Returns the run's trial.json, or None if that is lost or the run is not in a search's folder."""
    try:
        return read_json(trial_path(run), TrialRecord) if SearchDir.of([run]) else None
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def has_identity(run: RunDir) -> bool:
    """Returns whether the run's run.json is there and undamaged."""
    try:
        read_json(run.path / "run.json", Identity)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return False
    return True


def is_unbegun(run: RunDir) -> bool:
    """Returns whether the folder holds only what a command that was killed while creating the run leaves."""
    if not run.path.is_dir() or run.path.is_symlink() or names_in(run.logs):
        return False
    trial = read_trial(run)
    has_scores = trial is not None and (trial.score is not None or trial.is_nan or bool(trial.scores))
    return not has_scores and all(map(_SET_UP_NAME.fullmatch, names_in(run.path)))


def snapshot_folder(run: RunDir) -> Path:
    return run.path / "population"


def snapshot_path(run: RunDir, comparison: int) -> Path:
    """Returns the file with the weights and optimisers that a member of a population had at a comparison."""
    return snapshot_folder(run) / f"{comparison}.safetensors"


class SearchRecord(Struct, kw_only=True):
    """The contents of search.json. Only commands write them."""

    format: int = FORMAT
    config: dict[str, Any]  # as the user wrote it, because a default may depend on a key that is searched
    origin: Origin  # of the frozen code
    code_files: list[str] = msgspec.field(default_factory=lambda: ["origins.json"])  # paths within code/
    class_answers: dict[str, ClassAnswer] = {}  # of each user's algorithm, as far as all trials share them
    # As measured at the start, the most for any value in the space. Earlier releases did not measure it.
    hindsight_steps: int | None = FIRST_HINDSIGHT_STEPS

    @property
    def tune(self) -> TuneConfig:
        return TuneConfig.model_validate(self.config["tune"])


class _Foreground(Struct):
    process: Process
    folder: str | None = None  # of its search, as the file is also in any copy of that
    format: int = FORMAT


class SearchDir:
    """The folder of a search, which is also a sweep's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.file = self.path / "search.json"
        self.code = self.path / "code"
        self.best = self.path / "best.py"
        self.drafts = self.path / ".drafts"
        self._stop, self._foreground = self.path / "stop", self.path / "process.json"

    @classmethod
    def of(cls, runs: list[RunDir]) -> list["SearchDir"]:
        """Returns the searches that any of the runs belong to."""
        folders = dict.fromkeys(run.path.parent for run in runs if _RUN_NAME.fullmatch(run.path.name))
        return [search for search in map(cls, folders) if search.exists()]

    def exists(self) -> bool:
        """Returns whether the folder is a search's. In a sweep's, search.json could be the user's own."""
        if not (self.drafts.is_dir() or (self.code / "origins.json").is_file()):
            return False
        return self.file.is_file() or any(trial_path(run).is_file() for run in self.folders())

    def has_begun(self) -> bool:
        """Returns whether the folder is a search's that has a run, or what a purge has left of one."""
        return self.exists() and not all(map(is_unbegun, self.folders()))

    def require_unused(self) -> None:
        """Raises `InputError` if a new search in this folder would overwrite something, or mix with it."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose another --run-dir.")
        if RunDir(self.path).exists() or RunDir.within(self.path):
            raise InputError(f"{self.path} holds a run or a sweep. Choose another --run-dir.")
        own = (
            self.file,
            self.code,
            self.best,
            self._stop,
            self._foreground,
            *(run.path for run in self.folders()),
        )
        if not self.exists() and (taken := [path.name for path in own if path.exists()]):
            raise InputError(f"{self.path} already has {', '.join(taken)}. Choose another --run-dir.")
        if self.exists():
            self.record()  # which shows that search.json and code/ are hpcrl's own
            if self.best.exists():
                raise InputError(
                    f"{self.path} holds the code and the best.py of a search whose runs are gone. Choose "
                    "another --run-dir."
                )

    def remove_unbegun(self) -> None:
        for run in filter(is_unbegun, self.folders()):
            shutil.rmtree(run.path)

    def erase(self) -> None:
        """Deletes the files of a search, unless it has begun."""
        if not self.has_begun():
            self.remove_unbegun()
            shutil.rmtree(self.code, ignore_errors=True)
            self.file.unlink(missing_ok=True)

    def record(self) -> SearchRecord:
        try:
            return read_json(self.file, SearchRecord)
        except (FileNotFoundError, msgspec.DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(
                f"Cannot read {self.file} ({cause}). Restore it, or start a new search in another --run-dir. "
                "Commands still work on each run's own folder."
            ) from None

    def save_record(self, record: SearchRecord) -> None:
        self.write(self.file, to_json(record))

    def write(self, path: Path, data: bytes) -> None:
        self.drafts.mkdir(parents=True, exist_ok=True)
        Fence(self.drafts).write(path, data, private=True)  # most hold the config

    def new_draft(self) -> Path:
        return self.drafts / uuid.uuid4().hex

    def run(self, trial: int, seed: int) -> RunDir:
        return RunDir(self.path / f"trial={trial:03d},seed={seed}")

    def folders(self) -> list[RunDir]:
        """Returns the runs' folders, by trial and seed. A killed command may have left one empty."""
        found = filter(None, map(_RUN_NAME.fullmatch, names_in(self.path)))
        return [self.run(*key) for key in sorted((int(one[1]), int(one[2])) for one in found)]

    def runs(self) -> list[RunDir]:
        return list(filter(has_identity, self.folders()))

    @contextlib.contextmanager
    def in_foreground(self) -> Iterator[None]:
        """Records for the length of the block that this process starts the search's trials."""
        process = this_process("search", "sweep")
        self.write(self._foreground, to_json(_Foreground(process, str(self.path.resolve()))))
        try:
            yield
        finally:
            if self._foreground_process() == process:  # a command on another host may have taken over
                self._foreground.unlink(missing_ok=True)

    def _foreground_process(self) -> Process | None:
        try:
            foreground = read_json(self._foreground, _Foreground)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return None if self._is_copy_of(foreground.folder) else foreground.process

    def _is_copy_of(self, folder: str | None) -> bool:
        """Returns whether the folder in which this search once lay still holds a search, but not this one."""
        with contextlib.suppress(OSError):  # it has moved, or this host mounts it elsewhere
            return folder is not None and not self.path.samefile(folder) and SearchDir(Path(folder)).exists()
        return False

    @property
    def has_foreground(self) -> bool:
        """Returns whether a process on this host is in `in_foreground`."""
        process = self._foreground_process()
        return process is not None and find(process) is not None

    @property
    def may_have_foreground_elsewhere(self) -> bool:
        """Returns whether a process on another host, which cannot be checked, has entered `in_foreground`."""
        process = self._foreground_process()
        return process is not None and process.host != host_name()

    @property
    def is_stopped(self) -> bool:
        """Returns whether `hpcrl stop` has forbidden new trials."""
        return self._stop.name in names_in(self.path)  # listing gets past NFS's cache

    def request_stop(self) -> None:
        self._stop.write_text(str(time.time()))
        for run in self.folders():
            if not has_identity(run):  # `hpcrl stop` does not list it, but it may still be training
                with contextlib.suppress(OSError):
                    run.request_stop()

    def drop_stop_request(self) -> None:
        self._stop.unlink(missing_ok=True)
