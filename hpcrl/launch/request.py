"""What a user asks to start, checked against the run directory before anything in it changes."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hpcrl.config import Config
from hpcrl.config.changes import Changes, defines_experiment, describe, differences, is_fixed
from hpcrl.config.loading import load
from hpcrl.errors import InputError
from hpcrl.launch.preflight import preflight
from hpcrl.launch.status import read_status
from hpcrl.placement import MAIN_GROUP
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.code import freeze
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RUNS, Launch, Owner, RunDir


@dataclass(frozen=True)
class Request:
    run: RunDir
    config: Config
    changes: Changes  # from the config that the run directory holds
    cwd: str
    config_file: Path | None
    keeps_code: bool  # the run's frozen code stays, where otherwise today's is frozen
    check: bool
    epoch: int  # the latest when the request was checked

    @classmethod
    def from_config(
        cls,
        source: Path | Mapping[str, Any],
        run_dir: Path | None,
        overrides: Mapping[str, Any],
        *,
        check: bool,
    ) -> Self:
        config = load(source, overrides)
        run, changes = RunDir(run_dir or RUNS / config.name), {}
        if run.exists():
            changes = differences(RunDir.open(run.path).config(), config)
            if other := {key: change for key, change in changes.items() if defines_experiment(key)}:
                raise InputError(
                    f"{run.path} holds another run ({describe(other)}). Choose another --run-dir or name, "
                    "or change this run with `hpcrl resume --set`."
                )
        else:
            run.require_room()
        file = source if isinstance(source, Path) else None
        return cls(run, config, changes, str(Path.cwd()), file, False, check, run.latest_epoch())

    @classmethod
    def from_run(cls, run: RunDir, overrides: Mapping[str, Any], *, check: bool) -> Self:
        old = run.config()
        if overrides.get("algo.name", old.algo.name) != old.algo.name:
            raise InputError("algo.name cannot change in mid-run. Start a new run for that.")
        config = load(old.model_dump(), overrides)
        changes = differences(old, config)
        if fixed := {key: change for key, change in changes.items() if is_fixed(key, old)}:
            raise InputError(
                f"This cannot change in mid-run, as the checkpoints depend on it: {describe(fixed)}. "
                "Start a new run for that."
            )
        return cls(run, config, changes, run.identity().launch.cwd, None, True, check, run.latest_epoch())

    def is_done(self) -> bool:
        """Whether the run has completed by the same stop rules. Raises InputError if it is still live."""
        if not self.run.exists():
            return False
        status = read_status(self.run)
        if status.state in LIVE_STATES and not status.unresponsive:
            where = f"job {status.job_ids[0]}" if status.job_ids else "another process"
            raise InputError(
                f"{self.run.path} is already {status.state}, in {where}. "
                "Watch it with `hpcrl status`, or end it first with `hpcrl stop`."
            )
        return status.state == "completed" and not any(key.startswith("stop.") for key in self.changes)

    @contextlib.contextmanager
    def checked(self) -> Iterator[tuple[Path, int]]:
        """The code to train with, and the estimated bytes of a full replay (0 if unchecked)."""
        Checkpoints(self.run.checkpoints(MAIN_GROUP)).require_known_format()
        with tempfile.TemporaryDirectory() as folder:
            code = self.run.code if self.keeps_code else Path(folder)
            if not self.keeps_code:
                freeze(self.config, self.config_file, code)
            yield code, preflight(self.config, code, self.cwd) if self.check else 0

    @contextlib.contextmanager
    def claimed(self, code: Path, launch: Launch, reason: str) -> Iterator[Owner]:
        """Makes the run pending. An InputError in the block puts the directory back as it was."""
        run = self.run
        is_new, had_folder = not run.exists(), run.path.exists()
        try:
            owner = run.claim(after=self.epoch)
        except OSError as error:
            raise InputError(
                f"Cannot write to {run.path}: {error.strerror}. Choose another --run-dir."
            ) from None
        before = {path: path.read_bytes() for path in run.own_files() if path.exists()}
        old_code = None
        if not self.keeps_code:
            with owner.fence.guarding(run.code):
                draft = shutil.copytree(code, owner.fence.folder / "code", copy_function=shutil.copyfile)
                draft.chmod(owner.fence.folder.stat().st_mode)  # a temporary folder is private
                old_code = owner.fence.seize(run.code) if run.code.exists() else None
                draft.rename(run.code)
        owner.set_up(self.config, launch, self.changes, reason)
        try:
            yield owner
        except InputError:
            if is_new:
                run.erase(folder_too=not had_folder)
                raise
            for path, data in before.items():
                owner.fence.write(path, data)
            if old_code:
                owner.fence.remove(run.code)
                old_code.rename(run.code)
            raise
