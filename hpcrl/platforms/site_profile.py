"""Holds the code that reads profiles, the files with the settings of a site."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from hpcrl.config.fields import Section, merged
from hpcrl.config.loading import read_source
from hpcrl.config.schema import ClusterConfig
from hpcrl.core.errors import InputError
from hpcrl.platforms.slurm.sbatch_options import (
    checked,
    from_environment,
    parse_megabytes,
    parse_time,
    slurm_options,
)
from hpcrl.platforms.slurm.step_command import checked_for_steps
from hpcrl.store.identity import PartitionFacts, Site, SlurmOptions

PROJECT_FILE = "hpcrl.toml"
MAX_CHAIN = 100
_KEY_DEPTHS = {"cluster": 2, "sbatch": 2, "collector_sbatch": 2, "srun": 2, "partitions": 3}


class PartitionTable(BaseModel):
    """A `[partitions.NAME]` table, as it is written."""

    model_config = Section.model_config

    usable_cpus: PositiveInt | None = None
    mem_per_cpu: str | PositiveInt | None = None
    whole_nodes: bool | None = None
    gpu_type: str | None = Field(None, pattern=r"^[\w.+-]+$")
    gpu_counts: list[PositiveInt] | None = Field(None, min_length=1)

    def facts(self) -> PartitionFacts:
        megabytes = parse_megabytes(str(self.mem_per_cpu)) if self.mem_per_cpu else None
        return PartitionFacts(
            usable_cpus=self.usable_cpus,
            megabytes_per_cpu=megabytes,
            whole_nodes=self.whole_nodes,
            gpu_type=self.gpu_type,
            gpu_counts=tuple(self.gpu_counts) if self.gpu_counts else None,
        )


class Profile(BaseModel):
    """The settings of a site, such as its partitions and the shell lines that load its modules."""

    model_config = Section.model_config

    partition: str | None = None
    time: str | int | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    collector_partition: str | None = None
    chain: Annotated[int, Field(ge=0, le=MAX_CHAIN)] = 0
    setup: list[str] = []
    wrapper: list[str] = []
    python: str | None = None
    job_python: str | None = None
    cluster: ClusterConfig = ClusterConfig()
    sbatch: dict[str, str | int | bool] = {}
    collector_sbatch: dict[str, str | int | bool] = {}
    srun: dict[str, str | int | bool] = {}
    partitions: dict[str, PartitionTable] = {}

    @property
    def site(self) -> Site:
        return Site(
            setup=tuple(self.setup),
            wrapper=tuple(self.wrapper),
            python=self.python,
            job_python=self.job_python,
            srun=checked_for_steps(self.srun),
        )

    @property
    def config_defaults(self) -> dict[str, Any]:
        return {"cluster": self.cluster.model_dump(exclude_unset=True)}

    def slurm_options(self, collector_partition: str | None = None) -> SlurmOptions:
        """Returns the profile's Slurm options, overridden by variables such as SBATCH_ACCOUNT.

        `collector_partition` replaces the profile's own, and an empty string turns elastic collectors off.
        """
        named = self.model_dump(include={"partition", "time", "account", "qos", "constraint"})
        collectors = self.collector_partition if collector_partition is None else collector_partition
        facts = SlurmOptions(partitions={name: table.facts() for name, table in self.partitions.items()})
        own = slurm_options(
            named, self.sbatch, collectors, self.collector_sbatch if collectors else {}, facts
        )
        return slurm_options({}, from_environment(os.environ), None, {}, own)


def user_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "hpcrl", "profile.toml")


def profile_files() -> list[Path]:
    """Returns the profile files that apply. A later file overrides an earlier one."""
    if named := os.environ.get("HPCRL_PROFILE"):
        return [Path(named)]
    # In a shared folder such as /tmp, someone else's file must not put commands into this user's jobs.
    candidates = (folder / PROJECT_FILE for folder in (Path.cwd(), *Path.cwd().parents))
    project = next((path for path in candidates if _is_trusted(path)), None)
    return [path for path in (user_file(), project) if path and os.path.isfile(path)]  # noqa: PTH113


def _is_trusted(path: Path) -> bool:
    """Says whether the file belongs to this user or root, or is in a folder that is not world-writable."""
    try:
        return path.stat().st_uid in (0, os.getuid()) or not path.parent.stat().st_mode & 0o002
    except OSError:
        return False


def load_profile() -> Profile:
    data: dict[str, Any] = {}
    for path in profile_files():
        data = merged(data, _read(path))
    return Profile.model_validate(data)


def profile_text(path: Path) -> str:
    return read_source(path, "profile").decode("utf-8-sig")


def _read(path: Path) -> dict[str, Any]:
    try:
        data = tomllib.loads(profile_text(path))
        profile = Profile.model_validate(data)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The profile {path} is not valid TOML: {error}. Text needs quotes.") from None
    except ValidationError as error:
        raise InputError(f"The profile {path} is not valid:\n" + _problems(error)) from None
    key = "time"
    try:
        parse_time(str(profile.time or 0))
        for section in "sbatch", "collector_sbatch", "srun":
            for name, value in getattr(profile, section).items():
                key = f"{section}.{name}"
                (checked_for_steps if section == "srun" else checked)({name: value})
        for name, table in profile.partitions.items():
            key = f"partitions.{name}.mem_per_cpu"
            table.facts()
    except InputError as error:
        raise InputError(f"The profile {path} is not valid:\n  {key}: {error}") from None
    return data


def _problems(error: ValidationError) -> str:
    keys = [*Profile.model_fields, *(f"cluster.{name}" for name in ClusterConfig.model_fields)]
    keys += [f"partitions.NAME.{name}" for name in PartitionTable.model_fields]
    problems: dict[str, str] = {}
    for item in error.errors():
        key = ".".join(map(str, item["loc"][: _KEY_DEPTHS.get(str(item["loc"][0]), 1)]))
        if item["type"] == "extra_forbidden":
            same_name = [one for one in keys if one.rpartition(".")[2] == item["loc"][-1]]
            nearest = same_name or difflib.get_close_matches(key, keys, n=1)
            text = "unknown key. " + (
                f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(keys)}."
            )
        else:
            text = f"{item['msg'].removeprefix('Input ')}, got {item['input']!r:.60}"
        problems.setdefault(key, f"  {key}: {text}")
    return "\n".join(problems.values())
