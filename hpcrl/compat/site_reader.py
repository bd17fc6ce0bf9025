"""Reads a config for `site_reading`, and writes its values or an error message to a file, as JSON."""

import json
import sys
from pathlib import Path
from typing import NoReturn

from hpcrl.compat.loading import read_any
from hpcrl.config.loading import plain_config
from hpcrl.core.errors import InputError
from hpcrl.core.processes import exit_with_children
from hpcrl.core.user_code import without_arguments


def _refuse(value: object) -> NoReturn:
    raise InputError(f"The config has {value!r:.60} outside kwargs. Write a plain number, text or list.")


def _main(path: Path, answer: Path) -> None:
    overrides, sections, trains = json.load(sys.stdin)
    try:
        with without_arguments():
            config = plain_config(read_any(path, overrides, sections, trains=trains))
        answer.write_text(json.dumps(config, default=_refuse))
    except InputError as error:
        answer.write_text(json.dumps(str(error)))
    exit_with_children(0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
