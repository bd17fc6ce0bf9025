"""This module holds the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from hpcrl.client.where import SlurmArguments
from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm.sbatch_options import parse_directives
from hpcrl.store.identity import SlurmOptions

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A Python file that defines `config`, or a DI-engine config.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
RunDirOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Run directory. Default: runs/NAME.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a config key.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
ConfigFiles = Annotated[
    list[Path],
    typer.Argument(
        metavar="CONFIG...",
        help="A Python file that defines `config`, or a run to repeat. Several make a sweep.",
    ),
]
SweepDir = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME, or runs/NAME-sweep.")]
Seeds = Annotated[str | None, typer.Option(metavar="0-4", help="One run for each seed.")]
Sweep = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="One run for each of these values.")]
Check = Annotated[bool, typer.Option(help="Try the env in a child process first.")]


def env_steps(text: str) -> int:
    """Parses a count of env steps, which may be written as 1e6, 1_000_000 or 1,000,000."""
    try:
        if (steps := float(text.replace(",", ""))) >= 0 and steps.is_integer():
            return int(steps)
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a number of env steps, such as 100000 or 1e5.")


def _slurm(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Slurm", **settings)


Partition = Annotated[
    str | None, _slurm("--partition", "-p", help="Default: the profile's, or the cluster's.")
]
Time = Annotated[str | None, _slurm("--time", "-t", help="Limit per job, such as 24h. The run continues.")]
Account = Annotated[str | None, _slurm("--account", "-A", help="As for sbatch.")]
Plain = Annotated[str | None, _slurm(help="As for sbatch.")]
CollectorPartition = Annotated[str | None, _slurm(help="Run collectors as a job array on this partition.")]
Sbatch = Annotated[
    list[str] | None,
    _slurm(metavar="KEY=VALUE", help="Sets a directive. KEY alone sets a flag, and KEY= removes one."),
]
CollectorSbatch = Annotated[
    list[str] | None, _slurm(metavar="KEY=VALUE", help="Like --sbatch, for the collectors' job array.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the sbatch script or the manifests, and queue nothing.")
]
Runs = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run directory, or the folder of a sweep or a search.")
]
Parallel = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Train at most N of a sweep's runs at once.")
]
Chain = Annotated[
    int | None,
    _slurm(min=0, metavar="N", help="Queue N further jobs now, where jobs cannot requeue or submit."),
]


RunsPerJob = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Train up to N runs at once in each job, on the same GPU."),
]


def _kubernetes(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Kubernetes")


Platform = Annotated[
    str | None, typer.Option(metavar="slurm|k8s", help="Default: slurm, or k8s if a k8s flag is given.")
]
Image = Annotated[str | None, _kubernetes("Sets kubernetes.image.")]
VolumeClaim = Annotated[str | None, _kubernetes("Sets kubernetes.volume_claim.")]
Namespace = Annotated[str | None, _kubernetes("Sets kubernetes.namespace.")]


def kubernetes_overrides(
    image: str | None, volume_claim: str | None, namespace: str | None
) -> dict[str, str]:
    """Returns the Kubernetes flags that were given, as config overrides with dotted keys."""
    given = {"image": image, "volume_claim": volume_claim, "namespace": namespace}
    return {f"kubernetes.{key}": value for key, value in given.items() if value is not None}


def chosen_platform(platform: str | None, slurm: "SlurmFlags", kubernetes: dict[str, str]) -> str | None:
    """Returns the scheduler that the flags ask for, or None. Raises InputError if they ask for both."""
    named = {
        name for name, given in [("slurm", slurm.given), ("k8s", kubernetes), (platform, platform)] if given
    }
    if len(named) > 1:
        raise InputError("Some of these flags are for Slurm and some for Kubernetes. Leave one kind out.")
    return str(named.pop()) if named else None


class SlurmFlags(NamedTuple):
    """This tuple holds the Slurm flags of one command line. A flag that was left out is None."""

    partition: str | None = None
    time: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    nodelist: str | None = None
    sbatch: list[str] | None = None
    collector_partition: str | None = None
    collector_sbatch: list[str] | None = None
    chain: int | None = None

    @classmethod
    def of(cls, context: typer.Context) -> "SlurmFlags":
        """Returns the flags taken from the command's parameters, which have the same names as the fields."""
        return cls(**{name: value for name, value in context.params.items() if name in cls._fields})

    @property
    def given(self) -> bool:
        return any(value not in (None, [], ()) for value in self)

    @property
    def named(self) -> dict[str, Any]:
        """Returns the flags from `partition` to `nodelist`, each of which sets the directive of its name."""
        return dict(zip(self._fields[:6], self, strict=False))

    @property
    def arguments(self) -> SlurmArguments:
        return SlurmArguments(
            named=self.named,
            sbatch=parse_directives(self.sbatch),
            collector_partition=self.collector_partition,
            collector_sbatch=parse_directives(self.collector_sbatch),
            chain=self.chain,
        )

    def options(self, profile: Profile) -> SlurmOptions:
        return self.arguments.options(profile)

    def refuse_with_local(self, local: bool) -> None:
        if local and self.given:
            raise InputError(
                "--local stays on this machine, so it takes no Slurm flags. Leave one or the other out."
            )


def host_list(text: str | None) -> list[str]:
    """Splits a comma-separated list of hosts, dropping blanks and repeats."""
    return list(dict.fromkeys(name.strip() for name in (text or "").split(",") if name.strip()))
