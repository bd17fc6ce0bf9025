"""This module holds `Request`, which checks a start against the run directory before anything changes."""

import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from hpcrl.checks.image import SiteChecks
from hpcrl.checks.preflight import PreflightResult, class_answer, horizon, preflight
from hpcrl.client.repeating import Original
from hpcrl.client.sources import Given, Source
from hpcrl.client.staleness import Present, changed_weights, listed
from hpcrl.config import Config
from hpcrl.config.algo_base import UnresolvedAlgoConfig
from hpcrl.config.algos.transitions import lacks_horizon, with_hindsight
from hpcrl.config.changes import (
    Changes,
    beyond_credentials,
    changes_scores,
    defines_experiment,
    describe,
    differences,
    keeping_returns,
    require_changeable,
)
from hpcrl.config.class_answers import ClassAnswer, as_given, with_answer
from hpcrl.config.fields import is_reference
from hpcrl.config.loading import load
from hpcrl.config.validation import as_written
from hpcrl.core.errors import InputError
from hpcrl.league.matchmakers import make_matchmaker
from hpcrl.placement import MAIN_GROUP
from hpcrl.platforms.run_status import Status, read_status
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.site_python import python_of
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.code import freeze, require_frozen
from hpcrl.store.continuation import continuing
from hpcrl.store.copies import copy_code
from hpcrl.store.digests import code_digest, data_digest
from hpcrl.store.files import to_json
from hpcrl.store.identity import Identity, Launch, Origin, Site, Sizes, SlurmOptions
from hpcrl.store.inputs import freeze_inputs, trained_settings
from hpcrl.store.provenance import origin
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RUNS, Owner, RunDir
from hpcrl.store.searches import TrialRecord, read_trial, trial_path

# Keys that a run may change as it goes on, but on which the results that it already has depend.
_RESULT_KEYS = (
    "learner.precision",
    "learner.tf32",
    "eval.episodes",
    "eval.max_episode_steps",
    "eval.epsilon",
    "eval.envs",
)


def _require_comparable(run: RunDir, changes: Changes) -> None:
    """Raises InputError if the changes would give a search a score that its values did not earn."""
    trial, keys = (
        read_trial(run),
        {key: one for key, one in beyond_credentials(changes).items() if changes_scores(key)},
    )
    if trial and keys and not trial.has_left and run.record().state != "completed":
        raise InputError(
            f"{run.path} is an unfinished trial, whose score would no longer compare after this change: "
            f"{describe(keys)}. Let it finish first, or start a new run with init_from."
        )


class Frozen(NamedTuple):
    """Code that has been frozen for new runs, and where it came from."""

    code: Path
    origin: Origin


@dataclass
class Shared:
    """What the requests of one command work out only once, as it is the same for most."""

    answers: dict[str, ClassAnswer] = field(default_factory=dict)
    horizons: dict[str, int] = field(default_factory=dict)
    preflights: dict[str, PreflightResult] = field(default_factory=dict)
    frozen: dict[str, Frozen] = field(default_factory=dict)  # while the request that made it is `checked`
    present: Present = field(default_factory=Present)
    site: SiteChecks = field(default_factory=SiteChecks)
    shown: set[str] = field(default_factory=set)

    def require_datasets_of(self, original: Original, config: Config, cwd: str) -> None:
        """Raises InputError if a repeat would learn from other data than its original, unasked."""
        if "algo.dataset" in original.given or config.algo.datasets() != original.config.algo.datasets():
            return
        if datasets := self.present.changed_datasets(original.run, cwd):
            raise InputError(
                f"The data of {original.run.path} has changed since it trained: {listed(datasets)}. Put the "
                "earlier data back, or name the data to train on with --set algo.dataset=PATH."
            )

    def warn(self, text: str) -> None:
        """Prints a warning, unless this command has already."""
        if text not in self.shown:
            self.shown.add(text)
            print(f"WARNING: {text}", file=sys.stderr)


