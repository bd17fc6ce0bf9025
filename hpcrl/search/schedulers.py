"""Decides at a comparison which trials ASHA prunes, and which ones population-based training replaces."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcrl.config import Config
from hpcrl.config.tune import TuneConfig
from hpcrl.search.space import optuna
from hpcrl.search.trials import Trial, TrialRun
from hpcrl.store.searches import snapshot_path

_PBT_COMPARISONS = 10


def comparison_steps(config: Config) -> int | None:
    """Returns the env steps between a scheduler's comparisons, or None if the config implies none."""
    tune = config.tune
    assert tune
    parts = tune.reduction_factor**2 if tune.scheduler == "asha" else _PBT_COMPARISONS
    of_budget = config.stop.env_steps and math.ceil(config.stop.env_steps / parts)
    return tune.every_steps or of_budget or config.eval.every_steps


def rungs(tune: TuneConfig, after: int, up_to: int) -> Iterator[int]:
    """Yields the comparisons in that span at which ASHA prunes. They are 1, 3, 9 and so on by default."""
    powers = (tune.reduction_factor**power for power in itertools.count())
    return (rung for rung in itertools.takewhile(lambda rung: rung <= up_to, powers) if rung > after)


def is_pruned(tune: TuneConfig, score: float, others: Sequence[float]) -> bool:
    """Returns whether Optuna's ASHA prunes a trial that reaches a rung after trials with the other scores."""
    library = optuna()
    pruner = library.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=tune.reduction_factor)
    study = library.create_study(
        direction=tune.direction, pruner=pruner, sampler=library.samplers.RandomSampler()
    )
    for value in [*others, score]:
        trial = study.ask()
        trial.report(value, 1)
        verdict = trial.should_prune()  # which also enters the value in the rung
    return bool(verdict)


class Parent(NamedTuple):
    """A member of a population, as it was at one of its comparisons."""

    member: TrialRun
    comparison: int
    merit: float


def choose_parent(
    tune: TuneConfig, score: float, comparison: int, others: Sequence[Trial], rng: np.random.Generator
) -> Parent | None:
    """Returns one of the top quarter if the score is in the bottom quarter, and otherwise None.

    The other members count as they were at this comparison or, if they are behind, at their latest. So nobody
    waits, and no run gets weights that have trained for longer than its own counter says. A score of NaN is
    the worst, and so is any earlier score of a member that is NaN now.
    """
    members = []
    for one in [trial.runs[0] for trial in others]:
        at = min(comparison, len(one.trial.scores))
        if one.trial.is_nan or one.is_nan_at(at):
            members.append(Parent(one, at, -math.inf))
        elif at and (its := one.score_at(at)) is not None:
            members.append(Parent(one, at, tune.sign * its))
    merit = -math.inf if math.isnan(score) else tune.sign * score
    quarter = max(1, (len(members) + 1) // 4)
    if sum(one.merit < merit for one in members) >= quarter:
        return None
    top = sorted(members, key=lambda one: -one.merit)[:quarter]
    better = [
        one for one in top if one.merit > merit and snapshot_path(one.member.run, one.comparison).exists()
    ]
    return better[rng.integers(len(better))] if better else None
