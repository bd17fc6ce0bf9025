"""Computes a run's score from its rows of metrics.

A score is None while no row has had the metric. It is NaN if the latest rows have no finite value for it,
because an earlier value would describe other weights.
"""

import math
import statistics
from collections.abc import Sequence

from hpcrl.envs.info import is_success
from hpcrl.store.metrics import Row

_RECENT = 0.9  # a training metric's score is its mean over the rows past this share of the steps
_OF_EPISODES = ("return", "return_std", "episode_steps")


def score_of(rows: Sequence[Row], metric: str) -> float | None:
    """Returns the score of rows of one kind: the last evaluation's value, or the mean of recent training."""
    if metric in _OF_EPISODES or metric.startswith("episode/"):  # a long episode spans many rows
        rows = [row for row in rows if "return" in row]
    if is_success(metric):  # many envs give that key only when it is true
        rows = [{metric: 0.0} | row for row in rows]
    if not any(metric in row for row in rows):
        return None
    share = _RECENT if rows[-1]["kind"] == "train" else 1
    since = share * rows[-1]["env_steps"]
    values = [row[metric] for row in rows if row["env_steps"] >= since and metric in row]
    # The file has null for NaN and for the infinities, so they must all count alike.
    if not values or any(value is None or not math.isfinite(value) for value in values):
        return math.nan
    return statistics.fmean(values)


def retest_of(evaluations: Sequence[Row], retests: Sequence[Row], metric: str) -> float | None:
    """Returns the score of the last evaluation's weights on the new episodes of their retest, if any."""
    if not evaluations:
        return None
    last_steps = evaluations[-1]["env_steps"]
    return score_of([row for row in retests if row["env_steps"] == last_steps], metric)


def finite(score: float | None) -> float | None:
    return None if is_nan(score) else score


def is_nan(score: float | None) -> bool:
    return score is not None and math.isnan(score)
