"""Runs a config file in the profile's Python, as what the file imports may be installed only there."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hpcrl.config.loading import plain_config, read_config, read_source
from hpcrl.core.errors import InputError
from hpcrl.core.processes import describe_exit, exit_with_children, without_launcher_variables
from hpcrl.core.user_code import without_arguments
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.site_python import CannotStart, has_own_python, python_of, require_fitting
from hpcrl.store.code import imports_of
from hpcrl.store.identity import Site

# A config that imports nothing else reads the same in any Python.
_EVERYWHERE = {*sys.stdlib_module_names, "easydict", "numpy"} - {"importlib", "runpy"}


def read_at_site(path: Path, sections: Sequence[str]) -> dict[str, Any]:
    """Returns what `read_config` gives in the profile's Python, or in this one if that does not start."""
    if imports_of(read_source(path)) <= _EVERYWHERE or not has_own_python(site := load_profile().site):
        return read_config(path, sections=sections)
    try:
        require_fitting(site, [path.absolute().parent, Path(tempfile.gettempdir())])
    except CannotStart as reason:
        try:
            return read_config(path, sections=sections)
        except InputError as error:
            raise InputError(f"{error}\nThe config had to be read outside the image. {reason}") from None
    return _read_in_child(site, path, sections)


def _read_in_child(site: Site, path: Path, sections: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        answer, python = Path(folder, "answer.json"), python_of(site, set_up=True)
        child = subprocess.run(
            python_module("hpcrl.platforms.site_reading", Path.cwd(), path, answer, *sections, python=python),
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,  # with --json, stdout holds nothing but JSON
            env=without_launcher_variables(os.environ),
            check=False,
        )
        if not answer.exists():
            raise InputError(f"The process that read {path} {describe_exit(child.returncode)}.")
        config = json.loads(answer.read_text())
    if isinstance(config, str):
        raise InputError(config)
    return config


def _refuse(value: object) -> NoReturn:
    raise InputError(f"The config has {value!r:.60} outside kwargs. Write a plain number, text or list.")


def _main(cwd: str, path: str, answer: str, *sections: str) -> None:
    """Writes the config's values, or an error message, to the file `answer` as JSON."""
    os.chdir(cwd)  # which the setup lines or the wrapper may have left
    try:
        with without_arguments():
            text = json.dumps(plain_config(read_config(Path(path), sections=sections)), default=_refuse)
    except InputError as error:
        text = json.dumps(str(error))
    Path(answer).write_text(text)
    exit_with_children(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