@dataclass
class Request:
    """A request describes a run that the user wants to start or continue.

    Callers enter `checked` and then `claimed`. Only `claimed` writes to the run directory.
    """

    run: RunDir
    config: Config
    cwd: str
    site: Site
    _: KW_ONLY
    check: bool
    changes: Changes = field(default_factory=dict)  # compared with the config that the run directory holds
    config_file: Path | None = None
    original: Original | None = None  # that it repeats, in place of a config file and the current code
    keeps_code: bool = False  # whether to keep the run's frozen code, or else freeze the current code
    generation: int = 0  # the run's latest generation when the request was made
    slurm: SlurmOptions = field(default_factory=SlurmOptions)  # for its job, if it is submitted there
    runs_per_job: int = 1  # in a sweep
    starts_trials: bool = False  # its job goes on with further trials of its search
    trial: TrialRecord | None = None  # of a search's new run
    frozen: Frozen | None = None  # in place of the current code
    shared: Shared = field(default_factory=Shared)
    began: float = field(default_factory=time.time)  # an `hpcrl stop` after this Unix time is meant for it
    check_is_due: bool = False  # `checked` has left the check to the job
    versions: dict[str, str] | None = None  # that `checked` has found in the profile's Python

    @classmethod
    def from_config(
        cls,
        given: Given,
        run_dir: Path | None,
        overrides: Mapping[str, Any],
        profile: Profile,
        *,
        check: bool,
    ) -> Self:
        """Returns a request for a config, or for the repeat of a run.

        Raises InputError if the directory holds another experiment.
        """
        began, source = time.time(), Source(given, overrides)
        config = source.load(overrides, profile.config_defaults, trains=True)
        return replace(cls.from_loaded(config, source, run_dir, profile, check=check), began=began)

    @classmethod
    def from_loaded(
        cls, config: Config, source: Source, run_dir: Path | None, profile: Profile, *, check: bool
    ) -> Self:
        """Like `from_config`, for a config that has been read from `source` already."""
        run, changes = RunDir(run_dir or RUNS / config.name), {}
        if original := source.original:
            original.require_apart(run)
        if run.exists():
            old = as_given(RunDir.open(run.path).config())
            config = continuing(config, old, run.identity())
            changes = differences(old, config)
            if other := {
                key: change for key, change in beyond_credentials(changes).items() if defines_experiment(key)
            }:
                raise InputError(
                    f"{run.path} holds another run ({describe(other)}). Choose another --run-dir or name, "
                    "or change this run with `hpcrl resume --set`."
                )
            _require_comparable(run, changes)
        else:
            run.require_unused()
        generation = run.latest_generation()
        return cls(
            run,
            config,
            original.working_folder() if original else str(Path.cwd()),
            profile.site,
            check=check,
            changes=changes,
            config_file=source.file,
            original=original,
            generation=generation,
        )

    @classmethod
    def from_run(cls, run: RunDir, overrides: Mapping[str, Any], profile: Profile, *, check: bool) -> Self:
        """Returns a request to continue `run` with its frozen code and its config plus `overrides`."""
        stored = run.config()
        old = as_given(stored)
        if overrides.get("algo.name", old.algo.name) != old.algo.name:
            raise InputError("algo.name cannot change in mid-run. Start a new run for that.")
        config = load(as_written(old), overrides)
        config = load(as_written(config), keeping_returns(old, config))
        goes_online = getattr(old.algo, "dataset", None) and not getattr(config.algo, "dataset", None)
        goes_online = goes_online and not stored.algo.is_mixing  # such a run drops the dataset
        if goes_online and "algo.replay_capacity" not in overrides and (held := read_status(run).replay_size):
            capacity = held + getattr(stored.algo, "replay_capacity", held)
            config = load(as_written(config), {"algo.replay_capacity": capacity})
        changes = differences(old, config)
        require_changeable(changes, config.algo.unchangeable_keys())
        _require_comparable(run, changes)
        launch = run.identity().launch
        site = launch.site if profile.site == Site() else profile.site  # the site's modules may have changed
        generation = run.latest_generation()
        return cls(
            run,
            config,
            launch.cwd,
            site,
            check=check,
            changes=changes,
            keeps_code=True,
            generation=generation,
        )

    def is_done(self, status: Status | None = None) -> bool:
        """Returns whether the run has completed and its stop rules are unchanged.

        Raises InputError if the run is still live and responsive, or has completed with other code or data
        than this request would give it.
        """
        if not self.run.exists():
            return False
        status = status or read_status(self.run)
        if status.state in LIVE_STATES and not status.unresponsive:
            where = f"job {status.job_ids[0]}" if status.job_ids else "another process"
            raise InputError(
                f"{self.run.path} is already {status.state}, in {where}. "
                "Watch it with `hpcrl status`, or end it first with `hpcrl stop`."
            )
        if status.state != "completed":
            return False
        if not self.keeps_code:
            self._require_same_code_and_data()
        if any(key.startswith("stop.") for key in self.changes):
            return False
        if unmet := {key: change for key, change in self.changes.items() if key.startswith(_RESULT_KEYS)}:
            raise InputError(
                f"{self.run.path} has completed without this change: {describe(unmet)}. "
                "Choose another --run-dir or name. To measure its policy in another way, use `hpcrl eval`."
            )
        return True

    def _require_same_code_and_data(self) -> None:
        run, original = self.run, self.original
        code = self._changed_code()
        weights = original.changed_weights(run) if original else changed_weights(run.config(), run.code)
        data = self.shared.present.changed_datasets(run, self.cwd) + weights
        if code or data:
            raise InputError(
                f"{run.path} has completed, but its {'code' if code else 'data'} has changed since: "
                f"{listed(code + data)}. To train with the change, choose another --run-dir or name. To keep "
                "to the run's own copies of its code and weights, use `hpcrl resume`."
            )

    def _changed_code(self) -> list[str]:
        source = self.original.run if self.original else self.config_file
        return self.shared.present.changed_code(self.run, source)

    @property
    def _has_checkpoint(self) -> bool:
        manifests = self.run.checkpoints(MAIN_GROUP).glob("*/manifest.json")
        return self.run.exists() and bool(self.run.record().main.checkpoint or any(manifests))

    def _check_continuation(self) -> None:
        """Refuses to go on from a checkpoint with other data. Corrected code is taken, and that is said."""
        run, present = self.run, self.shared.present
        if not self._has_checkpoint:
            return
        if "algo.dataset" not in self.changes and (datasets := present.changed_datasets(run, self.cwd)):
            raise InputError(
                f"The data of {run.path} has changed since it last trained: {listed(datasets)}. Put the "
                "earlier data back, or choose another --run-dir. A new run can take the weights by init_from."
            )
        if not self.keeps_code and (code := self._changed_code()):
            self.shared.warn(
                f"Training goes on from a checkpoint that other code made, as this has changed: "
                f"{listed(code)}. To train with the new code alone, choose another --run-dir."
            )

    @contextlib.contextmanager
    def checked(self, *, set_up: bool = False) -> Iterator[tuple[Path, Sizes]]:
        """Runs the preflight check, and yields the code's folder and the sizes that the run needs memory for.

        The sizes are 0 if the check is off. Pass `set_up` for a run that goes into a job, so that the check
        runs after the profile's setup lines.
        """
        Checkpoints(self.run.checkpoints(MAIN_GROUP)).require_known_format()
        if self.run.exists() and self.run.identity().replay_deleted:
            raise InputError(
                f"`hpcrl clean` has deleted the replay of {self.run.path}, so it cannot go on as it was. To "
                "train further from its weights, start a new run with init_from."
            )
        if self.keeps_code:
            require_frozen(self.run.code)
        self._check_continuation()
        self.versions = self.shared.site.versions(
            self.site, self.config, self.run.path, self.cwd, set_up=set_up, check=self.check
        )
        self._ask_class(python_of(self.site, set_up=set_up))
        if self.original:
            self.shared.require_datasets_of(self.original, self.config, self.cwd)
        if (league := self.config.league) and not is_reference(league.matchmaker):  # even without the check
            make_matchmaker(league)
        with contextlib.ExitStack() as stack:
            code = self.run.code if self.keeps_code else (self.frozen or self._freeze(stack)).code
            self._measure_horizon(code, python_of(self.site, set_up=set_up))
            if not self.check:
                yield code, Sizes()
                return
            self.shared.site.require_coordinator(self.site, self.config, code, self.cwd, set_up=set_up)
            if self.versions is None:  # the roles' Python starts only in the job
                self.check_is_due = True
                yield code, Sizes()
                return
            # The key holds only what the check depends on, so most runs of a sweep share one check.
            sources = tuple(hash(path.read_bytes()) for path in sorted(code.rglob("*.py")))
            config = self.config
            built_in = config.algo.name, config.algo.optimizer, config.algo.optimizer_kwargs
            hindsight = (relabelling := with_hindsight(config.algo)) and relabelling.hindsight
            algo = (
                config.algo.model_dump() if ":" in config.algo.name else (built_in, config.cadence, hindsight)
            )
            datasets = config.algo.datasets(), config.algo.is_mixing
            inputs = config.inputs, config.policies, datasets, config.callbacks
            sizes, is_new = (
                (config.collector.envs, config.collector.workers, config.learner.envs),
                not self.run.exists(),
            )
            envs = config.env, config.eval.envs, sizes
            idle = config.algo.idle_keys()
            key = repr((envs, config.model, config.league, inputs, algo, idle, self.cwd, sources, is_new))
            if key not in self.shared.preflights:
                self.shared.preflights[key] = preflight(
                    self.config, code, self.cwd, python_of(self.site, set_up=set_up), is_new=is_new
                )
            found = self.shared.preflights[key]
            self.check_is_due = found.is_put_off
            for text in found.warnings:
                self.shared.warn(text)
            yield code, Sizes(found.replay_bytes, found.model_bytes, *found.env_sizes)

    def _ask_class(self, python: Sequence[str]) -> None:
        """Fills in the config of a user's algorithm, with the defaults with which its run has trained."""
        config = self.config
        if not isinstance(config.algo, UnresolvedAlgoConfig) or config.algo.class_facts:
            return
        code = self.run.code if self.keeps_code else self.frozen and self.frozen.code
        earlier = trained_settings(self.run)
        if self.original:
            code, earlier = self.original.run.code, earlier or self.original.class_settings
        key = repr((config.model_dump(exclude={"name", "seed"}), self.config_file, code, earlier))
        if key not in self.shared.answers:
            try:
                self.shared.answers[key] = class_answer(
                    config, self.config_file, code, self.cwd, python, earlier
                )
            except InputError:
                if self.check and self.versions is not None:
                    raise
                return  # the class may be importable only in the job, which reports any mistake
        self.config = with_answer(config, self.shared.answers[key])
        require_changeable(self.changes, self.config.algo.unchangeable_keys())

    def _measure_horizon(self, code: Path, python: Sequence[str]) -> None:
        """Fills in algo.hindsight_steps. The run stores it, as all its unrolls must be equally long."""
        config = self.config
        if not lacks_horizon(config.algo):
            return
        sources = [path.read_bytes() for path in sorted(code.rglob("*.py"))]
        key = repr((config.env, dict(config.algo)["hindsight"], self.cwd, list(map(hash, sources))))
        if key not in self.shared.horizons:
            self.shared.horizons[key] = horizon(config, code, self.cwd, python)
        self.config = load(as_written(config), {"algo.hindsight_steps": self.shared.horizons[key]})

    def _freeze(self, stack: contextlib.ExitStack) -> Frozen:
        """Returns the current code or the original's, which stays frozen until the stack closes."""
        if self._frozen_key not in self.shared.frozen:
            code = Path(stack.enter_context(tempfile.TemporaryDirectory()), "code")
            folder = self.config_file.absolute().parent if self.config_file else Path(self.cwd)
            if self.original:
                self.original.copy_to(code, self.config)
            else:
                code.mkdir()
                freeze(self.config, self.config_file, code)
            freeze_inputs(self.config, code, self.run.code)
            start = self._origin(code, (self.original and self.original.origin) or folder)
            self.shared.frozen[self._frozen_key] = Frozen(code, start)
            stack.callback(self.shared.frozen.pop, self._frozen_key)
        return self.shared.frozen[self._frozen_key]

    @property
    def _frozen_key(self) -> str:
        config = self.config
        own_inputs = self.run.path if config.inputs and self.run.exists() else None
        source = self.original.run.path if self.original else self.config_file
        return repr((source, config.references, config.inputs, own_inputs, config.algo.datasets()))

    def _origin(self, code: Path, source: Path | Origin) -> Origin:
        return origin(source, code_digest(code, self.config), data_digest(code, self.config, Path(self.cwd)))

    def copied_to(self, folder: Path) -> Self:
        """Returns the same request for a copy of the run's small files, so that a dry run changes nothing."""
        for file in filter(Path.exists, self.run.own_files()):
            shutil.copy(file, folder)
        return replace(self, run=RunDir(folder), keeps_code=False, generation=0)

    @contextlib.contextmanager
    def claimed(self, code: Path, launch: Launch, reason: str, run_id: str | None = None) -> Iterator[Owner]:
        """Claims the run directory, writes the code and config, marks the run pending, and yields its owner.

        An InputError or Ctrl-C in the block puts the directory back as it was.
        """
        run = self.run
        if not launch.kubernetes:
            run.require_data()
        is_new, made = not run.exists(), [path for path in (run.path, *run.path.parents) if not path.exists()]
        try:
            owner = run.claim(after=self.generation)
        except OSError as error:
            raise InputError(
                f"Cannot write to {run.path}: {error.strerror}. Choose another --run-dir."
            ) from None
        before = {path: path.read_bytes() for path in run.own_files() if path.exists()}
        old_code = None
        if not self.keeps_code:
            with owner.fence.guarding(run.code):
                draft = owner.fence.folder / "code"
                copy_code(code, draft)
                old_code = owner.fence.move_in(run.code) if run.code.exists() else None
                draft.rename(run.code)
        identity = Identity.new(launch, run_id) if is_new else run.identity()
        if frozen := self.frozen or next(
            (one for one in self.shared.frozen.values() if one.code == code), None
        ):
            start = msgspec.structs.replace(frozen.origin, time=time.time())
        else:
            start = self._origin(run.code, identity.origins[-1] if identity.origins else Path(self.cwd))
        start = msgspec.structs.replace(
            start,
            from_start=not self._has_checkpoint,
            versions=self.versions or start.versions,
            repeat_of=str(self.original.run.path) if self.original else None,
        )
        identity.launch, identity.origins = launch, [*identity.origins, start]
        identity.check_is_due = self.check_is_due
        if self.trial:
            owner.fence.write(trial_path(run), to_json(self.trial), private=True)
        owner.set_up(self.config, identity, self.changes, reason, self.began)
        try:
            yield owner
        except (InputError, KeyboardInterrupt):
            if self.trial:
                trial_path(run).unlink()
            if is_new:
                run.erase(made)
                raise
            for path, data in before.items():
                owner.fence.write(path, data, private=True)
            if old_code:
                owner.fence.remove(run.code)
                old_code.rename(run.code)
            raise
