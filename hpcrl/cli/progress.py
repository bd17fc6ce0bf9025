"""Shows the progress of the runs that a command trains in the foreground."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from hpcrl.cli.display import duration, number, quoted, summary
from hpcrl.core.errors import HpcrlError
from hpcrl.core.retry import Retry
from hpcrl.platforms.run_status import read_status
from hpcrl.results.output import printable
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

_READING_SECONDS = 0.25


class Progress:
    """Observes a job. It has a line for each run that trains, or for a search the news of its trials."""

    def __init__(self) -> None:
        self._lines: dict[Path, ProgressLine] = {}
        self._show_search: Callable[[], None] | None = None
        self._readings = Retry(_READING_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.show([])

    def show(self, runs: Sequence[RunDir]) -> None:
        if self._show_search:
            self._show_search()
            return
        # Neither a closed terminal nor a failing file system may stop the job.
        with contextlib.suppress(OSError, HpcrlError):
            for path in self._lines.keys() - {run.path for run in runs}:
                self._end(RunDir(path), self._lines.pop(path))
            for run in runs:
                if run.path not in self._lines:
                    self._begin(run)
            if self._readings.is_due():
                for path, line in self._lines.items():
                    line.show(RunDir(path).record())

    def _begin(self, run: RunDir) -> None:
        launch = run.identity().launch
        if launch.packing and launch.packing.is_search:
            from hpcrl.cli.search_display import SearchProgress

            self._show_search = SearchProgress(SearchDir(run.path.parent)).show
            return
        is_alone = not launch.packing or launch.packing.runs_at_once == 1
        self._lines[run.path] = ProgressLine(run, is_alone=is_alone, is_serial=launch.serial)
        self._readings.reset()

    def _end(self, run: RunDir, line: "ProgressLine") -> None:
        line.close()
        line.show_warnings(run.record())
        if run.identity().launch.packing:
            status = read_status(run)
            print(summary(status), file=sys.stderr if status.state == "failed" else sys.stdout, flush=True)


class ProgressLine:
    """A progress line shows how far a foreground run has come.

    On a terminal, a lone run's line is redrawn in place. Otherwise one is printed every 5 to 300 seconds.
    """

    def __init__(self, run: RunDir, *, is_alone: bool, is_serial: bool) -> None:
        self._run = run
        self._goal = run.config().stop.env_steps
        self._live = is_alone and sys.stdout.isatty() and not is_serial
        self._label = [] if is_alone else [run.path.name]
        self._began = time.monotonic()
        self._due = 0.0
        self._warned: set[str] = set()

    def close(self) -> None:
        if self._live:
            self._write("\r\x1b[K")

    def show_warnings(self, record: Record) -> None:
        clear = "\r\x1b[K" if self._live else ""
        for text in [text for text in record.warnings if text not in self._warned]:
            self._warned.add(text)
            self._write(f"{clear}WARNING: {printable(text)}\n")

    def show(self, record: Record) -> None:
        self.show_warnings(record)
        clear = "\r\x1b[K" if self._live else ""
        now, group = time.monotonic(), record.main
        if now < self._due:
            return
        if not self._due:
            self._write(f"Training in {quoted(str(self._run.path))}. Ctrl-C saves and stops.\n")
        self._due = now + (0.25 if self._live else min(max(5, (now - self._began) / 20), 300))
        steps = group.progress.env_steps
        parts = [
            *self._label,
            f"{duration(group.progress.seconds)}",
            f"{steps:,} steps" + (f" ({min(1, steps / self._goal):.0%})" if self._goal else ""),
            f"{group.steps_per_second:,.0f}/s",
            f"{group.progress.updates:,} updates",
            f"return {number(group.train_return)}",
            f"eval {number(group.eval_return)}",
            record.reason,
        ]
        line = printable("  ".join(parts).rstrip())
        # With wrapping off, a narrow terminal cuts the line short and does not scroll.
        self._write(f"{clear}\x1b[?7l{line}\x1b[?7h" if self._live else line + "\n")

    @staticmethod
    def _write(text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not stop the last save
            print(text, end="", flush=True)
