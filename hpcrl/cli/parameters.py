"""Arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A Python file that defines `config`.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
RunDirOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a config key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Check = Annotated[bool, typer.Option(help="Try the env in a child process first.")]


def _slurm(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Slurm", **settings)


Partition = Annotated[str | None, _slurm("--partition", "-p", help="Default: the cluster's.")]
Time = Annotated[str | None, _slurm("--time", "-t", help="Of each job, such as 24h. The run outlasts it.")]
Account = Annotated[str | None, _slurm("--account", "-A", help="As for sbatch.")]
Plain = Annotated[str | None, _slurm(help="As for sbatch.")]
CollectorPartition = Annotated[str | None, _slurm(help="Run collectors there, as a job array of their own.")]
Sbatch = Annotated[
    list[str] | None,
    _slurm(metavar="KEY=VALUE", help="Sets a directive. KEY is a flag, and KEY= removes one."),
]
CollectorSbatch = Annotated[
    list[str] | None, _slurm(metavar="KEY=VALUE", help="The same for the collectors' array.")
]
DryRun = Annotated[bool, _slurm("--dry-run", help="Print the sbatch script, and queue nothing.")]
