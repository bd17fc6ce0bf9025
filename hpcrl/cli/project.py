"""This module holds the commands that prepare a project before any run: `init`, `check` and `convert`."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.config.loading import load, parse_overrides, plain_config
from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import load_profile
from hpcrl.results.output import replacing, require_kind, say
from hpcrl.store.copies import mode_of

if TYPE_CHECKING:
    from hpcrl.compat.keys import Finding

_TEMPLATE = Path(__file__).parent.parent / "template"


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write to.")]) -> None:
    """Write a small working project: a config, an env and a network."""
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
    """Test a config: step the env, make a few updates, save and load, and estimate memory and disk use."""
    from hpcrl.checks import report
    from hpcrl.checks.search import checked_space
    from hpcrl.compat.loading import ConfigSource

    overrides = parse_overrides(settings)
    source = ConfigSource(config)
    data = plain_config(source.read(overrides), overrides, load_profile().config_defaults)
    loaded, output = load(data), sys.stdout
    if findings := source.findings(overrides):
        _print_findings(findings)
    if loaded.tune:
        checked_space(data, ())
        print(f"ok  {'tune':10}  {loaded.tune.trials} trials over {', '.join(loaded.tune.space)}")
    with contextlib.redirect_stdout(sys.stderr):  # keeps the user's prints out of the report
        for step, finding in report.check(loaded, config):
            label = "WARNING:" if step == report.WARNING else f"ok  {step:10} "
            say(f"{label} {finding}", file=output)


def convert(
    config: Annotated[Path, typer.Argument(metavar="FILE", help="A DI-engine config or a DIJob.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A new .py file.")],
    settings: p.Set = None,
) -> None:
    """Convert a DI-engine config or a DIJob to an hpcrl config, and report how each key was treated."""
    from hpcrl.compat.loading import ConfigSource
    from hpcrl.compat.native_config import source_of

    require_kind(output, (".py",))
    if output.exists():
        raise InputError(f"{output} exists. Name another file.")
    overrides = parse_overrides(settings)
    source = ConfigSource(config)
    loaded = source.load(overrides)
    if (findings := source.findings(overrides)) is None:
        raise InputError(
            f"{config} is a native config already. Give one that defines main_config, or a DIJob."
        )
    _print_findings(findings)
    with replacing(output) as draft:
        draft.chmod(draft.stat().st_mode & mode_of(config))  # it holds the same values
        draft.write_text(source_of(loaded, config.name, findings), encoding="utf-8")
    say(f"Wrote {output}.")


def _print_findings(findings: "list[Finding]") -> None:
    """Prints how each key of a DI-engine file is translated."""
    display.print_table(
        [(one.fate, one.key, one.why) for one in sorted(findings, key=lambda one: one.fate != "used")]
    )
