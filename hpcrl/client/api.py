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
    """Trains in the foreground until the run has ended, as `hpcrl run` does.

    ```python
    status = hpcrl.run("config.py", run_dir="runs/a", overrides={"seed": 1})
    statuses = hpcrl.run("config.py", seeds=range(3), sweep={"algo.learning_rate": [1e-4, 3e-4]})
    again = hpcrl.run("runs/a", run_dir="runs/a-again")  # from its stored config and frozen code
    ```

    Args:
        config: A config file's path, a config as a dict, or the path of a run or a sweep to repeat. A list of
            them makes a sweep.
        run_dir: The run directory, or the folder of a sweep. The default is `runs/NAME` or `runs/NAME-sweep`,
            and a repeat has none. If it already holds this run, training continues from its checkpoint.
        overrides: Values for dotted config keys, as `--set` gives them, such as `{"algo.epochs": 4}`.
        seeds: Makes a sweep, with a run for each seed.
        sweep: Makes a sweep, with a run for each combination of the values of these dotted keys.
        parallel: The most runs of a sweep that train at once. The default is as many as fit.
        serial: Whether to train in this process and on one rank, where `breakpoint()` works.
        check: Whether a child process tries the env, your code and any dataset before anything is written.

    Returns:
        The run's `Status`. For a sweep, a list with the `Status` of each run, even if some have failed.

    Raises:
        InputError: The config or an argument is wrong, or `run_dir` holds another run.
        RunError: A single run has failed.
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
    """Queues a run or a sweep and returns at once, as `hpcrl submit` does.

    ```python
    status = hpcrl.submit("config.py", partition="gpu", time="24h", sbatch={"account": "lab"})
    status = hpcrl.wait(status.run_dir)
    ```

    Args:
        config: A config file's path, a config as a dict, or the path of a run or a sweep to repeat. A list of
            them makes a sweep.
        run_dir: The run directory, or the folder of a sweep. The default is `runs/NAME` or `runs/NAME-sweep`,
            and a repeat has none. If it already holds this run, training continues from its checkpoint.
        overrides: Values for dotted config keys, as `--set` gives them, such as `{"algo.epochs": 4}`.
        seeds: Makes a sweep, with a run for each seed.
        sweep: Makes a sweep, with a run for each combination of the values of these dotted keys.
        parallel: The most runs of a sweep that train at once.
        runs_per_job: How many runs of a sweep train at once in each job, on the same GPU.
        partition: The Slurm partition. The default is the profile's, or the cluster's.
        time: The limit of each job, such as `"24h"`. A run goes on in the next job.
        chain: How many further jobs to queue now, at a site where jobs can neither requeue nor submit.
        collector_partition: Runs the collectors as a job array on this partition.
        sbatch: Further directives, such as `{"account": "lab"}`. `True` sets a flag without a value, and
            `None` removes a directive.
        collector_sbatch: Like `sbatch`, for the collectors' job array.
        check: Whether a child process tries the env, your code and any dataset before anything is written.
        platform: `"slurm"` or `"k8s"`. For `"k8s"`, the config's `kubernetes` section takes the place of the
            Slurm arguments.

    Returns:
        The run's `Status`. For a sweep, a list with the `Status` of each run.

    Raises:
        InputError: The config or an argument is wrong, or `run_dir` holds another run.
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
    """Searches the config's `tune` section for good settings, as `hpcrl tune` does.

    With `platform`, `runs_per_job` or a Slurm argument, it queues the search and returns at once. Otherwise
    it trains here, and returns when the search has ended.

    Args:
        config: A config file's path, or a config as a dict.
        run_dir: The search's folder, by default `runs/NAME-search`. If it holds this search, that goes on.
        overrides: Values for dotted config keys, such as `{"tune.trials": 60}`.
        platform: `"slurm"` or `"k8s"`.
        partition: The Slurm partition. The default is the profile's, or the cluster's.
        time: The limit of each job, such as `"24h"`. A run goes on in the next job.
        chain: How many further jobs to queue now, at a site where jobs can neither requeue nor submit.
        sbatch: Further directives, such as `{"account": "lab"}`. `True` sets a flag without a value, and
            `None` removes a directive.
        runs_per_job: How many runs train at once in each job, on the same GPU.
        serial: Whether each run has just one process, which starts sooner.
        check: Whether a child process tries the env, your code and any dataset before anything is written.

    Returns:
        The `Status` of each run so far. Its `trial` has the values and the score.

    Raises:
        InputError: The config or an argument is wrong, or `run_dir` holds another search.
        RunError: The search has failed in the foreground.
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
    """Continues a run, a sweep or a search with its frozen code, as `hpcrl resume` does.

    It goes on in the way that it was last started, unless a Slurm argument moves it to Slurm or `local` to
    this machine. On a cluster the call returns at once, and otherwise when training has ended.

    Args:
        run_dir: A run directory, or the folder of a sweep or a search.
        overrides: New values for dotted config keys, such as `{"stop.env_steps": 2_000_000}`.
        local: Whether to train in the foreground, even if the run was on a cluster.
        parallel: The most runs of a sweep, or trials of a search, that train at once.
        runs_per_job: How many runs train at once in each job, on the same GPU.
        partition: The Slurm partition.
        time: The limit of each job, such as `"24h"`.
        chain: How many further jobs to queue now, at a site where jobs can neither requeue nor submit.
        sbatch: Further directives, such as `{"account": "lab"}`. `True` sets a flag without a value, and
            `None` removes a directive.
        check: Whether a child process tries the env, your code and any dataset before anything is written.

    Returns:
        The run's `Status`. For a folder, a list with the `Status` of each run.

    Raises:
        InputError: The run is still live, or a key cannot change in mid-run.
        RunError: A single run or a search has failed in the foreground.
    """
    slurm = SlurmArguments(named={"partition": partition, "time": time}, sbatch=sbatch or {}, chain=chain)
    platform = "slurm" if slurm.are_given else None
    where = Where(platform=platform, slurm=slurm, runs_per_job=runs_per_job, parallel=parallel, local=local)
    return _result(starting.resume(Path(run_dir), where, overrides=overrides or {}, check=check))


def status(run_dir: AnyPath) -> Any:
    """Returns the state and progress of a run, with the fields that `hpcrl status --json` prints.

    Args:
        run_dir: A run directory, or any folder with runs in it.

    Returns:
        The run's `Status`. For a folder, a list with the `Status` of each run.

    Raises:
        InputError: There is no run at `run_dir`.
    """
    return _per_run(Path(run_dir), read_statuses(RunDir.find_all(Path(run_dir))))


def wait(run_dir: AnyPath, *, timeout: float | None = None) -> Any:
    """Waits until the runs have ended, whether they completed, stopped or failed.

    Args:
        run_dir: A run directory, or any folder with runs in it.
        timeout: The most seconds to wait. The default is no limit.

    Returns:
        The run's `Status`. For a folder, a list with the `Status` of each run.

    Raises:
        TimeoutError: `timeout` has passed. The runs go on.
    """
    seconds = math.inf if timeout is None else timeout
    return _per_run(Path(run_dir), control.wait(Path(run_dir), seconds))


def stop(run_dir: AnyPath) -> Any:
    """Saves and stops a run, as `hpcrl stop` does, and returns once none of its processes or jobs is left.

    Args:
        run_dir: A run directory, or the folder of a sweep or a search.

    Returns:
        The run's `Status`. For a folder, a list with the `Status` of each run.
    """
    return _per_run(Path(run_dir), control.stop_all(Path(run_dir)))


def metrics(run_dir: AnyPath, kind: str | None = None) -> list[dict[str, Any]]:
    """Returns the rows of metrics of a run or a folder of runs.

    ```python
    frame = pandas.DataFrame(hpcrl.metrics("runs/a", "eval"))
    ```

    Args:
        run_dir: A run directory, or any folder with runs in it.
        kind: `"train"`, `"eval"` or `"retest"`. The default is rows of all kinds.

    Returns:
        A dict for each row. Each also has its `run`, and for a folder the keys in which the runs differ.

    Raises:
        InputError: There is no run at `run_dir`, or `kind` is none of these.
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
