"""This module holds `hpcrl tune`, and what `hpcrl resume` does with a search."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import InputError
from hpcrl.platforms.site_profile import load_profile

if TYPE_CHECKING:
    from hpcrl.client.searching import SearchStart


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
    platform: p.Platform = None,
    image: p.Image = None,
    volume_claim: p.VolumeClaim = None,
    namespace: p.Namespace = None,
    dry_run: p.DryRun = False,
) -> None:
    """Search the config's `tune` section for good settings.

    With --platform or a flag for a cluster, it queues the search and returns. Without, it trains here.
    """
    from hpcrl.client import searching

    flags = p.SlurmFlags.of(context)._replace(parallel=None)
    kubernetes = p.kubernetes_overrides(image, volume_claim, namespace)
    scheduler = p.chosen_platform(platform, flags, kubernetes) or (
        "slurm" if runs_per_job or dry_run else None
    )
    if serial and scheduler:
        raise InputError(
            "--serial trains on this machine, so it takes no flags for a cluster. Leave one out."
        )
    overrides = parse_overrides(settings) | kubernetes | _seeds(seeds) | parallel_override(parallel)
    profile = load_profile()
    where = searching.Where(functools.partial(flags.options, profile), scheduler, runs_per_job, serial)
    with searching.starting(config, run_dir, overrides, profile, where, check=check) as start:
        carry_out(start, dry_run=dry_run)


def parallel_override(parallel: int | None) -> dict[str, int]:
    return {"tune.parallel": parallel} if parallel else {}


def _seeds(text: str | None) -> dict[str, int]:
    from hpcrl.client.sweep import parse_seeds

    if text is None:
        return {}
    seeds = parse_seeds(text)
    if seeds != list(range(seeds[0], seeds[0] + len(seeds))):
        raise InputError(f"--seeds {text!r} must be one range for a search, such as 0-2.")
    return {"seed": seeds[0], "tune.seeds": len(seeds)}


def carry_out(start: "SearchStart", *, dry_run: bool) -> None:
    """Prints, queues or trains a search. Exits with 1 if it has failed here."""
    from hpcrl.cli import search_display

    if dry_run:
        print(start.dry_run(), end="")
    elif start.where.scheduler:
        jobs = ", ".join(dict.fromkeys(job.partition("_")[0] for job in start.queue()))
        rest = start.requests and start.requests[0].starts_trials
        submitted = f"Submitted {len(start.requests)} run(s) as job {jobs}."
        print(
            submitted + " The jobs start any further trials." * bool(rest) if jobs else "No run needs a job."
        )
        print(f"  hpcrl status {display.quoted(str(start.search.path))}")
    else:
        status = start.train(search_display.SearchProgress(start.search).show)
        print()
        search_display.report_and_exit(status, ("completed", "stopped"))
