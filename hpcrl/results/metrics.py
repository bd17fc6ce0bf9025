"""This module reads runs' metrics with the settings that tell the runs apart, and writes them as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hpcrl.placement import MAIN_GROUP
from hpcrl.results.experiments import run_names, shown_name, varying_settings
from hpcrl.results.output import printable, write_text
from hpcrl.store.metrics import Row, read_rows
from hpcrl.store.rundir import RunDir


def labelled_rows(runs: Sequence[RunDir]) -> list[Row]:
    """Returns the rows of the runs' metrics, each with its run's name and varying settings."""
    for run in runs:
        run.require_data()
    return [
        {"run": name, **settings, **{key: value for key, value in row.items() if key != "format"}}
        for run, name, settings in zip(runs, _names(runs), varying_settings(runs), strict=True)
        for row in read_rows(run.metrics, MAIN_GROUP)
    ]


def _names(runs: Sequence[RunDir]) -> list[str]:
    """Returns the runs' names. Those that differed only in a credential get a number."""
    names = list(map(shown_name, runs, run_names(runs)))
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def write_csv(runs: Sequence[RunDir], path: Path) -> int:
    """Writes one CSV row for each row of the runs' metrics, and returns the number of rows."""
    rows = labelled_rows(runs)
    columns = list(dict.fromkeys(["run", *(key for row in rows for key in row)]))
    write_text(path, as_csv([columns, *([row.get(name) for name in columns] for row in rows)]))
    return len(rows)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Puts an apostrophe before text that looks like a formula, which a spreadsheet would otherwise run."""
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value)
