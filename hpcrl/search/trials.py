"""Reads a search's trials from their run directories, ranks them, and tells when they all fail alike."""

import itertools
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.config.tune import TuneConfig
from hpcrl.core.errors import error_line
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, TrialRecord, Values, has_identity, read_trial

_FAILURES_TO_STOP = 3
_MARGIN_SECONDS = 30.0
_STATES = ("failed", "running", "pending", "stopped")  # a trial has the first of these that a run has


def metric_of(config: Config) -> str:
    assert config.tune
    return config.tune.metric or ("eval/return" if config.eval.every_steps else "train/return")


class TrialRun(NamedTuple):
    """One seed of a trial."""

    run: RunDir
    trial: TrialRecord
    record: Record

    def score_at(self, comparison: int) -> float | None:
        """Returns the score at a comparison. A run that met a stop rule before keeps its last score."""
        if comparison <= len(self.trial.scores):
            return self.trial.scores[comparison - 1]
        return self.trial.score if self.record.state == "completed" and not self.trial.pruned else None

    def is_nan_at(self, comparison: int) -> bool:
        if comparison <= len(self.trial.scores):
            return comparison in self.trial.nan_at
        return self.trial.is_nan and self.record.state == "completed"


class Trial(NamedTuple):
    """One config of a search, with those of its `seeds` runs that exist."""

    number: int
    runs: list[TrialRun]
    seeds: int

    @property
    def values(self) -> Values:
        return self.runs[0].trial.values_before()

    @property
    def pruned(self) -> str | None:
        return next((one.trial.pruned for one in self.runs if one.trial.pruned), None)

    @property
    def state(self) -> str:
        """Returns the state of a run, or "pruned"."""
        states = {one.record.state for one in self.runs}
        ended = "pruned" if self.pruned else "completed" if len(self.runs) == self.seeds else "pending"
        return next((state for state in _STATES if state in states), ended)

    @property
    def env_steps(self) -> int:
        return sum(one.record.main.progress.env_steps for one in self.runs)

    @property
    def score(self) -> float | None:
        return self._mean([one.trial.score for one in self.runs])

    @property
    def retest_score(self) -> float | None:
        return self._mean([seed.trial.retest_score for seed in self.runs])

    @property
    def is_nan(self) -> bool:
        return any(seed.trial.is_nan for seed in self.runs)

    def is_nan_at(self, comparison: int) -> bool:
        return any(seed.is_nan_at(comparison) for seed in self.runs)

    def score_at(self, comparison: int) -> float | None:
        return self._mean([one.score_at(comparison) for one in self.runs])

    def _mean(self, scores: list[float | None]) -> float | None:
        known = [score for score in scores if score is not None]
        return statistics.fmean(known) if len(known) == self.seeds else None


def read_trials(
    search: SearchDir, tune: TuneConfig, states: Mapping[str, tuple[State, str]] | None = None
) -> list[Trial]:
    """Returns the trials by number, without the runs that have lost a file which the search needs of them.

    `states` has the true state and reason of runs by their paths, as a killed run's record is out of date.
    """
    runs = []
    for run in search.folders():
        record = run.record()  # first, so that a run that counts as ended comes with its final score
        if true := (states or {}).get(str(run.path)):
            record.state, record.reason = true
        if (trial := read_trial(run)) and (record.state == "completed" or has_identity(run)):
            record.state = "completed" if trial.has_left else record.state
            runs.append(TrialRun(run, trial, record))
    by_number = itertools.groupby(runs, lambda one: one.trial.number)
    return [Trial(number, list(its), tune.seeds) for number, its in by_number]


def ranked(trials: Sequence[Trial], tune: TuneConfig) -> list[Trial]:
    """Returns the trials that have a score and have not failed, best first.

    Scores from different budgets do not compare, so completed trials come first and pruned ones last.
    """

    def merit(trial: Trial) -> tuple[bool, bool, float, int]:
        is_complete = trial.state == "completed"
        return is_complete, not trial.pruned, tune.sign * (trial.score or 0.0), -trial.env_steps

    scored = [trial for trial in trials if trial.score is not None and trial.state != "failed"]
    return sorted(scored, key=merit, reverse=True)


def standing(leader: Trial, metric: str, number: Callable[[float], str]) -> list[str]:
    """Returns the sentences that give the leader's scores, and say which of them is selected."""
    assert leader.score is not None
    when = {"completed": "", "pruned": " when it was pruned"}.get(leader.state, " so far")
    ranking = (
        f"Its ranking score{when} is {metric} {number(leader.score)}, which is selected as the best of the "
        "trials, and so flatters it."
    )
    if leader.retest_score is None:
        return [ranking]
    return [f"Its unselected score is {metric} {number(leader.retest_score)}, on new episodes.", ranking]


def common_failure(trials: Sequence[Trial], tune: TuneConfig) -> str | None:
    """Returns the reason for which the first trials have all failed, unless a run has got past that point."""
    runs = [one for trial in trials for one in trial.runs]
    failed = [one.record for one in runs if one.record.state == "failed"]
    if sum(trial.state == "failed" for trial in trials) < min(_FAILURES_TO_STOP, tune.trials):
        return None
    point = 2 * max(record.main.progress.seconds for record in failed) + _MARGIN_SECONDS
    has_finished = any(one.record.state == "completed" and not one.trial.pruned for one in runs)
    if has_finished or any(one.record.main.progress.seconds > point for one in runs):
        return None
    kinds = {re.sub(r"[-+0-9.,]+", "", error_line(record.reason)) for record in failed}  # numbers may differ
    return failed[0].reason if len(kinds) == 1 else None
