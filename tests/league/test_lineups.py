"""How opponents reach those who play the matches, and how the results come back."""

import gc
import itertools
import weakref
from collections import Counter

import msgspec
import numpy as np
import pytest

import hpcrl as library
from builders import collector_for, lease_of
from harness import KUHN, configured, serial
from hpcrl.comm.messages import Settings
from hpcrl.league import opponents
from hpcrl.league.fielding import payoffs_in
from hpcrl.league.lineups import draw_lineup
from hpcrl.league.messages import Matchups, PlayerRef
from hpcrl.league.storage import read_league
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.loading import from_weights
from hpcrl.models import to_arrays
from hpcrl.store import weights
from hpcrl.store.record import Progress
from hpcrl.store.rundir import RunDir


def candidates(chances):
    names = ["main", *(f"main-{number}" for number in range(1, len(chances)))]
    shares = (np.array(chances) / sum(chances)).tolist()
    return dict(enumerate(map(PlayerRef, names, names, [None] * len(names), shares)))


def shares_of(lineup):
    return {player.name: player.chance for player in lineup}


def test_opponents_that_fit_in_the_cache_keep_their_chances():
    few = candidates([3, 1, 1, 1, 9])
    assert shares_of(draw_lineup(few, "main", 4, 0, 0)) == shares_of(few.values())


@pytest.mark.parametrize("size", [1, 4])
def test_a_lineup_is_right_on_average_and_exact_for_the_player(size):
    many, totals = candidates([6, 8, 3, 1, 1, 0.5, 0.25, 0.25]), Counter()
    for draws in range(0, 1000 * size, size):
        shares = shares_of(draw_lineup(many, "main", size, 0, draws))
        assert len(shares) <= size + 1
        assert shares["main"] == 0.3
        assert sum(shares.values()) == pytest.approx(1)
        totals.update(shares)
    means = {name: total / 1000 for name, total in totals.items()}
    assert means == pytest.approx(shares_of(many.values()), abs=0.03 / size**2 + 0.003)


def test_a_lineup_changes_slowly_while_the_chances_move_and_the_league_grows():
    rng, lineups = np.random.default_rng(0), []
    for draws in range(40):
        moved = candidates(rng.uniform(0.99, 1.01, 300 + draws))
        lineups.append(set(shares_of(draw_lineup(moved, "main", 16, 0, draws))))
    newcomers = sum(len(new - old) for old, new in itertools.pairwise(lineups))
    assert 35 <= newcomers <= 2 * 39  # independent lineups would bring 15 at each of the 39 draws


def lease_with(revision, lineup, player_version=0):
    players = msgspec.json.encode(Matchups("main", player_version, lineup)).decode()
    return lease_of(4, settings=Settings(revision, players=players))


def test_a_collector_loads_only_newcomers_and_keeps_few_of_500_snapshots(monkeypatch, request):
    def watched(*arguments):
        algorithm = from_weights(*arguments)
        models.append(weakref.ref(algorithm.model))
        return algorithm

    monkeypatch.setattr(opponents, "from_weights", watched)
    gc.disable()  # a full collection may be a long way off
    request.addfinalizer(gc.enable)
    config, fetched, models = configured(KUHN, league=dict(cache_size=4), model=dict(hidden=[8])), [], []
    collector, many = collector_for(config), candidates([1] * 500)
    spec = collector.envs.spec
    arrays = to_arrays(make_algorithm(config, spec).model.state_dict())
    data = weights.encode(arrays, weights.Metadata(spec, config.model_dump(), Progress()))
    collector.fetch = lambda name: fetched.append(name) or data
    for draws in range(20):
        collector.fill(lease_with(draws, draw_lineup(many, "main", 4, 0, draws)))
    assert 20 <= len(fetched) <= 4 + 19
    assert 4 <= sum(model() is not None for model in models) <= 4 + config.collector.envs


def test_a_new_player_version_meets_none_of_the_earlier_opponents():
    collector = collector_for(configured(KUHN))
    for version, name in enumerate(["first", "second"]):
        unrolls, stats = collector.fill(lease_with(version, [PlayerRef(name, None, "random")], version))
        assert unrolls.origin["first"].all()
        ((opponent, payoff),) = payoffs_in(stats).items()
        assert (opponent, payoff.matches) == (name, stats["return"][1])
        assert payoff.margin == pytest.approx(stats.means()["return"])


class Listening(library.Callback):
    def on_iteration(self, run):
        assert not any("bot" in name for name in run.metrics)


def test_results_reach_the_controller_and_no_metric():
    league = dict(matchmaker="toy_league:OnlyTheBot", opponents=dict(bot="toys:always_bet"))
    serial(KUHN, league=league, callbacks=[Listening], stop=dict(periods=2))
    league = read_league(RunDir.open("run").league)
    assert 256 <= league.payoff(league.players["main"], league.players["bot"]).matches <= 512
    assert not any("bot" in name for row in library.metrics("run") for name in row)
