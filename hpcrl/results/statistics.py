"""The statistics of `hpcrl table` and `hpcrl plot`. All intervals are at 95%."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

Interval = tuple[float, float]


def half_width(values: np.ndarray) -> np.ndarray:
    """Returns the half-width of Student's t interval of the mean over the first axis, of two or more seeds.

    A bootstrap of three seeds could not reach beyond their range, and would miss the mean one time in four.
    """
    return stats.t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / np.sqrt(len(values))


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Returns Student's t interval of the mean, or None for a single score."""
    if len(scores) < 2:
        return None
    half = half_width(np.array(scores, float))
    return float(np.mean(scores) - half), float(np.mean(scores) + half)


def interquartile_mean(tasks: Sequence[Sequence[float]]) -> tuple[float, Interval | None]:
    """Returns the mean of the middle half of all tasks' scores, and its interval.

    Tasks weigh the same, however many seeds they have. The interval is Student's, with the standard error of
    a jackknife that leaves out one seed of one task at a time. There is none if a task has a single score.
    """
    scores = np.concatenate(tasks, dtype=float)
    order = scores.argsort()
    counts = np.array([len(task) for task in tasks])
    task_of = np.repeat(np.arange(len(tasks)), counts)[order]
    scores = scores[order]
    weights = 1 / (len(tasks) * counts[task_of])
    cut = len(scores) // 4 / len(scores)
    value = _trimmed_mean(scores, weights, cut)
    if counts.min() < 2:
        return value, None
    variances = np.zeros(len(tasks))
    for task, count in enumerate(counts):
        others = np.where(task_of == task, weights * count / (count - 1), weights)
        without = [
            _trimmed_mean(scores, np.where(np.arange(len(scores)) == left_out, 0, others), cut)
            for left_out in np.flatnonzero(task_of == task)
        ]
        variances[task] = (count - 1) * np.var(without)
    # One task may make all the noise, and a few seeds cannot show that it does not.
    half = float(stats.t.ppf(0.975, counts.min() - 1) * np.sqrt(variances.sum()))
    return value, (value - half, value + half)


def _trimmed_mean(scores: np.ndarray, weights: np.ndarray, cut: float) -> float:
    """Returns the mean of sorted scores, less the share `cut` of the weight at each end."""
    kept = np.diff(np.concatenate([[0], weights.cumsum()]).clip(cut, 1 - cut))
    return float(np.average(scores, weights=kept))
