"""This module holds the commands that compare methods on tasks: `plot` and `table`."""

import enum
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.client.results.output import require_kind, write_text
from hpcrl.client.search_status import read_search
from hpcrl.core.errors import InputError
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

if TYPE_CHECKING:
    from hpcrl.client.results.curves import Curve


class Axis(enum.StrEnum):
    env_steps = "env_steps"
    updates = "updates"
    seconds = "seconds"


Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")]
Metric = Annotated[str | None, typer.Option(help="Such as train/loss. Default: the return.")]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="OLD=NEW", help="Renames a method or a task, and orders them."),
]
Math = Annotated[bool, typer.Option("--math", help="Set what names have between $ signs as formulas.")]
TaskKeys = Annotated[
    list[str] | None,
    typer.Option("--task-key", metavar="KEY", help="The config keys that make a task. Default: the env's."),
]


def _read(paths: Sequence[Path], metric: str | None, x: str) -> tuple[str, dict[RunDir, "Curve"], list[str]]:
    """Returns the metric's full name, the runs' curves, and a note on each run that has none."""
    from hpcrl.client.results.curves import read_curves

    runs = list({run.path.resolve(): run for path in paths for run in RunDir.find_all(path)}.values())
    metric, curves = read_curves(runs, metric, x)
    return (
        metric,
        curves,
        [f"Left out {run.path.name}, which has no {metric}." for run in runs if run not in curves],
    )


def plot(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png, .pdf or .svg.")],
    metric: Metric = None,
    x: Annotated[Axis, typer.Option(help="The horizontal axis.")] = Axis.env_steps,
    smooth: Annotated[
        int, typer.Option(min=1, metavar="N", help="Average N neighbouring points of each run.")
    ] = 1,
    labels: Labels = None,
    task_keys: TaskKeys = None,
    math: Math = False,
    columns: Annotated[int | None, typer.Option(min=1, help="Panels in a row.")] = None,
) -> None:
    """Draw learning curves: a panel for each task, and for each method its seeds' mean and 95% interval.

    For a search's folder without --metric, draw each trial's score against each parameter.
    """
    from hpcrl.client.results import figures
    from hpcrl.client.results.comparison import compare
    from hpcrl.client.results.curves import smoothed, title_of

    require_kind(output, (".png", ".pdf", ".svg"))
    if len(runs) == 1 and not metric and SearchDir(runs[0]).exists():
        from hpcrl.client.results.search_figure import plot_search

        if x != Axis.env_steps or smooth > 1 or labels or task_keys or math:
            raise InputError("These flags are for learning curves. To draw those of a search, give --metric.")
        plot_search(read_search(SearchDir(runs[0])), output, columns)
        print(f"Wrote {output}.")
        return
    metric, curves, notes = _read(runs, metric, x.value)
    comparison = compare(list(curves), labels or [], task_keys or [])
    curves = {run: smoothed(curve, smooth) for run, curve in curves.items()}
    figures.plot(comparison, curves, output, x.value, title_of(metric), columns, math)
    sys.stderr.writelines(
        f"{note}\n" for note in notes + comparison.notes + figures.shortened(comparison, curves)
    )
    print(f"Wrote {output}.")


def table(
    runs: Runs,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Also write a .md, .tex or .csv.")
    ] = None,
    metric: Metric = None,
    at: Annotated[
        int | None,
        typer.Option(metavar="STEPS", parser=p.env_steps, help="Score the runs here. Default: at their end."),
    ] = None,
    last: Annotated[
        int, typer.Option(min=1, metavar="N", help="Score a run by the mean of its last N points.")
    ] = 1,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", metavar="TASK=LOW,HIGH", help="The scores that count as 0 and 1 in the IQM."),
    ] = None,
    labels: Labels = None,
    task_keys: TaskKeys = None,
    math: Math = False,
    transpose: Annotated[bool, typer.Option("--transpose", help="Give each task a row.")] = False,
    json: p.Json = False,
) -> None:
    """Tabulate methods by tasks: means over seeds with 95% intervals, and the interquartile mean (IQM)."""
    from hpcrl.client.results import scores, tables
    from hpcrl.client.results.comparison import compare
    from hpcrl.client.results.curves import title_of

    kind = output and require_kind(output, (".md", ".tex", ".csv"))
    metric, curves, without = _read(runs, metric, "env_steps")
    curves, unfinished = scores.finished(curves, at)
    result = scores.tabulate(
        compare(list(curves), labels or [], task_keys or []), curves, metric, last, ranges or []
    )
    result.notes += without + unfinished
    what = f"{title_of(metric)} at {'the end of training' if at is None else f'{at:,} env steps'}"
    what += f", averaged over the last {last} points" * (last > 1)
    text = tables.as_markdown(result, what, transpose=transpose, math_mode=math)
    if output:
        forms = {".md": text, ".tex": tables.as_latex(result, what, transpose=transpose, math_mode=math)}
        write_text(output, forms.get(str(kind)) or tables.as_long_csv(result))
    if json:
        display.print_json(result)
    else:
        print(text, end=f"\nWrote {output}.\n" if output else "")
