"""A large league's files and matrices, against a plain record of its payoffs."""

import itertools
import json

import msgspec
import numpy as np
import pytest

from harness import KUHN, configured
from hpcrl import RunError
from hpcrl.comm.messages import ControllerEvent
from hpcrl.league import League, Player, matchmakers, storage
from hpcrl.league.controller import LeagueController
from hpcrl.league.messages import LEAGUE, PeriodEnded, Played
from hpcrl.league.state import Payoff
from hpcrl.store.rundir import RunDir


@pytest.fixture(autouse=True)
def _small_archives(monkeypatch):
    monkeypatch.setattr(storage, "_ARCHIVE_PAIRS", 10)


def tell(controller, event):
    controller.on_event("main", ControllerEvent(LEAGUE, msgspec.to_builtins(event)))


def test_psro_keeps_every_payoff_through_restarts_and_solves_each_table_once(tmp_path, monkeypatch):
    config, run = configured(KUHN, league=dict(matchmaker="psro")), RunDir(tmp_path)
    nash, solved = matchmakers.nash, []
    monkeypatch.setattr(matchmakers, "nash", lambda table: solved.append(len(table)) or nash(table))
    rng, margins = np.random.default_rng(0), np.zeros((14, 14))
    controller = LeagueController(config, run.claim())
    for count in range(1, 15):
        period = controller.league.periods["main"]
        earlier = {one.name: Payoff(9, 9, 1, 5) for one in controller.league.frozen}  # which duels replace
        tell(controller, Played("main", period.player_version, earlier))
        tell(controller, PeriodEnded(period.number, 256))
        if count % 3 == 0:
            controller = LeagueController(config, run.claim())
        assert [(one.name, other.name) for one, other in controller.duels] == [
            (f"main-{number}", f"main-{count}") for number in range(1, count)
        ]
        for row, (one, other) in enumerate(controller.duels):
            margins[row, count - 1] = margin = rng.normal()
            margins[count - 1, row] = -margin
            tell(controller, Played(one.name, None, {other.name: Payoff(4, 4, 0.5, margin, True)}))
        for _ in range(3):
            controller.order("main", "learner")
            mixture = matchmakers.PSRO().mixture(controller.league)
        chances = [mixture.get(one.name, 0) for one in controller.league.frozen]
        assert chances == pytest.approx(nash(margins[:count, :count]))
    assert solved == list(range(1, 15))

    league = storage.read_league(run.league)
    assert [[league.payoff(a, b).margin for b in league.frozen] for a in league.frozen] == margins.tolist()
    assert sum(map(len, json.loads(run.league.read_text())["payoffs"].values())) < 10
    (tmp_path / "payoffs/1.json.gz").write_bytes(b"")
    with pytest.raises(RunError, match=r"1\.json\.gz is missing or damaged"):
        storage.read_league(run.league)


def test_a_league_in_one_file_opens_and_a_kill_while_it_is_archived_loses_nothing(tmp_path):
    players = [Player(name=f"main-{number}", role="main", frozen=True) for number in range(6)]
    stored, run = League(players={one.name: one for one in players}), RunDir(tmp_path)
    for number, pair in enumerate(itertools.combinations(players, 2)):
        stored.set_payoff(*pair, Payoff(1, 1, 1, number))
    whole = msgspec.to_builtins(stored)
    del whole["archives"]
    for _ in range(2):  # the second time, the archive is there but league.json is the old one
        run.league.write_text(json.dumps(whole))
        storage.write_league(storage.read_league(run.league), run.league, run.claim().fence)
        league = storage.read_league(run.league)
        assert (league.archives, league.format) == (1, 2)
        assert [league.payoff(*pair).margin for pair in itertools.combinations(players, 2)] == [*range(15)]
