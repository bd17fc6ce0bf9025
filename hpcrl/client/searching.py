"""Checks a search, and finds the runs with which it starts or goes on."""

import contextlib
import itertools
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from hpcrl.checks.preflight import class_answer
from hpcrl.checks.search import checked_space
from hpcrl.client import control
from hpcrl.client.request import Frozen, Request, Shared
from hpcrl.client.staleness import changed_weights
from hpcrl.client.where import Where
from hpcrl.compat.loading import read_any
from hpcrl.config import Config
from hpcrl.config.algo_base import UnresolvedAlgoConfig
from hpcrl.config.changes import beyond_credentials, changes_scores, describe, differences
from hpcrl.config.class_answers import ClassAnswer, answered, shared_answer
from hpcrl.config.loading import load, plain_config
from hpcrl.core.errors import InputError
from hpcrl.platforms.run_status import read_statuses
from hpcrl.platforms.search_status import has_jobs
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.site_python import python_of
from hpcrl.search.damage import code_damage, require_whole, trial_damage
from hpcrl.search.supply import missing_runs
from hpcrl.search.trials import read_trials
from hpcrl.store.code import freeze
from hpcrl.store.copies import copy_code
from hpcrl.store.digests import code_digest, data_digest, has_other_datasets
from hpcrl.store.identity import Launch, Site, SlurmOptions
from hpcrl.store.inputs import freeze_inputs
from hpcrl.store.migrations import search_config
from hpcrl.store.provenance import origin
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RUNS, RunDir
from hpcrl.store.search_starts import cannot_write, next_start, taking_turn
from hpcrl.store.searches import SearchDir, SearchRecord
from hpcrl.store.untyped_runs import as_stored


def default_folder(name: str) -> Path:
    return RUNS / f"{name}-search"


@dataclass
class SearchStart:
    """The runs with which a search starts or goes on, which have passed the checks of its space."""

    search: SearchDir
    record: SearchRecord
    code: Path
    requests: list[Request]
    where: Where
    number: int  # of this start, which fails if another command has taken that number

    @contextlib.contextmanager
    def written(self) -> Iterator[None]:
        """Writes the search's own files. An InputError or Ctrl-C in the block puts them back."""
        search = self.search
        with taking_turn(search, self.number):
            before = search.record() if search.has_begun() else None
            if not before:
                search.require_unused()  # again, as the checks may have taken minutes
            try:
                self._write(is_new=before is None)
                yield
            except (InputError, KeyboardInterrupt):
                if before:
                    search.save_record(before)
                else:
                    search.erase()
                raise

    def _write(self, *, is_new: bool) -> None:
        search = self.search
        try:
            search.save_record(self.record)
        except OSError as error:
            raise cannot_write(search, error) from None
        if is_new:
            shutil.rmtree(search.code, ignore_errors=True)  # what a killed command has left
            copy_code(self.code, search.code)
        if any(request.starts_trials for request in self.requests):
            control.end_jobs(search)  # such as a spare that is still queued
            search.remove_unbegun()
            search.drop_stop_request()


