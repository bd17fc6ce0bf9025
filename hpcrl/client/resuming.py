"""This module decides where the runs of `hpcrl resume` go on: in the foreground, or on a scheduler."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hpcrl.client.foreground import How
from hpcrl.client.request import Request
from hpcrl.core.errors import InputError
from hpcrl.platforms.run_status import read_statuses
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm import commands
from hpcrl.store.identity import SlurmOptions
from hpcrl.store.rundir import RunDir


class Resumption(NamedTuple):
    """The requests that continue a run or a sweep."""

    scheduler: str | None  # None: they train in the foreground, each in its way of `hows`
    requests: list[Request]
    hows: list[How]


def require_one_place(local: bool, scheduler: str | None) -> None:
    if local and scheduler:
        raise InputError(
            "--local stays on this machine, so it takes no Slurm or Kubernetes flags. Leave one out."
        )


def plan(
    path: Path,
    overrides: Mapping[str, Any],
    profile: Profile,
    options: Callable[[SlurmOptions | None], SlurmOptions],
    *,
    scheduler: str | None,
    local: bool,
    check: bool,
    as_job: bool = False,
    runs_per_job: int | None = None,
    began: float | None = None,
) -> Resumption:
    """Returns how the runs go on, which is as they were last started unless `scheduler` or `local` is given.

    `options` makes a run's Slurm options from those that it had. With `as_job`, a run that had no scheduler
    gets Slurm. An `hpcrl stop` after the Unix time `began` is meant for this start.
    """
    began = began or time.time()
    require_one_place(local, scheduler)
    runs = RunDir.open_all(path)
    read_statuses(runs)  # updates the local copy of a run that is on Kubernetes
    requests = [replace(Request.from_run(one, overrides, profile, check=check), began=began) for one in runs]
    requests = [replace(one, runs_per_job=runs_per_job or one.runs_per_job) for one in requests]
    launches = [one.identity().launch for one in runs]
    if not local and (as_job or any(launch.kubernetes or launch.slurm for launch in launches)):
        scheduler = scheduler or ("k8s" if any(launch.kubernetes for launch in launches) else "slurm")
    if scheduler:
        pairs = zip(requests, launches, strict=True)
        return Resumption(scheduler, [replace(one, slurm=options(launch.slurm)) for one, launch in pairs], [])
    if not (local or commands.own_job_id()) and any(one.record().job_ids for one in runs):
        raise InputError(
            "The run was last in an interactive allocation. Give --partition, or --local to train here."
        )
    hows = [How() if local else How(serial=launch.serial, hosts=launch.hosts) for launch in launches]
    return Resumption(None, requests, hows)
