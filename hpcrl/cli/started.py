"""Prints what a start has done: how its runs have ended, the jobs that it has queued, or their script."""

from typing import TYPE_CHECKING

import typer

from hpcrl.cli import display
from hpcrl.store.searches import SearchDir

if TYPE_CHECKING:
    from hpcrl.client.starting import Started

_NO_FAILURE = ("completed", "stopped", "pending")


def report(started: "Started") -> None:
    """Exits with 1 if a run or a search has failed in the foreground."""
    if started.script is not None:
        print(started.script, end="")
    elif started.kind == "run" and not started.job_ids:
        display.report_and_exit(started.statuses, _NO_FAILURE)
    elif started.job_ids is not None:
        _print_jobs(started, started.job_ids)
    elif started.kind == "search":
        from hpcrl.cli import search_display
        from hpcrl.platforms.search_status import read_search

        print()
        search_display.report_and_exit(read_search(SearchDir(started.path)), _NO_FAILURE)
    else:
        print()
        display.print_statuses(started.statuses)
        if any(status.state == "failed" for status in started.statuses):
            raise typer.Exit(1)


def _print_jobs(started: "Started", job_ids: list[str]) -> None:
    folder, queued, runs = display.quoted(str(started.path)), len(job_ids), len(started.statuses)
    ids = ", ".join(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
    if started.kind == "run":
        print(f"Submitted job {ids}.\n  hpcrl status {folder}\n  hpcrl logs {folder} -f")
    elif started.kind == "search":
        rest = " The jobs start any further trials." if started.starts_trials else ""
        print(f"Submitted {queued} run(s) as job {ids}.{rest}" if queued else "No run needs a job.")
        print(f"  hpcrl status {folder}")
    else:
        rest = f" The other {runs - queued} are live or complete." if queued < runs else ""
        submitted = f"Submitted {queued} of {runs} runs as job {ids}.{rest}"
        print(submitted if queued else "Every run is live or complete.")
        print(f"  hpcrl status {folder} --watch")