@contextlib.contextmanager
def starting(
    source: Path | Mapping[str, Any],
    folder: Path | None,
    overrides: Mapping[str, Any],
    profile: Profile,
    where: Where,
    *,
    check: bool,
) -> Iterator[SearchStart]:
    """Checks a config's search, and yields its start. If the folder holds that search, it goes on."""
    data = plain_config(
        read_any(source, overrides, ["tune"], trains=True), overrides, profile.config_defaults
    )
    data, variants = checked_space(data, overrides)
    config, file = load(data), source if isinstance(source, Path) else None
    search, cwd = SearchDir(folder or default_folder(config.name)), Path.cwd()
    number = next_start(search)
    python = python_of(profile.site, set_up=where.platform == "slurm")
    answers = _class_answers([config, *variants], file, python, check=check)
    config, *variants = (answered(variant, answers) for variant in (config, *variants))
    with tempfile.TemporaryDirectory() as temporary:
        freeze(config, file, code := Path(temporary), variants)
        if search.has_begun():
            _require_same_code_and_data(search, code, config, variants)
            yield _continued(search, data, profile, where, number, check=check)
            return
        freeze_inputs(config, code)
        digests = code_digest(code, config), data_digest(code, config, cwd)
        record = SearchRecord(
            config=data,
            class_answers=answers,
            origin=origin(file.absolute().parent if file else cwd, *digests),
            code_files=sorted(str(path.relative_to(code)) for path in code.rglob("*") if path.is_file()),
        )
        search.require_unused()
        frozen, shared, options = Frozen(code, record.origin), Shared(), where.options(profile)
        for variant in variants:
            probe = Request(
                RunDir(code / "probe"), variant, str(cwd), profile.site, check=check, frozen=frozen
            )
            with replace(probe, shared=shared).checked(set_up=where.platform == "slurm") as (_, sizes):
                options = options.holding(sizes, keeps_room=True)
        record = msgspec.structs.replace(record, hindsight_steps=max(shared.horizons.values(), default=None))
        start = SearchStart(search, record, code, [], where, number)
        yield _completed(start, str(cwd), profile.site, options, where.runs_per_job or 1)


def _require_same_code_and_data(
    search: SearchDir, code: Path, config: Config, variants: Sequence[Config]
) -> None:
    """Raises InputError unless the search's scores are those of the present code, data and weights."""
    record = search.record()
    require_whole(code_damage(search, record, search.code))
    # A part of the config file may count as code only for the trials that name it.
    naming = {tuple(variant.references): variant for variant in (config, *variants)}.values()
    if any(code_digest(code, variant) != code_digest(search.code, variant) for variant in naming):
        changed = "code"
    elif has_other_datasets([record.origin.data_digest], search.code, config, Path.cwd()):
        changed = "data"
    elif changed_weights(config, search.code):
        changed = "initial weights"
    else:
        return
    raise InputError(
        f"{search.path} holds a search with other {changed}. Choose another --run-dir, or go on with its "
        "own by `hpcrl resume`."
    )


def resuming(
    search: SearchDir,
    overrides: Mapping[str, Any],
    profile: Profile,
    where: Where,
    *,
    check: bool,
) -> SearchStart:
    """Returns the start with which a search goes on, as it last ran except in what `where` says."""
    if where.parallel:
        overrides, where = {**overrides, "tune.parallel": where.parallel}, replace(where, parallel=None)
    number = next_start(search)
    if not search.has_begun():
        raise InputError(f"{search.path} has no trial yet. Start it again with `hpcrl tune`.")
    where = where.after([_last_launch(search)])
    data = plain_config(_as_begun(search, search.record().config), overrides)
    return _continued(search, data, profile, where, number, check=check)


def _last_launch(search: SearchDir) -> Launch:
    """Returns how the search was last started. A run may have been resumed alone since."""
    if not (identities := [run.identity() for run in search.runs()]):
        raise InputError(
            f"No run in {search.path} has a readable run.json. Restore one, or start a new search in another "
            "--run-dir."
        )
    return max(
        identities,
        key=lambda one: (bool(one.launch.packing and one.launch.packing.is_search), one.origins[-1].time),
    ).launch


def _class_answers(
    configs: Sequence[Config], file: Path | None, python: Sequence[str], *, check: bool
) -> dict[str, ClassAnswer]:
    """Returns what each of the users' algorithms says of all these configs, by its name."""
    answers = defaultdict(list)
    for config in configs:
        if isinstance(config.algo, UnresolvedAlgoConfig):
            try:
                answers[config.algo.name].append(class_answer(config, file, None, str(Path.cwd()), python))
            except InputError:
                if check:
                    raise
    return {name: shared_answer(found) for name, found in answers.items()}


