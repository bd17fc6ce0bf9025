"""The space, the schedulers' decisions and the ranking, without any training."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcrl as library
from harness import PPO, configured
from hpcrl import InputError
from hpcrl.checks.search import checked_space
from hpcrl.config.fields import merged
from hpcrl.config.loading import load
from hpcrl.config.tune import TuneConfig
from hpcrl.search.schedulers import choose_parent, comparison_steps, is_pruned, rungs
from hpcrl.search.scores import retest_of, score_of
from hpcrl.search.space import draw, perturbed
from hpcrl.search.trials import Trial, TrialRun, common_failure, ranked
from hpcrl.store.record import GroupRecord, Progress, Record
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import TrialRecord, snapshot_path

RATE = "algo.learning_rate"
RATES = {RATE: dict(low=1e-5, high=1e-2, log=True)}


def searched(space=RATES, sections=None, **tune):
    data = merged(PPO, dict(stop=dict(env_steps=900), tune=dict(space=space, **tune), **(sections or {})))
    return checked_space(data, ())[0]


def tune(**settings):
    return TuneConfig(space=RATES, **settings)


def run_of(number, state="completed", values=None, reason="", seconds=1.0, **trial):
    record = Record(
        state=state, reason=reason, groups={"main": GroupRecord(progress=Progress(1, 1, seconds))}
    )
    scored = TrialRecord(number=number, values=values or {}, **trial)
    return TrialRun(RunDir(Path(str(number))), scored, record)


def trial_of(number, *arguments, **keywords):
    return Trial(number, [run_of(number, *arguments, **keywords)], 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(tune=None), "no `tune` section"),
        (dict(tune=dict(space={})), "at least 1 item"),
        (dict(tune=dict(space={"algo.lr": [1e-3]})), "Did you mean algo.learning_rate"),
        (dict(tune=dict(space={RATE: 1e-3})), "must be a list of choices"),
        (dict(tune=dict(space={RATE: []})), "must be a list of choices"),
        (dict(tune=dict(space=dict(algo=dict(clip=[0.1])))), 'for a key such as "algo.clip"'),
        (dict(tune=dict(space={RATE: dict(low=1, high=0.1)})), "low must be less than high"),
        (dict(tune=dict(space={RATE: dict(low=0, high=1, log=True)})), "low must be above 0"),
        (dict(tune=dict(space={RATE: dict(min=0.1, max=1)})), "low: Field required"),
        (dict(tune=dict(space={"algo.discount": dict(low=0.9, high=1.1)})), "with algo.discount=1.1"),
        (dict(tune=dict(space={"algo.epochs": dict(low=1, high=2.5)})), "with algo.epochs=2.5"),
        (dict(tune=dict(space={"algo.batch_steps": dict(low=128, high=1024)})), "draws are not valid"),
        (dict(tune=dict(space={"seed": [0, 1]})), "set tune.seeds"),
        (dict(tune=dict(space={"stop.env_steps": [1, 2]})), "cannot be searched"),
        (dict(tune=dict(space={"env.id": ["CartPole-v1", "Cartpol-v1"]})), "Cartpol"),
        (dict(tune=dict(space=RATES, trials=400, seeds=3)), "may have 1,000"),
        (dict(tune=dict(space=RATES, metric="loss")), '"train/loss"'),
        (dict(tune=dict(space=RATES, metric="eval/return")), "evaluations are off"),
        (dict(tune=dict(space=RATES), stop={}), "needs a budget"),
        (dict(tune=dict(space=RATES, scheduler="asha", every_steps=900)), "fraction of a trial's length"),
        (dict(tune=dict(space=RATES, scheduler="pbt", seeds=2)), "seeds=1"),
        (dict(tune=dict(space={"model.hidden": [[8], [9]]}, scheduler="pbt")), "model.hidden does not allow"),
        (dict(tune=dict(space={"algo.batch_steps": [128, 256]}, scheduler="pbt")), "size of batches"),
    ],
)
def test_a_bad_search_is_refused_and_leaves_nothing(changes, message):
    with pytest.raises(InputError) as error:
        library.tune(PPO | dict(stop=dict(env_steps=900)) | changes, run_dir="search")
    assert message in str(error.value)
    assert not Path("search").exists()


def test_too_many_choices_are_refused_before_any_is_checked():
    with pytest.raises(InputError, match="100,000 choices, and the limit is 1,000"):
        searched({"algo.epochs": list(range(100_000))})


def test_a_range_is_whole_if_its_key_is_however_its_ends_are_written():
    space = {"algo.entropy_weight": dict(low=0, high=1), "algo.epochs": dict(low=1.0, high=1e2)}
    data = searched(space | {"env.kwargs.a": dict(low=1, high=9), "env.kwargs.b": dict(low=0, high=0.5)})
    assert [type(value) for value in draw(data, 0, []).values()] == [float, int, int, float]


@settings(max_examples=15)
@given(st.floats(1e-9, 1), st.floats(1.000001, 1e3), st.booleans(), st.integers(0, 99))
def test_drawn_and_perturbed_values_stay_in_the_space(low, ratio, log, number):
    space = {RATE: dict(low=low, high=low * ratio, log=log), "algo.epochs": dict(low=1, high=3, log=log)}
    data = searched(space | {"algo.target_kl": [None, 0.1]}, scheduler="pbt")
    values = draw(data, number, [])
    assert values == draw(data, number, [])
    for one in values, perturbed(load(data), values, np.random.default_rng(number)):
        assert low <= one[RATE] <= low * ratio
        assert (one["algo.epochs"] in (1, 2, 3), one["algo.target_kl"] in (None, 0.1)) == (True, True)


def test_invalid_combinations_and_repeats_are_left_out():
    data = searched({"model.recurrent": [False, True], "model.shared": [False, True]})
    trials = []
    for number in range(3):
        trials.append(trial_of(number, values=draw(data, number, trials), score=1.0))
    assert sorted(tuple(one.values.values()) for one in trials) == [
        (False, False),
        (False, True),
        (True, True),
    ]


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
def test_tpe_moves_towards_the_better_scores_and_away_from_failures(direction):
    data, trials = searched(direction=direction), []
    for number in range(40):
        values = draw(data, number, trials)
        state = "failed" if values[RATE] > 1e-3 else "completed"
        trials.append(trial_of(number, state, values, score=values[RATE]))
    late = np.median([one.values[RATE] for one in trials[20:]])
    assert 3e-4 < late < 1.5e-3 if direction == "maximize" else late < 5e-5


def test_tpe_prefers_trials_that_were_pruned_early_to_those_that_failed_late():
    data = searched()
    trials = [
        trial_of(number, "failed", {RATE: rate}, scores=[9.0, 9.0, 9.0])
        if rate > 1e-3
        else trial_of(number, values={RATE: rate}, scores=[-rate], pruned="at the first rung")
        for number, rate in enumerate(np.geomspace(1e-5, 1e-2, 30).tolist())
    ]
    assert max(draw(data, number, trials)[RATE] for number in range(30, 35)) < 1e-4


def test_tpe_moves_away_from_values_whose_score_was_nan():
    data, trials = searched(), []
    for number in range(40):
        values = draw(data, number, trials)
        is_nan = values[RATE] > 1e-3
        trials.append(trial_of(number, values=values, score=None if is_nan else values[RATE], is_nan=is_nan))
    assert 3e-4 < np.median([trial.values[RATE] for trial in trials[20:]]) < 1.5e-3


def rows_of(kind, *values):
    return [dict(kind=kind, env_steps=100 - 5 * age) | row for age, row in enumerate(values[::-1])][::-1]


@pytest.mark.parametrize("bad", [None, math.nan, math.inf, -math.inf])
def test_a_score_is_nan_if_a_recent_value_is_not_finite_in_memory_or_as_stored(bad):
    good, broken = dict(error=1.0), dict(error=bad)
    assert math.isnan(score_of(rows_of("eval", good, broken), "error"))
    assert math.isnan(score_of(rows_of("eval", broken), "error"))
    assert score_of(rows_of("eval", broken, good), "error") == 1
    assert math.isnan(score_of(rows_of("train", good, broken, good), "error"))
    assert score_of(rows_of("train", broken, good, good, dict(error=4.0)), "error") == 2


def test_a_score_never_comes_from_earlier_weights_but_waits_for_a_long_episode():
    assert math.isnan(score_of(rows_of("eval", dict(error=1.0), {}), "error"))
    assert math.isnan(score_of(rows_of("train", dict(error=1.0), {}, {}, {}), "error"))
    assert score_of(rows_of("train", {"return": 7.0}, {}, {}, {}), "return") == 7
    assert score_of(rows_of("eval", {"return": 7.0}), "episode/is_success") == 0
    assert score_of(rows_of("eval", {"return": 7.0}), "retrun") is None


def test_a_retest_counts_only_for_the_last_weights_and_if_every_seed_has_one():
    evaluations = rows_of("eval", {"return": 8.0}, {"return": 9.0})
    retests = rows_of("retest", {"return": 1.0}, {"return": 2.0})
    assert retest_of(evaluations, retests, "return") == 2
    assert retest_of(evaluations, retests[:1], "return") is None
    assert retest_of(evaluations, retests, "logged_by_a_callback") is None
    seeds = [run_of(0, retest_score=1.0), run_of(0, retest_score=2.0), run_of(0)]
    assert [Trial(0, seeds[:count], count).retest_score for count in (2, 3)] == [1.5, None]


def test_one_seed_that_is_nan_takes_the_score_of_its_trial():
    seeds = [run_of(0, score=9.0, scores=[9.0]), run_of(0, is_nan=True, scores=[None], nan_at=[1])]
    trial = Trial(0, seeds, 2)
    assert (trial.is_nan, trial.is_nan_at(1), trial.score) == (True, True, None)
    assert [leader.number for leader in ranked([trial, trial_of(1, score=1.0)], tune())] == [1]


def test_ashas_rungs_and_verdicts():
    config = configured(PPO, stop=dict(env_steps=1000), tune=dict(space=RATES, scheduler="asha"))
    assert comparison_steps(config) == 112
    assert [list(rungs(tune(), *span)) for span in [(0, 1), (1, 2), (0, 4), (3, 30)]] == [
        [1],
        [],
        [1, 3],
        [9, 27],
    ]
    assert not is_pruned(tune(), 0.0, [])
    assert [is_pruned(tune(), score, [1, 2, 3, 4, 5]) for score in (3.5, 4.5, 6)] == [True, False, False]
    assert [is_pruned(tune(direction="minimize"), score, [1, 2]) for score in (0.5, 1.5)] == [False, True]


def test_a_trials_score_is_the_mean_of_all_its_seeds():
    seeds = [run_of(0, "running", scores=[1.0, 2.0]), run_of(0, "running", scores=[3.0])]
    assert [
        Trial(0, seeds, 2).score_at(1),
        Trial(0, seeds, 2).score_at(2),
        Trial(0, seeds, 3).score_at(1),
    ] == [2, None, None]
    met_its_goal = run_of(0, scores=[3.0], score=6.0)
    assert Trial(0, [seeds[0], met_its_goal], 2).score_at(2) == 4


def test_only_the_bottom_quarter_takes_a_parent_from_the_top_quarter_and_never_from_its_future():
    others = [trial_of(number, "running", scores=[number, number, -number]) for number in range(1, 8)]
    others[-1] = trial_of(7, "running", scores=[7.0])
    for one in others:
        for path in (snapshot_path(one.runs[0].run, at) for at in (1, 2, 3)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def parents(score):
        found = [choose_parent(tune(), score, 2, others, np.random.default_rng(seed)) for seed in range(20)]
        return {one and (one.member.trial.number, one.comparison) for one in found}

    assert parents(0.0) == parents(1.5) == {(6, 2), (7, 1)}
    assert parents(2.5) == {None}
    assert parents(math.nan) == {(6, 2), (7, 1)}
    others[-2].runs[0].trial.is_nan = True  # since its third comparison
    assert parents(math.nan) == {(5, 2), (7, 1)}


def test_a_completed_trial_leads_one_that_was_pruned_or_failed_with_a_higher_score():
    trials = [
        trial_of(0, score=9.0, pruned="pruned"),
        trial_of(1, "failed", score=9.0),
        trial_of(2, "running", score=5.0),
        trial_of(3, score=1.0),
        trial_of(4, score=2.0),
    ]
    assert [one.number for one in ranked(trials, tune())] == [4, 3, 2, 0]
    assert [one.number for one in ranked(trials, tune(direction="minimize"))] == [3, 4, 2, 0]


def test_three_like_failures_stop_a_search_unless_a_run_has_got_further():
    failed = [
        trial_of(n, "failed", reason=f"Traceback\n  File\nKeyError: {n}.5\n(in collector-0)")
        for n in range(3)
    ]
    assert "KeyError: 0.5" in common_failure([*failed, trial_of(3, "running")], tune())
    assert common_failure([*failed, trial_of(3, pruned="pruned")], tune())
    assert not common_failure(failed[:2], tune())
    for other in trial_of(3), trial_of(3, "running", seconds=60), trial_of(3, "failed", reason="Diverged"):
        assert not common_failure([*failed, other], tune())
