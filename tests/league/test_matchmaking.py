"""The league's controller and its matchmakers, against formulas worked out by hand."""

import math

import numpy as np
import pytest

from harness import KUHN, configured
from hpcrl import InputError
from hpcrl.comm.messages import ControllerEvent, Finished
from hpcrl.league import League, Player, Review
from hpcrl.league.controller import LeagueController
from hpcrl.league.matchmakers import PFSP, PSRO, Exploiters, Population, SelfPlay, make_matchmaker, nash
from hpcrl.league.messages import PeriodEnded, Played
from hpcrl.league.state import Payoff
from hpcrl.store.rundir import RunDir

RNG = np.random.default_rng(0)


def league_with(learner="main", **rates):
    """A learner's win rates against others. A name with an underscore and a digit at its end is frozen."""
    league = League()
    for name in dict.fromkeys([*rates, "main", learner]):
        frozen = name[-1].isdigit()
        league.players[name] = Player(name=name, role=name[:-2] if frozen else name, frozen=frozen)
    player = league.players[learner]
    for name, rate in rates.items():
        league.set_payoff(player, league.players[name], Payoff(10, 10, 2 * rate - 1))
    return league, player


@pytest.mark.parametrize(
    ("matchmaker", "learner", "rates", "expected"),
    [
        (SelfPlay(), "main", {}, dict(main=1)),
        (SelfPlay(), "main", dict(main_1=0, main_2=1), dict(main_1=1, main_2=1)),
        (SelfPlay(window=2), "main", dict(fixed_1=0, main_1=0, main_2=1), dict(fixed_1=1, main_2=1, main=1)),
        (PFSP(), "main", dict(main_1=0.8, main_2=0.4), dict(main_1=0.04, main_2=0.36, main=0.25)),
        (
            PFSP(weighting="variance", plays_itself=False),
            "main",
            dict(main_1=0.8, main_2=0.4),
            dict(main_1=0.16, main_2=0.24),
        ),
        (PFSP(plays_itself=False), "main", dict(main_1=1, main_2=1), dict(main_1=1, main_2=1)),
        # Half by (1 - w)^2, 15% to the exploiter that still wins, and the rest to itself.
        (
            Exploiters(),
            "main",
            dict(main_1=0.8, main_exploiter_1=0.4),
            dict(main_1=0.05, main_exploiter_1=0.45 + 0.15, main=0.35),
        ),
        # It does worse against main_1 than against the later main_2, so it has forgotten main_1.
        (Exploiters(), "main", dict(main_1=0.6, main_2=0.8), dict(main_1=0.4 + 0.15, main_2=0.1, main=0.35)),
        (Exploiters(), "main", dict(main_1=0.8, main_2=0.6), dict(main_1=0.1, main_2=0.4, main=0.5)),
        # In floating point, 1 - 0.9 - 0.1 is below zero.
        (
            Exploiters(pfsp_share=0.9, forgotten_share=0.1),
            "main",
            dict(main_exploiter_1=0.4),
            dict(main_exploiter_1=1),
        ),
        (Exploiters(), "main_exploiter", dict(main=0.2, main_1=0.5), dict(main=1)),
        (
            Exploiters(),
            "main_exploiter",
            dict(main=0.05, main_1=0.5, main_2=0.1),
            dict(main=0.15, main_1=0.85 * 25 / 34, main_2=0.85 * 9 / 34),
        ),
        (Exploiters(), "league_exploiter", dict(main_1=0.9, main_2=0.2), dict(main_1=0.1, main_2=0.5)),
    ],
)
def test_opponents_are_drawn_by_the_formulas(matchmaker, learner, rates, expected):
    league, player = league_with(learner, **rates)
    chances, total = matchmaker.opponents(league, player), sum(expected.values())
    assert chances == pytest.approx({name: weight / total for name, weight in expected.items()})


@pytest.mark.parametrize(
    ("role", "streak", "rate", "freeze"),
    [
        ("main", 1, 0.1, True),
        ("main_exploiter", 2, 0.9, False),
        ("main_exploiter", 3, 0.9, True),
        ("main_exploiter", 3, 0.6, False),
        ("main_exploiter", 4, 0.1, True),
        ("league_exploiter", 6, 0.9, True),
        ("league_exploiter", 6, 0.6, False),
        ("league_exploiter", 7, 0.1, True),
    ],
)
def test_when_exploiters_are_frozen_and_restarted(role, streak, rate, freeze):
    league, player = league_with(role, **{"main" if role == "main_exploiter" else "main_1": rate})
    player.streak, rng = streak, np.random.default_rng(0)
    reviews = [Exploiters().review(league, player, rng) for _ in range(1000)]
    assert {review.freeze for review in reviews} == {freeze}
    restarts = freeze * dict(main=0, main_exploiter=1, league_exploiter=0.25)[role]
    assert np.mean([review.restart for review in reviews]) == pytest.approx(restarts, abs=0.04)


def test_psro_plays_the_nash_mixture():
    payoffs = np.array([[0, -1, 2, 1], [1, 0, -1, 1], [-2, 1, 0, 1], [-1, -1, -1, 0]])
    assert nash(payoffs) == pytest.approx([0.25, 0.5, 0.25, 0])
    league, player = league_with(main_1=0.5, main_2=0.5)
    first, second = league.frozen
    assert PSRO().duels(league) == [(first, second)]
    league.add(
        second, first, Payoff(outcome=-0.2, margin=0.1, settled=True), 1
    )  # it wins less often, but more
    assert PSRO().duels(league) == []
    assert PSRO(uniform_share=0.2, self_share=0.2).opponents(league, player) == pytest.approx(
        dict(main_1=0.1, main_2=0.7, main=0.2)
    )


