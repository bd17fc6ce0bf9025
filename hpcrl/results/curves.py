"""Smooths the curves of a metric, and averages them over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcrl.results.statistics import half_width

SIMILAR_LENGTH = 1.1  # the ratio up to which runs count as equally long
_POINTS = 200
_TITLES = {
    "eval/return": "Evaluation return",
    "train/return": "Training return",
    "train/reward_per_step": "Training reward per step",
    "eval/episode/is_success": "Success rate",
    "eval/episode/success": "Success rate",
}


class Curve(NamedTuple):
    """A curve is one metric of one run."""

    x: np.ndarray
    y: np.ndarray
    holds: bool  # the run met its goal or failed, so its last value stands for all later steps
    retest: float | None = None  # the last value again, from episodes that had no say in ending the run


class Band(NamedTuple):
    """A band is the mean of several curves with its 95% confidence interval."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band(curves: Sequence[Curve]) -> Band:
    """Returns the mean of the curves and its Student's t interval, over the range that all of them cover.

    A curve that `holds` does not shorten the range.
    """
    start = max(curve.x[0] for curve in curves)
    longest = max(curve.x[-1] for curve in curves)
    end = min((curve.x[-1] for curve in curves if not curve.holds), default=longest)
    x = np.unique(np.concatenate([curve.x for curve in curves]).clip(min(start, end), end))
    if len(x) > _POINTS:
        x = np.linspace(x[0], x[-1], _POINTS)
    values = np.array([_at(x, curve) for curve in curves])  # [runs, points]
    mean = values.mean(0)
    half = half_width(values) if len(curves) > 1 else 0.0
    return Band(x, mean, mean - half, mean + half)


def _at(x: np.ndarray, curve: Curve) -> np.ndarray:
    """Resamples the curve at `x`, by averaging where several points are near and interpolating elsewhere."""
    nearest = np.searchsorted((x[1:] + x[:-1]) / 2, curve.x)
    within = (curve.x >= x[0]) & (curve.x <= x[-1])
    counts, sums = (np.bincount(nearest[within], weights, len(x)) for weights in (None, curve.y[within]))
    is_averaged = (counts > 1) & (x < curve.x[-1])  # from its end on, a curve has its last value alone
    values = np.where(is_averaged, sums / np.maximum(counts, 1), np.interp(x, curve.x, curve.y))
    if curve.retest is not None:
        # Where the other runs show their evaluations, a lucky one must count too, or the mean would be low.
        values[(x > curve.x[-1]) | (x == max(x[-1], curve.x[-1]))] = curve.retest
    return values


def smoothed(curve: Curve, points: int) -> Curve:
    """Returns the moving average of `points` points, rounded up to an odd number.

    The window shrinks on both sides near an end, or a rising curve would start too high and end too low.
    """
    index, sums = np.arange(len(curve.y)), np.concatenate([[0], curve.y.cumsum()])
    reach = np.minimum(index, index[::-1]).clip(max=points // 2)
    means = (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)
    return curve._replace(y=means) if points > 1 else curve


def title_of(metric: str) -> str:
    return _TITLES.get(metric, metric)
