"""Arguments and flags that several commands take."""

import enum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm.sbatch_options import parse_directives, slurm_options
from hpcrl.store.identity import SlurmOptions

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A Python file that defines `config`, or one of DI-engine's.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
RunDirOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a config key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Check = Annotated[bool, typer.Option(help="Try the env in a child process first.")]


def _slurm(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Slurm", **settings)


Partition = Annotated[
    str | None, _slurm("--partition", "-p", help="Default: the profile's, or the cluster's.")
]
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
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the sbatch script or the manifests, and queue nothing.")
]
Runs = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or a sweep's folder.")]
Parallel = Annotated[int | None, _slurm(min=1, metavar="N", help="The most runs of a sweep at a time.")]


class Scheduler(enum.StrEnum):
    slurm = "slurm"
    k8s = "k8s"


def _kubernetes(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Kubernetes")


Platform = Annotated[Scheduler | None, typer.Option(help="Default: k8s with any of its flags, else slurm.")]
Image = Annotated[str | None, _kubernetes("Sets kubernetes.image.")]
VolumeClaim = Annotated[str | None, _kubernetes("Sets kubernetes.volume_claim.")]
Namespace = Annotated[str | None, _kubernetes("Sets kubernetes.namespace.")]


def kubernetes_overrides(
    image: str | None, volume_claim: str | None, namespace: str | None
) -> dict[str, str]:
    given = {"image": image, "volume_claim": volume_claim, "namespace": namespace}
    return {f"kubernetes.{key}": value for key, value in given.items() if value is not None}


def chosen_platform(
    platform: Scheduler | None, slurm: "SlurmFlags", kubernetes: dict[str, str]
) -> str | None:
    """The scheduler that the flags ask for, if any."""
    named = {
        name for name, given in [("slurm", slurm.given), ("k8s", kubernetes), (platform, platform)] if given
    }
    if len(named) > 1:
        raise InputError("Some of these flags are for Slurm and some for Kubernetes. Leave one kind out.")
    return str(named.pop()) if named else None


class SlurmFlags(NamedTuple):
    partition: str | None = None
    time: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    nodelist: str | None = None
    sbatch: list[str] | None = None
    collector_partition: str | None = None
    collector_sbatch: list[str] | None = None
    parallel: int | None = None

    @classmethod
    def of(cls, context: typer.Context) -> "SlurmFlags":
        """Picks them from a command's arguments, which have the same names."""
        return cls(**{name: value for name, value in context.params.items() if name in cls._fields})

    @property
    def given(self) -> bool:
        return any(value not in (None, [], ()) for value in self)

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self._fields[:6], self, strict=False))

    def options(self, profile: Profile, earlier: SlurmOptions | None = None) -> SlurmOptions:
        """The flags beat how the run was last submitted or, if it never was, the profile."""

        own, collectors = parse_directives(self.sbatch), parse_directives(self.collector_sbatch)
        base = earlier or profile.slurm_options(self.collector_partition)
        return slurm_options(self.named, own, self.collector_partition, collectors, base, self.parallel)

    def refuse_with_local(self, local: bool) -> None:
        if local and self.given:
            raise InputError(
                "--local stays on this machine, so it takes no Slurm flags. Leave one or the other out."
            )


def host_list(text: str | None) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in (text or "").split(",") if name.strip()))
