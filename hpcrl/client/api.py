"""The public functions that start, follow and read runs."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcrl.client import control, starting
from hpcrl.client.sweep import given_axes
from hpcrl.client.where import SlurmArguments, Where
from hpcrl.core.errors import InputError, RunError
from hpcrl.platforms.run_status import Status, read_statuses
from hpcrl.platforms.search_status import read_search
from hpcrl.results.metrics import labelled_rows
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

AnyPath = str | os.PathLike[str]
ConfigSource = AnyPath | Mapping[str, Any]
Sbatch = Mapping[str, str | int | bool | None]


def run(
    config: ConfigSource | Sequence[ConfigSource],
    *,
    run_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    seeds: Iterable[int] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    parallel: int | None = None,
    serial: bool = False,
    check: bool = True,
) -> Any:
    """Trains until the run completes or is stopped, and returns its status. Raises RunError if it fails.

    `config` is a file's path or a dict, and `overrides` has dotted keys such as "algo.learning_rate". If
    `run_dir` already holds this run, training continues from its checkpoint.

    `seeds`, `sweep` or a list of configs makes a sweep. That returns a list of statuses, even if runs fail.
    """
    where = Where(slurm=SlurmArguments(collector_partition=""), parallel=parallel, serial=serial)
    return _start(config, where, run_dir, overrides, seeds, sweep, check)


def submit(
    config: ConfigSource | Sequence[ConfigSource],
    *,
    run_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    seeds: Iterable[int] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    parallel: int | None = None,
    runs_per_job: int | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    chain: int | None = None,
    collector_partition: str | None = None,
    sbatch: Sbatch | None = None,
    collector_sbatch: Sbatch | None = None,
    check: bool = True,
    platform: str = "slurm",
) -> Any:
    """Queues a run or a sweep, and returns at once what `run` does.

    In `sbatch`, True sets a bare flag and None removes a directive. With `platform="k8s"`, the config's
    `kubernetes` section takes the place of the Slurm arguments.
    """
    slurm = SlurmArguments(
        named={"partition": partition, "time": time},
        sbatch=sbatch or {},
        collector_partition=collector_partition,
        collector_sbatch=collector_sbatch or {},
        chain=chain,
    )
    where = Where(platform=platform, slurm=slurm, runs_per_job=runs_per_job, parallel=parallel)
    return _start(config, where, run_dir, overrides, seeds, sweep, check)


def tune(
    config: ConfigSource,
    *,
    run_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    platform: str | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    chain: int | None = None,
    sbatch: Sbatch | None = None,
    runs_per_job: int | None = None,
    serial: bool = False,
    check: bool = True,
) -> list[Status]:
    """Searches the config's `tune` section, and returns the status of each run so far.

    With `platform` or a Slurm argument, it queues the search and returns at once. Otherwise it returns when
    the search has ended here, and raises RunError if that has failed.
    """
    slurm = SlurmArguments(named={"partition": partition, "time": time}, sbatch=sbatch or {}, chain=chain)
    platform = platform or ("slurm" if slurm.are_given or runs_per_job else None)
    where = Where(platform=platform, slurm=slurm, runs_per_job=runs_per_job, serial=serial)
    folder = Path(run_dir) if run_dir else None
    return _result(
        starting.start(
            [_source(config)], where, kind="search", run_dir=folder, overrides=overrides or {}, check=check
        )
    )


def resume(
    run_dir: AnyPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    local: bool = False,
    parallel: int | None = None,
    runs_per_job: int | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    chain: int | None = None,
    sbatch: Sbatch | None = None,
    check: bool = True,
) -> Any:
    """Continues a run, a sweep or a search as it was last started, and returns what `status` does.

    On a cluster it returns at once, and otherwise when training has ended. The Slurm arguments move the run
    to Slurm, and `local` trains it here. Raises RunError if a single run fails here.
    """
    slurm = SlurmArguments(named={"partition": partition, "time": time}, sbatch=sbatch or {}, chain=chain)
    platform = "slurm" if slurm.are_given else None
    where = Where(platform=platform, slurm=slurm, runs_per_job=runs_per_job, parallel=parallel, local=local)
    return _result(starting.resume(Path(run_dir), where, overrides=overrides or {}, check=check))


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


def _start(
    config: ConfigSource | Sequence[ConfigSource],
    where: Where,
    run_dir: AnyPath | None,
    overrides: Mapping[str, Any] | None,
    seeds: Iterable[int] | None,
    sweep: Mapping[str, Iterable[Any]] | None,
    check: bool,
) -> Status | list[Status]:
    axes, is_list = given_axes(sweep or {}, seeds), isinstance(config, list | tuple)
    if is_list and not config:
        raise InputError("The list of configs is empty. Give at least one.")
    started = starting.start(
        list(map(_source, config)) if isinstance(config, list | tuple) else [_source(config)],
        where,
        kind="sweep" if axes or is_list else "run",
        run_dir=Path(run_dir) if run_dir else None,
        overrides=overrides or {},
        axes=axes,
        check=check,
    )
    return _result(started)


def _result(started: starting.Started) -> Any:
    """Returns the statuses. Raises RunError if a single run or a search has failed in the foreground."""
    if started.job_ids is None and started.kind != "sweep":
        whole = started.statuses[0] if started.kind == "run" else read_search(SearchDir(started.path))
        if whole.state == "failed":
            raise RunError(whole.reason)
    return started.statuses[0] if started.kind == "run" else started.statuses


def _source(config: object) -> Path | Mapping[str, Any]:
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config must be a file's path or a dict, not {config!r:.60}.")
    return config if isinstance(config, Mapping) else Path(config)
