"""Runs a config file in the profile's Python, as what the file imports may be installed only there."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcrl.config.loading import read_source
from hpcrl.core.errors import InputError
from hpcrl.core.processes import describe_exit, without_launcher_variables
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.site_python import CannotStart, has_own_python, python_of, require_fitting
from hpcrl.store.code import imports_of

# A config that imports nothing else reads the same in any Python.
_EVERYWHERE = {*sys.stdlib_module_names, "easydict", "numpy"} - {"importlib", "runpy"}


def read_at_site(path: Path, question: Sequence[Any], read_here: Callable[[], Mapping[str, Any]]) -> Any:
    """Returns the config that `read_here` gives in the profile's Python. `question` has its arguments."""
    source = read_source(path)
    if imports_of(source) <= _EVERYWHERE or not has_own_python(load_profile().site):
        return read_here()
    state = repr((source, Path.cwd(), load_profile().site, os.environ))
    try:
        return json.loads(_answer(path, json.dumps(question, default=repr), state))
    except CannotStart as reason:
        try:
            return read_here()
        except InputError as error:
            raise InputError(f"{error}\nThe config had to be read outside the image. {reason}") from None


@functools.lru_cache(maxsize=64)  # a sweep reads its file once for each run
def _answer(path: Path, question: str, _state: str) -> str:
    site = load_profile().site
    require_fitting(site, [path.absolute().parent])
    with tempfile.TemporaryDirectory() as folder:
        answer, python = Path(folder, "answer.json"), python_of(site, set_up=True)
        child = subprocess.run(
            python_module("hpcrl.compat.site_reader", path, answer, python=python),
            input=question.encode(),
            stdout=sys.__stderr__,  # with --json, stdout holds nothing but JSON
            env=without_launcher_variables(os.environ),
            check=False,
        )
        if not answer.exists():
            raise InputError(f"The process that read {path} {describe_exit(child.returncode)}.")
        text = answer.read_text()
    if isinstance(message := json.loads(text), str):
        raise InputError(message)
    return text
