"""This package holds the `hpcrl` command, which parses arguments, calls `hpcrl.client` and prints results."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import hpcrl
from hpcrl.cli import comparing, debugging, league, project, results, status, storage, training, tuning
from hpcrl.cli.handover import belongs_at_site, hand_over, return_to_callers_folder
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.core.installation import explaining_missing
from hpcrl.core.user_code import without_arguments
from hpcrl.results.output import say

app = typer.Typer(
    help="Distributed reinforcement learning on HPC clusters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Prepare": [project.init, project.check, project.convert],
    "Train": [training.run, training.submit, tuning.tune, training.resume, training.stop, training.scale],
    "Look": [status.plan, status.status, status.logs, status.wait],
    "Results": [
        results.eval,
        comparing.plot,
        comparing.table,
        comparing.diff,
        results.export,
        results.record,
    ],
    "Leagues": [league.league, league.play],
    "Keep": [storage.sync, storage.clean],
    "Debug": [debugging.doctor, debugging.debug, debugging.role],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"hpcrl {hpcrl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print hpcrl's version.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def _leave_ascii() -> None:
    """Starts the command anew in UTF-8 mode, which its children and jobs inherit, if the locale is ASCII.

    Else Python could neither print an accent from a profile or a config, nor pass it to a program.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})


def main() -> None:
    """Runs the command line. On a known error, prints it and exits with 2 for bad input or else 1."""
    _leave_ascii()
    return_to_callers_folder()
    if folders := os.environ.get("PYTHONPATH"):  # a resumed run's roles start in another folder
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))
    try:
        arguments = sys.argv[1:]
        if belongs_at_site(arguments):
            hand_over(arguments)
        with without_arguments(), explaining_missing("This command"):
            app(arguments, prog_name="hpcrl")
    except HpcrlError as error:
        say(str(error), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:  # such as `hpcrl logs RUN | head`
        os._exit(0)
    except OSError as error:
        say(f"{error.filename or 'hpcrl'}: {error.strerror or error}.", file=sys.stderr)
        sys.exit(1)
