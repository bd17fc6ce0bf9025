"""This module holds the commands that compare runs: `plot`, `table` and `diff`."""

import enum
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.config.forms import shown
from hpcrl.core.errors import InputError
from hpcrl.platforms.search_status import read_search
from hpcrl.results.output import printable, require_kind, say, write_text
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

if TYPE_CHECKING:
    from hpcrl.results.comparison import Comparison
    from hpcrl.results.outcomes import Outcome
    from hpcrl.results.tracks import Track


class Axis(enum.StrEnum):
    env_steps = "env_steps"
    updates = "updates"
    seconds = "seconds"


Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")]
# A list, so that a second --metric is refused and does not replace the first.
Metrics = Annotated[
    list[str] | None, typer.Option("--metric", help="Such as train/loss. Default: the return.")
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="OLD=NEW", help="Renames a method or a task, and orders them."),
]
Math = Annotated[bool, typer.Option("--math", help="Set what names have between $ signs as formulas.")]
TaskKeys = Annotated[
    list[str] | None,
    typer.Option("--task-key", metavar="KEY", help="The config keys that make a task. Default: the env's."),
]
EvalEnvs = Annotated[
    bool,
    typer.Option(
        "--eval-envs", help="Make each of a run's eval.envs a task, in place of the env it trains on."
    ),
]
PoolCode = Annotated[
    bool, typer.Option("--pool-code", help="Treat runs whose frozen code differs as seeds, and say so.")
]


def _read(
    paths: Sequence[Path], metrics: list[str] | None, x: str, eval_envs: bool
) -> tuple[str, dict["Track", "Outcome"]]:
    """Returns the metric's full name, and the outcomes of the runs' tracks."""
    from hpcrl.results.outcomes import read_outcomes
    from hpcrl.results.retest import play_retest

    if metrics and len(set(metrics)) > 1:
        raise InputError("A table or a figure shows one --metric. Repeat the command for each.")
    runs = list({run.path.resolve(): run for path in paths for run in RunDir.find_all(path)}.values())
    return read_outcomes(runs, metrics[0] if metrics else None, x, play_retest, eval_envs=eval_envs)


def _runs_of(tracks: Iterable["Track"]) -> list[RunDir]:
    return list(dict.fromkeys(track.run for track in tracks))


def _with_metric(comparison: "Comparison", outcomes: dict["Track", "Outcome"], metric: str) -> "Comparison":
    """Drops the cells whose runs completed without the metric, and adds the notes on the runs."""
    from hpcrl.results.experiments import track_name

    cells, notes = [], list(comparison.notes)
    for cell in comparison.cells:
        own = [outcomes[track] for track in cell.tracks]
        if any(len(outcome.y) or outcome.state != "completed" for outcome in own):
            cells.append(cell)
            notes += [outcome.note for outcome in own if outcome.note]
        else:
            notes += [f"Left out {track_name(track)}, which has no {metric}." for track in cell.tracks]
    if not cells:
        raise InputError(
            printable(f"No run has {metric} from before it met its goal. Choose another --metric.")
        )
    hides_tasks = any(len(track.config.eval.envs) > 1 and not track.entry for track in outcomes)
    if hides_tasks and metric == "eval/return":
        notes.append("To make each of a run's eval.envs a task, give --eval-envs.")
    return comparison._replace(notes=notes).only(cells)


def plot(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png, .pdf or .svg.")],
    metrics: Metrics = None,
    x: Annotated[Axis, typer.Option(help="The horizontal axis.")] = Axis.env_steps,
    smooth: Annotated[
        int, typer.Option(min=1, metavar="N", help="Average N neighbouring points of each run.")
    ] = 1,
    labels: Labels = None,
    task_keys: TaskKeys = None,
    eval_envs: EvalEnvs = False,
    pool_code: PoolCode = False,
    math: Math = False,
    columns: Annotated[int | None, typer.Option(min=1, help="Panels in a row.")] = None,
) -> None:
    """Draw learning curves: a panel for each task, and for each method its seeds' mean and 95% interval.

    For a search's folder without --metric, draw each trial's score against each parameter.
    """
    from hpcrl.results import figures, pooling
    from hpcrl.results.comparison import compare
    from hpcrl.results.curves import title_of

    require_kind(output, (".png", ".pdf", ".svg"))
    if len(runs) == 1 and not metrics and SearchDir(runs[0]).exists():
        from hpcrl.results.retest import play_retest
        from hpcrl.results.search_figure import plot_search

        if x != Axis.env_steps or smooth > 1 or labels or task_keys or eval_envs or pool_code or math:
            raise InputError("These flags are for learning curves. To draw those of a search, give --metric.")
        plot_search(read_search(SearchDir(runs[0])), play_retest, output, columns)
        say(f"Wrote {output}.")
        return
    metric, outcomes = _read(runs, metrics, x.value, eval_envs)
    comparison = compare(
        _runs_of(outcomes),
        labels or [],
        task_keys or [],
        metric=metric,
        eval_envs=eval_envs,
        pool_code=pool_code,
    )
    comparison = _with_metric(comparison, outcomes, metric)
    caption = pooling.pooled_code(comparison) if pool_code else []
    figures.plot(
        comparison, outcomes, output, x.value, title_of(metric), columns, math, smooth, " ".join(caption)
    )
    notes = comparison.notes + caption + pooling.other_packages(comparison)
    for note in notes + figures.shortened(comparison, outcomes):
        say(note, file=sys.stderr)
    say(f"Wrote {output}.")