def test_a_population_meets_its_equals_and_replaces_the_weak():
    league, weak = league_with(other=0.5)
    strong = league.players["other"]
    strong.rating, strong.periods, weak.age = (
        weak.rating + 400 * math.log10(3),
        1,
        1,
    )  # expected to score 0.75
    weight = math.exp(-(0.25**2) * 18)
    assert Population().opponents(league, weak) == pytest.approx(
        dict(main=1 / (1 + weight), other=weight / (1 + weight))
    )
    league.algo, strong.settings = (
        dict(learning_rate=1.0, discount=0.99, reward_weights=[1.0, 2.0]),
        dict(learning_rate=10.0),
    )
    review = Population(mutate=list(league.algo)).review(league, weak, RNG)
    assert (review.restart, review.source) == (True, strong)
    assert review.settings["learning_rate"] == pytest.approx(10, rel=0.2)
    assert review.settings["learning_rate"] != 10
    assert 0.988 <= review.settings["discount"] <= 0.992
    assert review.settings["reward_weights"] == pytest.approx([1, 2], rel=0.2)
    assert not Population(replace_below=0.2).review(league, weak, RNG).restart


def test_payoffs_decay_match_by_match_and_ratings_follow():
    league, player = league_with(main_1=0.5)
    other, league.payoffs = league.players["main_1"], {}
    league.add(player, other, Payoff(2, 2, 1, 1), 0.5)
    assert (league.win_rate(player, other), player.rating + other.rating) == (0.5, 2000)  # too few to tell
    assert player.rating == pytest.approx(1007.9, abs=0.1)
    league.add(other, player, Payoff(3, 3, 1, 1), 0.5)
    assert league.win_rate(player, other) == pytest.approx(
        (1 / 16 + 1 / 8) / (1 / 16 + 1 / 8 + 1 / 4 + 1 / 2 + 1)
    )
    assert league.win_rate(other, player) == pytest.approx(1 - league.win_rate(player, other))


def test_the_controller_deals_turns_ignores_stale_news_and_comes_back_whole(tmp_path):
    settings = dict(
        matchmaker="exploiters", roles=["main", "main_exploiter"], kwargs=dict(main_exploiter_max_periods=1)
    )
    config = configured(KUHN, league=settings)
    controller, turns = LeagueController(config, RunDir(tmp_path).claim()), []
    for _ in range(3):
        period = controller.league.periods["main"]
        turns.append((period.player, period.weights))
        controller.on_event(
            "main",
            ControllerEvent(
                "league", Played(period.player, period.player_version, {"main": Payoff(9, 9, 1, 1)})
            ),
        )
        for _ in range(2):
            controller.on_event("main", ControllerEvent("league", PeriodEnded(period.number, 256)))
    assert turns == [("main", None), ("main_exploiter", None), ("main", "main-1")]
    controller.on_event(
        "main", ControllerEvent("league", Played("main_exploiter", 2, {"main": Payoff(9, 9, 1, 1)}))
    )  # by weights that it has dropped
    league = controller.league
    main, exploiter = league.learners
    assert league.payoff(exploiter, main).matches == 0
    assert league.win_rate(league.players["main_exploiter-1"], league.players["main-2"]) == 1
    assert (league.players["main-2"].parent, league.finished) == ("main-1", 3)
    assert LeagueController(config, RunDir(tmp_path).claim()).league == league


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(matchmaker="elo"), "Choose one of self_play"),
        (dict(roles=["main", "exploiter"]), "'exploiter', but self_play knows only: main"),
        (dict(matchmaker="exploiters", roles=["main_exploiter"]), 'needs "main" once'),
        (dict(kwargs=dict(windw=3)), "league.kwargs.windw.*takes: window"),
        (dict(groups=2), "2 groups need as many learning players"),
        (dict(opponents=dict(main="random")), "two players would be called main"),
    ],
)
def test_bad_leagues(settings, message):
    with pytest.raises(InputError, match=message):
        make_matchmaker(configured(KUHN, league=settings).league)


def test_a_group_that_has_spent_its_budget_hands_its_period_on():
    settings = dict(matchmaker="population", roles=["main"] * 3, groups=2)
    controller = LeagueController(configured(KUHN, league=settings, stop=dict(periods=3)))
    for group in "main", "group2":
        controller.on_event(
            group, ControllerEvent("league", PeriodEnded(controller.league.periods[group].number, 256))
        )
    assert list(controller.league.periods) == ["main"]
    controller.on_event("main", Finished("budget", ""))
    assert list(controller.league.periods) == ["group2"]
    assert controller.league.periods["group2"].player != "main"


def test_a_review_that_is_refused_leaves_the_period_open(monkeypatch):
    controller = LeagueController(configured(KUHN))
    monkeypatch.setattr(SelfPlay, "review", lambda *_: Review(settings=dict(discount=np.float64(7))))
    with pytest.raises(InputError, match=r"algo\.discount"):
        controller.on_event("main", ControllerEvent("league", PeriodEnded(1, 256)))
    assert (
        controller.league.finished,
        controller.league.frozen,
        controller.league.periods["main"].number,
    ) == (0, [], 1)
