"""Hands a command that needs torch or the user's envs to the profile's Python, such as an image's."""

import itertools
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hpcrl.core.errors import InputError
from hpcrl.core.installation import has_torch
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.site_python import CannotStart, has_own_python, python_of, require_fitting

_RUN_USER_CODE = {"check", "convert", "eval", "export", "play", "record"}
_NEED_WHOLE_INSTALL = {"league", "plot", "table"}
_FOLDER = "HPCRL_CALLERS_FOLDER"


def belongs_at_site(arguments: Sequence[str]) -> bool:
    """Returns whether a command does its work in its own process, with packages that roles have."""
    if not arguments or "--help" in arguments:
        return False
    if arguments[0] in _NEED_WHOLE_INSTALL:
        return not has_torch()
    return arguments[0] in _RUN_USER_CODE or "--serial" in arguments


def hand_over(arguments: Sequence[str]) -> None:
    """Replaces this process by `hpcrl ARGUMENTS` in the profile's Python. Returns if it is to run here."""
    site = load_profile().site
    if not has_own_python(site):
        return
    try:
        require_fitting(site, [Path(tempfile.gettempdir()), *_named_paths(arguments)])
    except CannotStart as reason:
        if not has_torch():
            raise InputError(
                f"{reason}\n`hpcrl {arguments[0]}` needs torch. Run it where the image starts, as with srun."
            ) from None
        print(f"WARNING: {reason}\nThe command runs in this Python instead.", file=sys.stderr)
        return
    command = python_module("hpcrl", *arguments, python=python_of(site, set_up=True))
    os.execvpe(command[0], command, os.environ | {_FOLDER: str(Path.cwd())})


def return_to_callers_folder() -> None:
    """Undoes a change of folder by the setup lines or the wrapper, in a command that was handed over."""
    if folder := os.environ.pop(_FOLDER, None):
        os.chdir(folder)


def _named_paths(arguments: Sequence[str]) -> list[Path]:
    """Returns the arguments that may be files to read or to write."""
    paths = []
    for earlier, word in itertools.pairwise(arguments):
        if earlier != "--set" and not word.startswith("--set="):
            path = Path(word.partition("=")[2] if word.startswith("--") else word)
            if os.access(path.parent, os.F_OK):
                paths.append(path)
    return paths
