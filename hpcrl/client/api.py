"""This module holds the public functions that start, follow and read runs."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpcrl.client import control, foreground, foreground_sweep, resuming, searching, submission
from hpcrl.client.request import Request
from hpcrl.core.errors import InputError, RunError
from hpcrl.core.user_code import restoring_env_ids
from hpcrl.platforms.run_status import Status, read_statuses
from hpcrl.platforms.site_profile import Profile, load_profile
from hpcrl.platforms.slurm.sbatch_options import slurm_options
from hpcrl.results.metrics import labelled_rows
from hpcrl.store.identity import SlurmOptions
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

AnyPath = str | os.PathLike[str]
ConfigSource = AnyPath | Mapping[str, Any]


def run(
    config: ConfigSource,
    *,
    run_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    serial: bool = False,
    check: bool = True,
) -> Status:
    """Trains until the run completes or is stopped, and returns its status. Raises RunError if it fails.

    `config` is a file's path or a dict, and `overrides` has dotted keys such as "algo.learning_rate". If
    `run_dir` already holds this run, training continues from its checkpoint.
    """
    profile = load_profile()
    with restoring_env_ids():
        request = _request(config, run_dir, overrides, profile, check)
        return _trained(request, foreground.How(serial=serial, options=profile.slurm_options("")))


def _trained(request: Request, how: foreground.How) -> Status:
    if (result := foreground.run(request, how)).state == "failed":
        raise RunError(result.reason)
    return result


def submit(
    config: ConfigSource,
    *,
    run_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    collector_partition: str | None = None,
    sbatch: Mapping[str, str | int | bool | None] | None = None,
    collector_sbatch: Mapping[str, str | int | bool | None] | None = None,
    check: bool = True,
    platform: str = "slurm",
) -> Status:
    """Queues the run and returns its status at once.

    In `sbatch`, True sets a bare flag and None removes a directive. With `platform="k8s"`, the config's
    `kubernetes` section takes the place of the Slurm arguments.
    """
    profile, named = load_profile(), {"partition": partition, "time": time}
    base = profile.slurm_options(collector_partition)
    options = slurm_options(named, sbatch or {}, collector_partition, collector_sbatch or {}, base)
    with restoring_env_ids():
        request = _request(config, run_dir, overrides, profile, check)
        request.slurm = options
        return submission.submit(platform, [request], is_sweep=False)[0][0]


def tune(
    config: ConfigSource,
    *,
    run_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    platform: str | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    sbatch: Mapping[str, str | int | bool | None] | None = None,
    runs_per_job: int | None = None,
    serial: bool = False,
    check: bool = True,
) -> list[Status]:
    """Searches the config's `tune` section, and returns the status of each run so far.

    With `platform` or a Slurm argument, it queues the search and returns at once. Otherwise it returns when
    the search has ended here, and raises RunError if that has failed.
    """
    profile = load_profile()
    scheduler = platform or ("slurm" if partition or time or sbatch or runs_per_job else None)
    if serial and scheduler:
        raise InputError("serial=True trains on this machine, so it takes no arguments for a cluster.")
    if runs_per_job is not None and runs_per_job < 1:
        raise InputError(f"runs_per_job must be 1 or more, not {runs_per_job}.")
    where = searching.Where(_options(profile, partition, time, sbatch), scheduler, runs_per_job, serial)
    folder = Path(run_dir) if run_dir else None
    with (
        restoring_env_ids(),
        searching.starting(_source(config), folder, overrides or {}, profile, where, check=check) as start,
    ):
        return _searched(start)


def _searched(start: searching.SearchStart) -> list[Status]:
    if start.where.scheduler:
        start.queue()
        return read_statuses(start.search.runs())
    if (result := start.train()).state == "failed":
        raise RunError(result.reason)
    return result.statuses


def _options(
    profile: Profile, partition: str | None, time: str | int | None, sbatch: Any
) -> Callable[[SlurmOptions | None], SlurmOptions]:
    """Returns the function that applies the arguments to earlier options, or else to the profile's."""
    named = {"partition": partition, "time": time}
    return lambda earlier: slurm_options(
        named, sbatch or {}, None, {}, earlier or profile.slurm_options(None)
    )


def resume(
    run_dir: AnyPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    local: bool = False,
    partition: str | None = None,
    time: str | int | None = None,
    sbatch: Mapping[str, str | int | bool | None] | None = None,
    check: bool = True,
) -> Any:
    """Continues a run, a sweep or a search as it was last started, and returns what `status` does.

    On a cluster it returns at once, and otherwise when training has ended. The Slurm arguments move the run
    to Slurm, and `local` trains it here. Raises RunError if a single run fails here.
    """
    path, profile = Path(run_dir), load_profile()
    options, scheduler = (
        _options(profile, partition, time, sbatch),
        "slurm" if partition or time or sbatch else None,
    )
    with restoring_env_ids():
        if (search := SearchDir(path)).exists():
            where = searching.Where(options, scheduler)
            return _searched(
                searching.resuming(search, overrides or {}, profile, where, local=local, check=check)
            )
        scheduler, requests, hows = resuming.plan(
            path, overrides or {}, profile, options, scheduler=scheduler, local=local, check=check
        )
        if scheduler:
            return _per_run(
                path, submission.submit(scheduler, requests, is_sweep=bool(RunDir.within(path)))[0]
            )
        if RunDir.within(path):
            return foreground_sweep.run(list(zip(requests, hows, strict=True)))
        return _trained(requests[0], hows[0])


def status(run_dir: AnyPath) -> Any:
    """Returns a run's `Status`, or for a folder of runs a list with the status of each."""
    return _per_run(Path(run_dir), read_statuses(RunDir.find_all(Path(run_dir))))


def wait(run_dir: AnyPath, *, timeout: float | None = None) -> Any:
    """Waits until the runs have ended, however that was, and returns what `status` does.

    Raises TimeoutError after `timeout` seconds, and the runs then go on.
    """
    seconds = math.inf if timeout is None else timeout
    return _per_run(Path(run_dir), control.wait(Path(run_dir), seconds))


def stop(run_dir: AnyPath) -> Any:
    """Saves and stops a run, a sweep or a search, and returns what `status` does once it has ended."""
    return _per_run(Path(run_dir), control.stop_all(Path(run_dir)))


def metrics(run_dir: AnyPath, kind: str | None = None) -> list[dict[str, Any]]:
    """Returns the rows of metrics of a run or a folder of runs, as `pandas.DataFrame` takes them.

    `kind` is "train", "eval" or "retest". Each row also has its `run`, and the settings in which runs differ.
    """
    if kind not in (None, "train", "eval", "retest"):
        raise InputError(f'kind must be "train", "eval" or "retest", not {kind!r}.')
    return [row for row in labelled_rows(RunDir.find_all(Path(run_dir))) if kind in (None, row["kind"])]


def _per_run(path: Path, statuses: list[Status]) -> Status | list[Status]:
    return statuses[0] if RunDir(path).exists() else statuses


def _request(
    config: ConfigSource, run_dir: AnyPath | None, overrides: Any, profile: Profile, check: bool
) -> Request:
    return Request.from_config(
        _source(config), Path(run_dir) if run_dir else None, overrides or {}, profile, check=check
    )


def _source(config: ConfigSource) -> Path | Mapping[str, Any]:
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config must be a file's path or a dict, not {config!r:.60}.")
    return config if isinstance(config, Mapping) else Path(config)
