"""This module holds the live table of `hpcrl status --watch`."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from hpcrl.cli.display import duration, number, short_reason
from hpcrl.cli.search_display import print_search
from hpcrl.client.control import follow_folder, have_ended
from hpcrl.placement import MAIN_GROUP
from hpcrl.platforms.run_status import Status
from hpcrl.platforms.search_status import read_search
from hpcrl.results.output import printable
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

_BARS = "▁▂▃▄▅▆▇█"
_COLOURS = {
    "pending": "yellow",
    "running": "cyan",
    "stopped": "dim",
    "pruned": "dim",
    "completed": "green",
    "failed": "bold red",
}
_REASON_WIDTH = 17  # characters; the column also gets any spare width
_CURVE_SECONDS = 5.0  # between two readings of a run's metrics
_LOG_SECONDS = 30.0  # between tables, where the output is not a terminal


def sparkline(values: Sequence[float], width: int = 12) -> str:
    """Returns up to `width` bar characters, each showing the mean of one stretch of `values`."""
    parts = min(width, len(values))
    means = [
        statistics.fmean(values[i * len(values) // parts : (i + 1) * len(values) // parts])
        for i in range(parts)
    ]
    low, span = min(means, default=0), max(means, default=0) - min(means, default=0)
    return "".join(_BARS[round(7 * (mean - low) / span) if span else 0] for mean in means)


class StatusTable:
    """A status table has one row for each run, and caches each run's learning curve."""

    def __init__(self) -> None:
        # Run directory -> (when the metrics were read, the progress at that time, the sparkline).
        self._curves: dict[str, tuple[float, object, str]] = {}

    def _curve(self, run: RunDir, status: Status) -> str:
        """Returns a sparkline of the run's evaluation returns, or of its training returns if it has none."""
        read_at, seen, bars = self._curves.get(status.run_dir, (0.0, None, ""))
        progress = status.env_steps, status.state
        if progress != seen and (time.monotonic() > read_at + _CURVE_SECONDS or status.state != "running"):
            rows = [row for row in read_rows(run.metrics, MAIN_GROUP) if row.get("return") is not None]
            bars = sparkline(
                [row["return"] for row in [row for row in rows if row["kind"] == "eval"] or rows]
            )
            self._curves[status.run_dir] = time.monotonic(), progress, bars
        return bars

    def table(self, statuses: Sequence[Status], width: int) -> Table:
        """Returns the table, fitted to a terminal of `width` characters."""
        rows = [self._cells(RunDir(Path(status.run_dir)), status) for status in statuses]
        widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
        widths["REASON"] = min(widths["REASON"], _REASON_WIDTH)
        for title in "RESTARTS", "SAVED", "STEPS/S", "CURVE":  # dropped in this order if too wide
            if sum(widths.values()) + 2 * len(widths) > width:
                del widths[title]
        widths["REASON"] += max(0, width - sum(widths.values()) - 2 * len(widths))
        table = Table(box=None, pad_edge=False)
        for title in widths:
            justify: Literal["left", "right"] = (
                "left" if title in ("RUN", "STATE", "CURVE", "REASON") else "right"
            )
            table.add_column(title, justify=justify, no_wrap=True, max_width=widths[title])
        for row in rows:
            styles = {"STATE": _COLOURS[row["STATE"]], "CURVE": "cyan"}
            table.add_row(*(Text(row[title], styles.get(title, "")) for title in widths))
        return table

    def _cells(self, run: RunDir, one: Status) -> dict[str, str]:
        return {
            "RUN": printable(run.path.name),
            "STATE": "pruned" if one.is_pruned else one.state,
            "STEPS": f"{one.env_steps:,}",
            "RETURN": number(one.train_return if one.eval_return is None else one.eval_return),
            "CURVE": self._curve(run, one),
            "STEPS/S": f"{one.steps_per_second:,.0f}",
            "RESTARTS": str(one.restarts),
            "SAVED": f"{duration(time.time() - one.checkpoint_time)} ago" if one.checkpoint_time else "-",
            "REASON": short_reason(one.reason)
            or (printable(f"WARNING: {one.warnings[-1]}") if one.warnings else ""),
        }


def watch(path: Path) -> None:
    """Keeps the table up to date until all the runs at or below `path` have ended."""
    console, board, due = Console(), StatusTable(), 0.0
    if not console.is_terminal:
        console.width = 200
    with Live(console=console, auto_refresh=False) as live:
        for statuses in follow_folder(path, 1.0):
            live.update(board.table(statuses, console.width), refresh=True)
            if not console.is_terminal and not have_ended(statuses) and time.monotonic() > due:
                due = time.monotonic() + _LOG_SECONDS
                console.print(board.table(statuses, console.width), "")
    if SearchDir(path).exists():
        print()
        print_search(read_search(SearchDir(path)))
