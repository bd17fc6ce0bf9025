"""Finds the folder of a sweep, and that of each of its runs. A run is known by its config."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpcrl.config import Config
from hpcrl.config.changes import defines_experiment, flat
from hpcrl.config.class_answers import as_given
from hpcrl.config.credentials import without_sure_credentials
from hpcrl.config.forms import untyped
from hpcrl.core.errors import InputError
from hpcrl.spaces.spec import is_within
from hpcrl.store.continuation import KEPT_KEYS, continuing
from hpcrl.store.identity import Identity
from hpcrl.store.rundir import RUNS, RunDir

Settings = dict[str, Any]  # a whole config, by dotted keys


class Wanted(NamedTuple):
    """A run that a sweep should have."""

    config: Config
    name: str  # for its folder, if it is new


class _Stored(NamedTuple):
    """A run that the sweep's folder has."""

    run: RunDir
    config: Config
    identity: Identity
    settings: Settings
    first_settings: Settings  # before any change in mid-run


def default_folder(names: Sequence[str]) -> Path:
    """Returns the folder for a sweep of the configs with these names, or that of an earlier sweep of some."""
    folder = RUNS / f"{'-'.join(names):.100}-sweep"
    if folder.exists():
        return folder
    name = "|".join(map(re.escape, names))
    earlier = [
        path
        for path in sorted(RUNS.glob("*-sweep"))
        if re.fullmatch(f"(({name})-)+sweep", path.name)
        and any(run.config().name in names for run in RunDir.within(path))
    ]
    if len(earlier) > 1:
        raise InputError(
            f"These configs have runs in {' and '.join(map(str, earlier))}. Move the runs into one folder, "
            "under any names, and give it as --run-dir. To train them all anew, give a new --run-dir."
        )
    return earlier[0] if earlier else folder


def run_folders(folder: Path, wanted: Sequence[Wanted], swept: Collection[str]) -> list[Path]:
    """Returns the folder of each wanted run: that of the run with its config, or else a free one."""
    stored = {run.path.name: _read(run) for run in RunDir.within(folder)}
    alike = defaultdict(list)
    for candidate in stored.values():
        alike[_experiment(candidate.config)].append(candidate)
    names: dict[int, str] = {}
    # Runs that have the expected name are matched first, so that no other takes their folder.
    for index, (config, name) in enumerate(wanted):
        if name in stored and name not in names.values() and _began_as(stored[name], config, swept):
            names[index] = name
    for index, (config, name) in enumerate(wanted):
        if index in names:
            continue
        taken = set(names.values())
        matches = _matches(alike[_experiment(config)], config, swept)
        free = [run.path.name for run in matches if run.path.name not in taken]
        names[index] = free[0] if free else _unused(name, taken | stored.keys())
    return [folder / names[index] for index in range(len(wanted))]


def _settings(config: Config) -> Settings:
    settings = flat(without_sure_credentials(as_given(config).model_dump()))
    return settings | {"env.return_weights": config.return_weights}


def _read(run: RunDir) -> _Stored:
    config, identity = as_given(run.config()), run.identity()
    settings = _settings(config)
    first = dict(settings)
    for change in reversed(identity.changes):
        first |= {key: without_sure_credentials(old, key) for key, (old, _) in change.keys.items()}
    return _Stored(run, config, identity, settings, first)


def _experiment(config: Config) -> str:
    """Returns text that is the same for all configs that could continue one run."""
    settings = flat(without_sure_credentials(untyped(as_given(config).model_dump())))
    defining = {
        key: value
        for key, value in settings.items()
        if defines_experiment(key) and value is not None and key not in KEPT_KEYS
    }
    return json.dumps(defining, sort_keys=True)


def _differing(stored: _Stored, config: Config) -> tuple[set[str], set[str]]:
    """Returns the keys in which the config, were it to continue the run, differs from it at first and now."""
    settings = _settings(continuing(config, stored.config, stored.identity))
    at_first, now = (
        {key for key in its | settings if its.get(key) != settings.get(key)}
        for its in (stored.first_settings, stored.settings)
    )
    return at_first, now


def _is_swept(key: str, swept: Collection[str]) -> bool:
    """Returns whether the key lies within a swept one, or holds one, as a list of wrappers may."""
    return any(is_within(key, axis) or is_within(axis, key) for axis in swept)


def _began_as(stored: _Stored, config: Config, swept: Collection[str]) -> bool:
    """Returns whether the run began with the config's swept values, and is or was its experiment."""
    at_first, now = _differing(stored, config)
    if any(_is_swept(key, swept) for key in at_first):
        return False
    return not any(map(defines_experiment, at_first & now))


def _matches(alike: Sequence[_Stored], config: Config, swept: Collection[str]) -> list[RunDir]:
    """Returns the runs of the config's experiment that the config stands for, the most advanced first."""
    # Runs of one experiment may come from an earlier sweep of a key such as stop.env_steps.
    varied = {
        key
        for stored in alike
        for key in stored.settings
        if stored.settings[key] != alike[0].settings.get(key)
    }
    runs = []
    for stored in alike:
        at_first, now = _differing(stored, config)
        is_other = any(defines_experiment(key) or _is_swept(key, swept) or key in varied for key in now)
        took_value_later = any(defines_experiment(key) and _is_swept(key, swept) for key in at_first)
        if not is_other and not took_value_later:
            runs.append(stored.run)
    return sorted(runs, key=lambda run: -run.record().main.progress.env_steps)


def _unused(name: str, taken: Collection[str]) -> str:
    unused, number = name, 1
    while unused in taken:
        number += 1
        unused = f"{name}+{number}"
    return unused
