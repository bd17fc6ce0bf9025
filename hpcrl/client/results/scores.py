"""This module gives each run a score, and sums the scores up by method and task for `hpcrl table`."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from hpcrl.client.results.comparison import Comparison
from hpcrl.client.results.curves import SIMILAR_LENGTH, Curve
from hpcrl.client.results.statistics import Interval, interquartile_mean, mean_interval
from hpcrl.core.errors import InputError
from hpcrl.platforms.run_status import read_statuses
from hpcrl.store.rundir import RunDir


class ScoreCell(Struct):
    """One method's result on one task."""

    method: str
    task: str
    seeds: int
    mean: float
    interval: Interval | None
    scores: list[float]
    runs: list[str]


class Aggregate(Struct):
    """One method's interquartile mean over all tasks, of the normalised scores."""

    method: str
    value: float
    interval: Interval | None


class Table(Struct, kw_only=True):
    """What `hpcrl table --json` prints."""

    metric: str
    methods: list[str]
    tasks: list[str]
    cells: list[ScoreCell]
    iqm: list[Aggregate]
    ranges: dict[str, Interval]  # the scores of each task that count as 0 and 1 in `iqm`
    notes: list[str]


def finished(curves: dict[RunDir, Curve], at: int | None) -> tuple[dict[RunDir, Curve], list[str]]:
    """Returns the curves that give a score, each cut off where that is taken, and a note on each other one.

    Without `at`, those are the completed runs'. Otherwise they are those that reach `at` env steps, or that
    ended before by meeting their goal.
    """
    kept, notes = {}, []
    for (run, curve), status in zip(curves.items(), read_statuses(list(curves)), strict=True):
        stop = len(curve.x) if at is None else int(np.searchsorted(curve.x, at)) + 1
        state = "pruned" if status.is_pruned else status.state
        if state == "completed" if at is None else stop <= len(curve.x) or curve.met_goal:
            kept[run] = Curve(curve.x[:stop], curve.y[:stop], curve.met_goal and stop >= len(curve.x))
            if at and (steps := int(kept[run].x[-1])) > SIMILAR_LENGTH * at:
                notes.append(
                    f"{run.path.name} is scored at {steps:,} env steps, its first point from there on."
                )
        else:
            notes.append(f"Left out {run.path.name}, which is {state} at {status.env_steps:,} env steps.")
    if not kept:
        most = max(int(curve.x[-1]) for curve in curves.values())
        raise InputError(
            f"No run has {'completed' if at is None else f'reached {at:,} env steps'}. To compare them at "
            f"an earlier step, give --at with up to {most}."
        )
    return kept, notes


def tabulate(
    comparison: Comparison, curves: dict[RunDir, Curve], metric: str, last: int, ranges: Sequence[str]
) -> Table:
    """Scores each run by the mean of its `last` points. `ranges` has texts of the form TASK=LOW,HIGH."""
    methods, tasks, notes = comparison.methods, comparison.tasks, list(comparison.notes)
    cells, bounds = [], {}
    if (fewest := min(len(curves[run].y) for cell in comparison.cells for run in cell.runs)) < last:
        raise InputError(f"--last {last} is more than the {fewest} points that a run has. Lower it.")
    for method, task, runs in sorted(
        comparison.cells, key=lambda one: (methods.index(one[0]), tasks.index(one[1]))
    ):
        scores, paths = [float(curves[run].y[-last:].mean()) for run in runs], [str(run.path) for run in runs]
        cells.append(
            ScoreCell(method, task, len(runs), float(np.mean(scores)), mean_interval(scores), scores, paths)
        )
    for task in tasks:
        own = [curves[run] for cell in comparison.cells if cell.task == task for run in cell.runs]
        bounds[task] = float(min(one.y.min() for one in own)), float(max(one.y.max() for one in own))
        steps = [int(one.x[-1]) for one in own if not one.met_goal]
        if steps and max(steps) > SIMILAR_LENGTH * min(steps):
            notes.append(
                f"The scores on {task} are from {min(steps):,} to {max(steps):,} env steps; see --at."
            )
    bounds |= dict(_parse_range(text, tasks) for text in ranges)
    aggregates = []
    for method in methods if tasks[1:] else []:
        row = [cell for cell in cells if cell.method == method]
        if len(row) < len(tasks):
            notes.append(f"{method} lacks a task, and so has no IQM.")
            continue
        if len({cell.seeds for cell in row}) > 1:
            notes.append(f"In the IQM of {method}, tasks with more seeds weigh more.")
        normalised = [[_normalised(score, *bounds[cell.task]) for score in cell.scores] for cell in row]
        aggregates.append(Aggregate(method, *interquartile_mean(normalised)))
    return Table(
        metric=metric, methods=methods, tasks=tasks, cells=cells, iqm=aggregates, ranges=bounds, notes=notes
    )


def _normalised(score: float, low: float, high: float) -> float:
    """A task on which the metric never changed gives every method the same 0."""
    return (score - low) / (high - low) if high != low else 0.0


def _parse_range(text: str, tasks: list[str]) -> tuple[str, Interval]:
    task, _, numbers = text.rpartition("=")
    try:
        low, high = map(float, numbers.split(","))
        if task in tasks and low != high and math.isfinite(high - low):
            return task, (low, high)
    except ValueError:
        pass
    known = "".join(f"\n  {name}" for name in tasks)
    raise InputError(
        f"--range {text!r} must be TASK=LOW,HIGH, with two different numbers and one of these:{known}"
    )