def table(
    runs: Runs,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Also write a .md, .tex or .csv.")
    ] = None,
    metrics: Metrics = None,
    at: Annotated[
        int | None,
        typer.Option(metavar="STEPS", parser=p.env_steps, help="Score the runs here. Default: at their end."),
    ] = None,
    last: Annotated[
        int, typer.Option(min=1, metavar="N", help="Score a run by the mean of its last N points.")
    ] = 1,
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--range", metavar="TASK=LOW,HIGH", help="The scores that count as 0 and 1. The IQM needs all."
        ),
    ] = None,
    labels: Labels = None,
    task_keys: TaskKeys = None,
    eval_envs: EvalEnvs = False,
    pool_code: PoolCode = False,
    math: Math = False,
    transpose: Annotated[bool, typer.Option("--transpose", help="Give each task a row.")] = False,
    json: p.Json = False,
) -> None:
    """Tabulate methods by tasks: means over seeds with 95% intervals, and the interquartile mean (IQM)."""
    from hpcrl.results import pooling, scores, tables
    from hpcrl.results.comparison import compare
    from hpcrl.results.curves import title_of
    from hpcrl.results.experiments import BUDGETS

    kind = output and require_kind(output, (".md", ".tex", ".csv"))
    metric, outcomes = _read(runs, metrics, "env_steps", eval_envs)
    scores.require_scores(outcomes, at)
    pruned = {
        track.run: outcome
        for track, outcome in outcomes.items()
        if outcome.state == "pruned" and not scores.counts(outcome, at)
    }
    # Seeds must be scored at the same steps.
    score_keys = list(BUDGETS) if at is None else []
    if last > 1 and metric.startswith("eval/"):
        score_keys.append("eval.every_steps")
    kept = [run for run in _runs_of(outcomes) if run not in pruned]
    comparison = compare(
        kept,
        labels or [],
        task_keys or [],
        metric=metric,
        score_keys=score_keys,
        eval_envs=eval_envs,
        pool_code=pool_code,
    )
    comparison = _with_metric(comparison, outcomes, metric)
    result = scores.tabulate(comparison, outcomes, metric, at=at, last=last, ranges=ranges or [])
    result.notes += pooling.pooled_code(comparison) if pool_code else []
    result.notes += pooling.other_packages(comparison) + scores.left_out(pruned)
    when = "the end of training" if at is None else f"the first point from {at:,} env steps on"
    what = f"{title_of(metric)} at {when}"
    if last > 1:
        what += f", averaged over the last {last} points"
        if any(outcome.met_goal and outcome.retest is not None for outcome in outcomes.values()):
            what += " (of a run that met its goal, the retest alone)"
    if at is None and any(outcome.met_goal for outcome in outcomes.values()):
        what += ", which came early for a run that met its goal"
    if at is None and any(outcome.retest is not None for outcome in outcomes.values()):
        what += ", with a retest on new episodes in place of a last evaluation that could steer the run"
    text = tables.as_markdown(result, what, transpose=transpose, math_mode=math)
    if output:
        forms = {".md": text, ".tex": tables.as_latex(result, what, transpose=transpose, math_mode=math)}
        write_text(output, forms.get(str(kind)) or tables.as_long_csv(result))
    if json:
        display.print_json(result)
    else:
        print(text, end=printable(f"\nWrote {output}.\n") if output else "")


def diff(first: p.Run, second: p.Run, json: p.Json = False) -> None:
    """Show what differs between two runs: in config, frozen code, data and installed packages."""
    from hpcrl.results.run_diff import diff_runs

    result = diff_runs(RunDir.open(first), RunDir.open(second))
    if json:
        display.print_json(result)
        return
    parts = {
        "Config": [f"  {key}: {shown(old)!r} -> {shown(new)!r}" for key, (old, new) in result.config.items()],
        "Data": [f"  {name}: {old} -> {new}" for name, (old, new) in result.data.items()],
        "Packages": [f"  {name}: {old} -> {new}" for name, (old, new) in result.packages.items()],
        "Code": [text.removesuffix("\n") for text in result.code.values()],
    }
    for title, lines in parts.items():
        say("\n".join([f"{title}:", *lines]) if lines else f"{title}: no difference found")
    for note in result.notes:
        say(note)