def _as_begun(search: SearchDir, written: dict[str, Any]) -> dict[str, Any]:
    """Returns a config with any default that has changed since the search's first trials written out."""
    for run in search.runs():
        with contextlib.suppress(InputError):  # the trial has lost its config.json
            return search_config(written, run.config(), run.identity())
    return written


def _continued(
    search: SearchDir, data: dict[str, Any], profile: Profile, where: Where, number: int, *, check: bool
) -> SearchStart:
    record = search.record()
    before, data = _as_begun(search, record.config), _as_begun(search, data)
    if not all(run.identity().keeps_types for run in search.runs()):
        data = as_stored(data, before)
    changes = differences(load(before), load(data))
    if fixed := {key: change for key, change in beyond_credentials(changes).items() if changes_scores(key)}:
        raise InputError(
            f"This cannot change in the search {search.path}, as its trials would no longer compare: "
            f"{describe(fixed)}. Start a new search in another --run-dir."
        )
    record = msgspec.structs.replace(record, config=data)
    trials = read_trials(search, record.tune)
    require_whole(trial_damage(search, trials))
    if record.tune.trials < (begun := len(trials)):
        raise InputError(
            f"{search.path} has {begun} trials already, and tune.trials is {record.tune.trials}. Raise "
            "that, or go on with `hpcrl resume`."
        )
    control.await_ending_jobs(search.runs())
    runs = search.runs()
    statuses, launch = read_statuses(runs), _last_launch(search)
    config = answered(load(data), record.class_answers)
    if has_other_datasets([record.origin.data_digest], search.code, config, Path(launch.cwd)):
        raise InputError(
            f"The dataset of {search.path} has changed, so its trials would no longer compare. Put the "
            "earlier data back, or start a new search in another --run-dir."
        )
    has_live_run = any(status.state in LIVE_STATES for status in statuses)
    is_live = has_live_run and has_jobs(search)
    is_in_foreground = search.has_foreground or (has_live_run and search.may_have_foreground_elsewhere)
    if is_in_foreground or (is_live and (changes or not where.platform)):
        raise InputError(
            f"{search.path} is live. Watch it with `hpcrl status`, or end it first with `hpcrl stop`."
        )
    settings = {key: new for key, (_, new) in changes.items()}
    requests = [
        Request.from_run(run, settings, profile, check=check)
        for run, status in zip(runs, statuses, strict=True)
        if (status.state not in ("completed", *LIVE_STATES) or status.unresponsive)
        and not (status.trial and status.trial.has_left)
    ]
    for request in requests:
        require_whole(code_damage(search, record, request.run.code))
    if sum(len(trial.runs) for trial in trials) < record.tune.runs:
        require_whole(code_damage(search, record, search.code))
    start = SearchStart(search, record, search.code, requests, where, number)
    site = launch.site if profile.site == Site() else profile.site
    per_job = where.runs_per_job or launch.runs_per_job
    return _completed(start, launch.cwd, site, where.options(profile, launch.slurm), per_job, is_live=is_live)


def _completed(
    start: SearchStart, cwd: str, site: Site, options: SlurmOptions, per_job: int, *, is_live: bool = False
) -> SearchStart:
    """Adds new runs until all slots have one. If the search `is_live`, its jobs start those themselves."""
    search, record = start.search, start.record
    room = 0 if is_live else max(0, record.tune.runs_at_once - len(start.requests))
    for run, config, trial in itertools.islice(
        missing_runs(search, record, read_trials(search, record.tune)), room
    ):
        frozen = Frozen(start.code, record.origin)
        start.requests.append(Request(run, config, cwd, site, check=False, frozen=frozen, trial=trial))
    shared = Shared()
    start.requests = [
        replace(one, slurm=options, runs_per_job=per_job, starts_trials=not is_live, shared=shared)
        for one in start.requests
    ]
    return start
