"""Finds what differs between two runs, for `hpcrl diff`. It reads their files and runs none of their code."""

import difflib
import hashlib
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpcrl.config import Config
from hpcrl.config.algo_base import UnresolvedAlgoConfig
from hpcrl.config.changes import differences, flat
from hpcrl.config.credentials import HIDDEN, SHORTEST, credentials_of, hidden, shareable
from hpcrl.config.validation import validate
from hpcrl.core.errors import InputError
from hpcrl.results.experiments import history
from hpcrl.store.code import require_frozen
from hpcrl.store.copies import FROZEN_CONFIG
from hpcrl.store.inputs import trained_settings
from hpcrl.store.packages import package_differences, trained_with
from hpcrl.store.rundir import RunDir, input_path

Pairs = dict[str, list[Any]]  # a name -> what the first run has, and what the second has


class RunDiff(Struct, kw_only=True):
    """What `hpcrl diff --json` prints. A part is empty if the runs agree in it."""

    runs: list[str]
    config: Pairs  # values as config.json stores them
    code: dict[str, str]  # a frozen file -> its unified diff
    data: Pairs  # digests
    packages: Pairs
    notes: list[str]  # on what happened in mid-run, and on what could not be compared


def diff_runs(first: RunDir, second: RunDir) -> RunDiff:
    runs = [first, second]
    packages = [trained_with(run) for run in runs]
    notes = [note for run in runs for note in _notes(run)]
    for run, installed in zip(runs, packages, strict=True):
        if not (installed and all(entry.is_whole for entry in installed)):
            notes.append(
                f"{run.path} has not recorded all its packages. Only those that it has are compared."
            )
    try:
        code = _code(first, second)
    except InputError as error:
        code = {}
        notes.append(f"The code is not compared. {error}")
    return RunDiff(
        runs=[str(run.path) for run in runs],
        config=_config(first, second),
        code=code,
        data=_data(runs),
        packages=dict(package_differences(packages)),
        notes=list(dict.fromkeys(notes)),
    )


def _notes(run: RunDir) -> list[str]:
    past, notes = history(run), []
    if past["changes"] != "none":
        notes.append(f"{run.path} changed in mid-run: {past['changes']}.")
    if "+" in past["code"]:
        notes.append(f"The code of {run.path} changed in mid-run. Only its last version is kept.")
    if "unknown" in past["data"]:
        notes.append(f"{run.path} has recorded no digest of its data.")
    return notes


def _whole_config(run: RunDir) -> Config:
    """Returns the run's config. Some runs have the defaults of a user's algorithm only in their weights."""
    config = run.config()
    if not isinstance(config.algo, UnresolvedAlgoConfig) or config.algo.class_facts:
        return config
    data = config.model_dump()
    return validate(data | {"algo": trained_settings(run) | data["algo"]})


def _config(first: RunDir, second: RunDir) -> Pairs:
    configs = _whole_config(first), _whole_config(second)
    public = {key for config in configs for key in flat(shareable(config.model_dump()))}

    def for_show(key: str, value: Any) -> Any:
        is_private = key.startswith("kubernetes.") and key not in public  # such as a pod's variable
        return HIDDEN if is_private and value is not None else hidden(value, key)

    return {
        hidden(key): [for_show(key, value) for value in values]
        for key, values in differences(*configs).items()
        if not key.startswith("algo.class_facts.")  # which follow from the other keys
    }


def _code(first: RunDir, second: RunDir) -> dict[str, str]:
    before, after = _frozen_lines(first), _frozen_lines(second)
    credentials = _credentials([first, second])
    diffs = {}
    for name in sorted(before.keys() | after.keys()):
        headers = (
            f"a/{name}" if name in before else "/dev/null",
            f"b/{name}" if name in after else "/dev/null",
        )
        lines = list(difflib.unified_diff(before.get(name, []), after.get(name, []), *headers, lineterm=""))
        if not lines:
            continue
        text = "\n".join(lines) + "\n"
        for credential in credentials:
            text = text.replace(credential, HIDDEN)
        # A config file may also hold a credential that no run has stored, as when --set replaced it.
        diffs[name] = hidden(text) if name == FROZEN_CONFIG else text
    return diffs


def _credentials(runs: list[RunDir]) -> list[str]:
    """Returns the texts to hide in the runs' code. The longest come first, as one may begin with another."""
    settings = [run.config().model_dump() for run in runs]
    # The code still holds a credential that was replaced in mid-run.
    changes = [change for run in runs for change in run.identity().changes]
    settings += [{key: old for key, (old, _) in change.keys.items()} for change in changes]
    whole = [text for one in settings for text in credentials_of(one)]
    # A diff may show only some lines of a long key, and source code spells a backslash as two.
    lines = [line.strip() for text in whole for line in text.splitlines()]
    forms = {form for line in lines for form in (line, repr(line)[1:-1]) if len(form) >= SHORTEST}
    return sorted(forms, key=lambda form: (-len(form), form))


def _frozen_lines(run: RunDir) -> dict[str, list[str]]:
    run.require_data()
    require_frozen(run.code)
    try:
        return {
            path.relative_to(run.code).as_posix(): path.read_text("utf-8", errors="replace").splitlines()
            for path in run.code.rglob("*.py")
        }
    except PermissionError as error:
        raise InputError(f"{error.filename} is private to its owner.") from None


def _data(runs: list[RunDir]) -> Pairs:
    """Returns the digests that differ: of each copy of weights, and of all data with the datasets."""
    keys = dict.fromkeys(key for run in runs for key in run.config().inputs)
    digests = {key: [_file_digest(input_path(run.code, key)) for run in runs] for key in keys}
    if any(run.config().algo.datasets() for run in runs):
        digests["datasets and weights" if keys else "datasets"] = [history(run)["data"] for run in runs]
    return {name: pair for name, pair in digests.items() if pair[0] != pair[1]}


def _file_digest(path: Path) -> str:
    if not path.exists():
        return "none"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]
