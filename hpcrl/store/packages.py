"""Records the packages with which a run has trained, and compares them between runs.

The rank that saves a checkpoint writes the record, as a job's Python need not be the one that submitted it.
Only names and versions are kept: the address that a package came from may hold a password.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from hpcrl.placement import MAIN_GROUP
from hpcrl.store.files import FORMAT, Fence, read_json, to_json
from hpcrl.store.provenance import PACKAGES
from hpcrl.store.rundir import RunDir

_FILE = "packages.json"
_SOURCE = "hpcrl source"  # a digest of hpcrl's files, as the commits between two releases share a version
_ABSENT = "none"
_FIRST = ("python", _SOURCE, *PACKAGES)  # in a list of differences
_MOST_NAMED = 5
# Taken at import, before the user's folders and the copies that packages bundle are added to it. Without -P,
# its first entry is the script's folder or the working one.
_SEARCH_PATH = sys.path[0 if sys.flags.safe_path else 1 :]


class Installed(Struct, frozen=True):
    """The packages of one Python."""

    time: float  # at which they were noted
    versions: dict[str, str]
    is_whole: bool = True  # False: it lists only the main packages


class _Record(Struct):
    """The contents of packages.json."""

    format: int
    installed: list[Installed]  # oldest first, with an entry for each change


class Difference(NamedTuple):
    name: str
    versions: list[str]  # one for each run, such as "2.1", "none", or "2.1 then 2.2"


@functools.cache
def installed_here() -> Installed:
    versions = {"python": platform.python_version(), _SOURCE: _source_digest()}
    for name, version in _distributions():
        versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), version)  # the first is what is imported
    return Installed(time.time(), dict(sorted(versions.items())))


def _distributions() -> Iterator[tuple[str, str]]:
    """Yields names and versions. Most are in folders' names, which spares a shared disk hundreds of reads."""
    for folder in _SEARCH_PATH:
        for path in Path(folder).glob("*-*.dist-info"):
            name, _, version = path.stem.rpartition("-")
            yield name, version
        for path in Path(folder).glob("*.egg-info"):
            with contextlib.suppress(OSError, ValueError):  # an odd package must not fail a checkpoint
                metadata = importlib.metadata.PathDistribution(path).metadata
                if "Name" in metadata and "Version" in metadata:
                    yield metadata["Name"], metadata["Version"]


def _source_digest() -> str:
    sources = sorted(filter(Path.is_file, Path(__file__).parents[1].rglob("*.py")))  # not an editor's lock
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


def _read(checkpoints: Path) -> list[Installed]:
    try:
        return read_json(checkpoints / _FILE, _Record).installed
    except (FileNotFoundError, msgspec.DecodeError):
        return []


def note_packages(checkpoints: Path, fence: Fence) -> None:
    """Adds this Python's packages to the record in a folder of checkpoints, unless they are its latest."""
    earlier, now = fence.do(checkpoints, lambda: (_read(checkpoints), installed_here()))
    if not earlier or earlier[-1].versions != now.versions:
        record = _Record(FORMAT, [*earlier, Installed(time.time(), now.versions)])
        fence.write(checkpoints / _FILE, to_json(record))


def trained_with(run: RunDir) -> list[Installed]:
    """Returns the packages with which the run has trained, oldest first.

    Of a start that left no record, because of its release or before its first checkpoint, only the main
    packages are known.
    """
    recorded, origins = _read(run.checkpoints(MAIN_GROUP)), run.identity().lasting_origins
    if recorded:  # the start that made the first record is the last one before it
        origins = [origin for origin in origins if origin.time < recorded[0].time][:-1]
    return [*(Installed(origin.time, origin.versions, is_whole=False) for origin in origins), *recorded]


def package_differences(runs: Sequence[Sequence[Installed]]) -> list[Difference]:
    """Returns the packages whose versions are known to differ between some runs, the main ones first."""
    names = {name for run in runs for installed in run for name in installed.versions}
    differences = []
    for name in [*(name for name in _FIRST if name in names), *sorted(names - set(_FIRST))]:
        versions = [_versions_of(name, run) for run in runs]
        if len(set(versions) - {""}) > 1:
            differences.append(Difference(name, [version or "unknown" for version in versions]))
    return differences


def _versions_of(name: str, run: Sequence[Installed]) -> str:
    """Returns the versions that a run has had of a package, or "" if it has not recorded them."""
    known = [installed for installed in run if installed.is_whole or name in installed.versions]
    return " then ".join(dict.fromkeys(installed.versions.get(name, _ABSENT) for installed in known))


def summary(differences: Sequence[Difference]) -> str:
    """Returns text such as "torch (2.8.0, 2.9.1), numpy (2.2.6, 2.3.0) and 12 more"."""
    named = [f"{name} ({', '.join(dict.fromkeys(versions))})" for name, versions in differences[:_MOST_NAMED]]
    more = len(differences) - len(named)
    return ", ".join(named) + (f" and {more} more" if more else "")
