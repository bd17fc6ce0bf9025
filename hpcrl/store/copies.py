"""Writes copies of a user's files that nobody can read who could not read their source."""

import os
from pathlib import Path

from hpcrl.config.loading import CONFIG_MODULE

PRIVATE = 0o600
FROZEN_CONFIG = f"{CONFIG_MODULE}.py"


def mode_of(path: Path) -> int:
    """Returns the permissions for a copy of a file or folder. Its owner may always change it."""
    return path.stat().st_mode & 0o777 | (0o700 if path.is_dir() else PRIVATE)


def write_new(path: Path, data: bytes, mode: int) -> None:
    """Writes a new file, which has its permissions before it has any contents."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)


def copy_code(source: Path, target: Path) -> None:
    """Copies frozen code into the new folder `target`."""
    target.mkdir()  # not with the source's permissions, as a temporary folder is private
    for path in sorted(source.rglob("*")):
        copy = target / path.relative_to(source)
        if path.is_dir():
            copy.mkdir(mode_of(path))
        else:
            write_new(copy, path.read_bytes(), PRIVATE if path == source / FROZEN_CONFIG else mode_of(path))
