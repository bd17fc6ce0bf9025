"""The command `hpcrl tune`."""

from pathlib import Path
from typing import Annotated

import typer

from hpcrl.cli import parameters as p
from hpcrl.cli.progress import Progress
from hpcrl.cli.started import report
from hpcrl.client.where import Where
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import InputError


def tune(
    context: typer.Context,
    config: p.ConfigFile,
    run_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME-search.")] = None,
    settings: p.Set = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="0-2", help="The seeds of each trial. Sets seed and tune.seeds.")
    ] = None,
    parallel: Annotated[int | None, typer.Option(min=1, metavar="N", help="Sets tune.parallel.")] = None,
    serial: Annotated[
        bool, typer.Option("--serial", help="Train here, with one process for each run.")
    ] = False,
    check: p.Check = True,
    runs_per_job: p.RunsPerJob = None,
    partition: p.Partition = None,
    time: p.Time = None,
    account: p.Account = None,
    qos: p.Plain = None,
    constraint: p.Plain = None,
    nodelist: p.Plain = None,
    sbatch: p.Sbatch = None,
    collector_partition: p.CollectorPartition = None,
    collector_sbatch: p.CollectorSbatch = None,
    chain: p.Chain = None,
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Search the config's `tune` section for good settings.

    With --platform or a flag for a cluster, it queues the search and returns. Without, it trains here.
    """
    from hpcrl.client import starting

    flags, kubernetes = p.SlurmFlags.of(context), p.kubernetes_overrides(image, volume_claim, namespace)
    where = Where(
        platform=p.chosen_platform(platform, flags, kubernetes)
        or ("slurm" if runs_per_job or dry_run else None),
        slurm=flags.arguments,
        runs_per_job=runs_per_job,
        dry_run=dry_run,
        serial=serial,
    )
    overrides = parse_overrides(settings) | kubernetes | _seeds(seeds)
    if parallel:
        overrides["tune.parallel"] = parallel
    with Progress() as progress:
        started = starting.start(
            [config],
            where,
            kind="search",
            run_dir=run_dir,
            overrides=overrides,
            check=check,
            observer=progress.show,
        )
    report(started)


def _seeds(text: str | None) -> dict[str, int]:
    from hpcrl.client.sweep import parse_seeds

    if text is None:
        return {}
    seeds = parse_seeds(text)
    if seeds != list(range(seeds[0], seeds[0] + len(seeds))):
        raise InputError(f"--seeds {text!r} must be one range for a search, such as 0-2.")
    return {"seed": seeds[0], "tune.seeds": len(seeds)}
