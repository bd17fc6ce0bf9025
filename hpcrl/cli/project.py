"""Commands for a project's files, before any run."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpcrl.cli import parameters as p
from hpcrl.errors import InputError

_TEMPLATE = Path(__file__).parent.parent / "template"


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")]) -> None:
    """Write a small working project: a config, an env and a network."""
    from hpcrl.cli import display

    files = sorted(_TEMPLATE.glob("*.py"))
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder.")
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        (folder / file.name).write_bytes(file.read_bytes())
    print(f"Wrote {', '.join(file.name for file in files)}. Next:")
    print(f"  cd {display.quoted(str(folder))}\n  hpcrl check config.py\n  hpcrl run config.py")


def check(config: p.ConfigFile, settings: p.Set = None) -> None:
    """Hold the env to its spaces, make a few updates, save and load, and estimate memory and disk."""
    from hpcrl.checks import report
    from hpcrl.config.loading import load, parse_overrides
    from hpcrl.launch.profile import load_profile

    loaded, output = load(config, parse_overrides(settings or []), load_profile().config_defaults), sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints
        for step, finding in report.check(loaded, config):
            print(f"ok  {step:10}  {finding}", file=output, flush=True)
