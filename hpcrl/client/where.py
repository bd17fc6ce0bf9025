"""Defines `Where`, which says where and how a command or a Python function wants runs to train."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import MAX_CHAIN, Profile
from hpcrl.platforms.slurm.sbatch_options import Given, slurm_options
from hpcrl.store.identity import Launch, SlurmOptions


@dataclass(frozen=True, kw_only=True)
class SlurmArguments:
    """What one command asks of Slurm. None and empty values were not given."""

    named: Given = field(default_factory=dict)  # such as the partition
    sbatch: Given = field(default_factory=dict)
    collector_partition: str | None = None  # an empty string turns elastic collectors off
    collector_sbatch: Given = field(default_factory=dict)
    chain: int | None = None

    @property
    def are_given(self) -> bool:
        values = [*self.named.values(), self.collector_partition, self.chain]
        return any(value is not None for value in values) or bool(self.sbatch or self.collector_sbatch)

    def options(self, profile: Profile, earlier: SlurmOptions | None = None) -> SlurmOptions:
        """Applies the arguments to the options with which a run was last submitted, or to the profile's."""
        base = earlier or profile.slurm_options(self.collector_partition)
        options = slurm_options(
            self.named, self.sbatch, self.collector_partition, self.collector_sbatch, base
        )
        chain = (base.chain or profile.chain) if self.chain is None else self.chain
        return msgspec.structs.replace(options, chain=chain)


@dataclass(frozen=True, kw_only=True)
class Where:
    """The place and the manner of a start. On a resume, what is not given stays as it was."""

    platform: str | None = None  # None: in the foreground
    slurm: SlurmArguments = field(default_factory=SlurmArguments)
    runs_per_job: int | None = None
    parallel: int | None = None  # the most runs of a sweep at once
    dry_run: bool = False
    local: bool = False  # a resume trains in the foreground, wherever the runs were
    serial: bool = False
    post_mortem: bool = False
    hosts: Sequence[str] = ()
    keeps_ways: bool = False  # in the foreground, each run is serial or has hosts as at its last start

    def __post_init__(self) -> None:
        for name, least, value in [
            ("runs_per_job", 1, self.runs_per_job),
            ("parallel", 1, self.parallel),
            ("chain", 0, self.slurm.chain),
        ]:
            if value is not None and (type(value) is not int or value < least):
                raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")
        if (self.slurm.chain or 0) > MAX_CHAIN:
            raise InputError(
                f"A chain has at most {MAX_CHAIN} further jobs. Lower it, and resume at its end."
            )
        if self.serial and self.hosts:
            raise InputError("--serial uses one process, so it takes no --hosts. Leave one or the other out.")
        if self.serial and self.platform:
            raise InputError(
                "--serial trains on this machine, so it takes no flags for a cluster. Leave one out."
            )
        if self.local and self.platform:
            raise InputError(
                "--local stays on this machine, so it takes no Slurm or Kubernetes flags. Leave one out."
            )
        if self.local and self.needs_job:
            raise InputError(
                "--dry-run and --runs-per-job are for jobs, and --local makes no job. Leave one out."
            )

    @property
    def needs_job(self) -> bool:
        return bool(self.dry_run or self.runs_per_job)

    def after(self, launches: Sequence[Launch]) -> Self:
        """Returns where runs go on that were last started with these launches."""
        if self.local or self.platform:
            return self
        platform = min(filter(None, (launch.platform for launch in launches)), default=None)
        if platform or self.needs_job:
            return replace(self, platform=platform or "slurm")
        hosts = next(filter(None, (launch.hosts for launch in launches)), ())
        limits = [launch.packing.limit for launch in launches if launch.packing and launch.packing.limit]
        return replace(
            self,
            serial=all(launch.serial for launch in launches),
            hosts=hosts,
            parallel=self.parallel or min(limits, default=None),
        )

    def options(self, profile: Profile, earlier: SlurmOptions | None = None) -> SlurmOptions:
        options = self.slurm.options(profile, earlier)
        return msgspec.structs.replace(options, parallel=self.parallel or options.parallel)
