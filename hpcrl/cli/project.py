"""This module holds the commands that prepare a project before any run: `init`, `check` and `convert`."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.config.loading import load, parse_overrides, plain_config, read_source
from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import load_profile
from hpcrl.results.output import replacing, require_kind, say
from hpcrl.store.copies import mode_of

if TYPE_CHECKING:
    from hpcrl.compat import Finding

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
    from hpcrl.compat.loading import read_any

    overrides = parse_overrides(settings)
    data = plain_config(read_any(config, overrides), overrides, load_profile().config_defaults)
    loaded, output = load(data), sys.stdout
    _report_keys(config, settings)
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
    from hpcrl.compat.loading import load_any
    from hpcrl.compat.native_config import source_of

    require_kind(output, (".py",))
    if output.exists():
        raise InputError(f"{output} exists. Name another file.")
    loaded = load_any(config, parse_overrides(settings))
    if (findings := _report_keys(config, settings)) is None:
        raise InputError(
            f"{config} is a native config already. Give one that defines main_config, or a DIJob."
        )
    with replacing(output) as draft:
        draft.chmod(draft.stat().st_mode & mode_of(config))  # it holds the same values
        draft.write_text(source_of(loaded, config.name, findings), encoding="utf-8")
    say(f"Wrote {output}.")


def _report_keys(config: Path, settings: list[str] | None) -> "list[Finding] | None":
    """Prints and returns how each key of a DI-engine file is translated. Returns None for a native config."""
    from hpcrl import compat

    if not compat.is_foreign(source := read_source(config), config):
        return None
    findings = compat.translate(source, config, parse_overrides(settings)).findings
    display.print_table(
        [(one.fate, one.key, one.why) for one in sorted(findings, key=lambda one: one.fate != "used")]
    )
    return findings
