"""This module holds the code that expands a sweep into one run for each combination of settings."""

import contextlib
import hashlib
import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcrl.client.request import Request
from hpcrl.client.sources import Given, Source
from hpcrl.client.sweep_folders import Wanted, default_folder, run_folders
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.changes import beyond_credentials, differences, short_names
from hpcrl.config.credentials import hidden
from hpcrl.config.forms import shown
from hpcrl.config.loading import UNSET, parse_overrides, parse_value
from hpcrl.config.tune import MAX_RUNS
from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import Profile
from hpcrl.store.rundir import RunDir

Axes = dict[str, list[Any]]  # dotted key -> its values


def parse_seeds(text: str) -> list[int]:
    """Returns the seeds in text such as `0-4` or `1,5,7-9`. Ranges include both ends."""
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"--seeds {text!r} must be numbers or rising ranges, such as 0-4 or 1,5,7-9.")
        _require_few(len(seeds) + len(span))
        seeds += span
    return seeds


def parse_axes(sweeps: Sequence[str], seeds: str | None) -> Axes:
    """Returns the values of each swept key, from the options `--sweep KEY=A,B` and `--seeds`."""
    axes: Axes = {}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        values = _split(text)
        if not all(key.split(".")) or not all(value.strip() for value in values):
            raise InputError(f"--sweep {sweep!r} must be KEY=A,B, such as algo.learning_rate=1e-4,3e-4.")
        _add(axes, key.strip(), [parse_overrides([f"{key}={value}"])[key.strip()] for value in values])
    if seeds is not None:
        _add(axes, "seed", parse_seeds(seeds))
    return axes


def given_axes(sweep: Mapping[str, Iterable[Any]], seeds: Iterable[int] | None) -> Axes:
    """Returns the values of each swept key, from the arguments of a Python function."""
    axes: Axes = {}
    for key, values in [*sweep.items(), *([] if seeds is None else [("seed", seeds)])]:
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise InputError(
                f"The values of {key} must be a list or a range, such as [0, 1], not {values!r:.60}."
            )
        listed = list(itertools.islice(values, MAX_RUNS + 1))
        if not listed:
            raise InputError(f"{key} is swept over no value. Give at least one.")
        _require_few(len(listed))
        _add(axes, key, [value.item() if isinstance(value, np.generic) else value for value in listed])
    return axes


def _add(axes: Axes, key: str, values: list[Any]) -> None:
    if key in axes:
        raise InputError(f"{key} is swept twice. Give all its values at once.")
    axes[key] = list({repr(value): value for value in values}.values())


def _split(text: str) -> list[str]:
    """Splits the text at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?<![^\s,(\[{=:])(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|.""", text, re.S):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _require_few(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That is {runs:,} runs, and a sweep may have {MAX_RUNS:,}. Split it.")


def _text(value: Any) -> str:
    """Returns the value as a user would type it. A string is quoted only if it would be misread otherwise."""
    return value if isinstance(value, str) and parse_value(value) == value else repr(value)


def folder_name(combination: Mapping[str, Any]) -> str:
    """Returns a readable name that is safe in any shell and file system, and that shows no credential."""
    names = short_names(list(combination))
    exact = ",".join(f"{names[key]}={_text(shown(value))}" for key, value in hidden(combination).items())
    safe = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.A)[:150]
    return (
        safe if safe == exact else f"{safe}-{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:6]}"
    )


def requests(
    sources: Sequence[Given],
    folder: Path | None,
    overrides: Mapping[str, Any],
    axes: Axes,
    profile: Profile,
    *,
    check: bool,
) -> list[Request]:
    """Returns a request for each config and combination of the values in `axes`, each in a subfolder."""
    began = time.time()
    _require_few(len(sources) * math.prod(map(len, axes.values())))
    if both := axes.keys() & overrides.keys():
        raise InputError(f"{both.pop()} is both set and swept. Leave one out.")
    first = {key: values[0] for key, values in axes.items()}
    readers = [Source(source, {**overrides, **first}) for source in sources]
    configs = [reader.load(_for_its_algorithm({**overrides, **first}, axes)) for reader in readers]
    names = [config.name for config in configs]
    if len(set(names)) < len(names):
        raise InputError(
            f"Two of the configs are named {Counter(names).most_common(1)[0][0]}. Give each its own name."
        )
    folder = folder or default_folder(names)
    _require_folder(folder)
    wanted: dict[str, tuple[Source, Wanted]] = {}
    for reader, config in zip(readers, configs, strict=True):
        own = {"seed": [config.seed]} | ({"name": [config.name]} if sources[1:] else {}) | axes
        keys = sorted(own, key=lambda key: (key == "seed", key != "name" or not sources[1:], key))
        for values in itertools.product(*map(own.__getitem__, keys)):
            settings = _for_its_algorithm({**overrides, **dict(zip(keys, values, strict=True))}, axes)
            combination = {key: settings[key] for key in keys if settings.get(key, UNSET) is not UNSET}
            name = folder_name(combination)
            with _naming(name):
                loaded = reader.load(settings, profile.config_defaults, trains=True)
            wanted[repr(combination)] = reader, Wanted(loaded, name)
    paths = run_folders(folder, [run for _, run in wanted.values()], axes)
    found = []
    for (reader, run), path in zip(wanted.values(), paths, strict=True):
        with _naming(path.name):
            request = Request.from_loaded(run.config, reader, path, profile, check=check)
        found.append(replace(request, began=began))
    return found


def repeats(
    runs: Sequence[RunDir], folder: Path, overrides: Mapping[str, Any], profile: Profile, *, check: bool
) -> list[Request]:
    """Returns a request to repeat each of a sweep's runs, under its own name in `folder`."""
    _require_few(len(runs))
    _require_folder(folder)
    found = []
    for run in runs:
        with _naming(run.path.name):
            found.append(
                Request.from_config(run.path, folder / run.path.name, overrides, profile, check=check)
            )
    originals: dict[str, RunDir] = {}  # by the config of their repeat
    for run, request in zip(runs, found, strict=True):
        twin = originals.setdefault(repr(request.config.model_dump()), run)
        if overrides and (keys := beyond_credentials(differences(twin.config(), run.config()))):
            raise InputError(
                f"The repeats of {twin.path} and {run.path} would be the same run, as they would no longer "
                f"differ in {', '.join(keys)}. Leave that setting out, or name one run to repeat."
            )
    return found


def _require_folder(folder: Path) -> None:
    if RunDir(folder).exists():
        raise InputError(f"{folder} is a single run, so a sweep cannot go there. Choose another --run-dir.")


@contextlib.contextmanager
def _naming(run_name: str) -> Iterator[None]:
    """Makes an InputError in the block say which run it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}\n(in the sweep's run {run_name}; nothing was queued)") from None


def _for_its_algorithm(settings: dict[str, Any], axes: Axes) -> dict[str, Any]:
    """Returns one run's overrides, changed to remove the keys that only the sweep's other algorithms have."""
    swept = {name: ALGO_CONFIGS[name] for name in map(str, axes.get("algo.name", [])) if name in ALGO_CONFIGS}
    if not (own := swept.get(str(settings.get("algo.name")))):
        return settings
    others = {
        f"algo.{key}" for one in swept.values() for key in one.model_fields.keys() - own.model_fields.keys()
    }
    kept = {key: value for key, value in settings.items() if ".".join(key.split(".")[:2]) not in others}
    return kept | dict.fromkeys(others, UNSET)
