"""Finds the files and folders that the entries of `algo.dataset` name."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path


def dataset_paths(names: Sequence[str], folder: Path) -> list[Path]:
    """Returns the paths for some names, each a path or a glob from `folder`, or a local Minari dataset's id.

    A name that finds nothing is returned as a path, which may exist only on compute nodes.
    """
    return [path for name in names for path in _found(name, folder)]


def minari_folder() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def _found(name: str, folder: Path) -> list[Path]:
    path = folder / Path(name).expanduser()
    if os.access(path, os.F_OK):
        return [path]
    pattern = str(Path(name).expanduser())  # it may be absolute, which Path.glob does not take
    if matches := glob.glob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207
        return [folder / match for match in sorted(matches)]
    by_id = folder / minari_folder() / name
    return [by_id if os.access(by_id, os.F_OK) else path]
