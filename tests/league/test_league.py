"""Games, and leagues that run."""

import contextlib
import importlib.util
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import hpcrl as library
from harness import KUHN, PPO, ROOT, configured, hpcrl, in_process, serial, toy
from hpcrl import InputError
from hpcrl.checks import report
from hpcrl.config.loading import load
from hpcrl.games import doom
from hpcrl.games.lineup import Contestant
from hpcrl.games.pommerman import Teams
from hpcrl.games.pong import TwoPlayerPong
from hpcrl.league.game_tree import GameTree
from hpcrl.league.storage import read_league
from hpcrl.results.matches import play_matches
from hpcrl.results.standings import standings
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import RandomActor, script_actor
from hpcrl.rollout.episodes import play_episodes
from hpcrl.store import weights
from hpcrl.store.inputs import locate
from hpcrl.store.rundir import RunDir

RNG = np.random.default_rng(0)


def test_teammates_opponents_and_a_seat_that_leaves_early():
    match_env = make_run_envs(configured(KUHN, env=toy("Relay")), 32)
    ones, zeros = (script_actor("toys:always_one", match_env.spec, "") for _ in range(2))
    zeros._choose = lambda observation, action_mask: 0
    match_env.set_players(ones, [Contestant("zeros", zeros, 1.0)])
    played = play_episodes(ones, match_env, RNG, episodes=32, max_steps=9)
    # Team a leads by 2 in each round. Team b leads by 2, 1 and 1, and b2 is paid for the first round alone.
    expected = {0: (6, 3), 2: (6, 3), 1: (4, 3), 3: (2, 1)}
    assert {episode.match.seat: (episode.score, episode.steps) for episode in played} == expected
    assert {episode.match.outcome for episode in played} == {1}
    match_env.matches.fixed_seat = 3
    match_env.reset([0] * 32)
    assert match_env.step(np.ones(32, int)).terminated.all()  # though the others were then cut short
    match_env.matches.fixed_seat = 0
    match_env.reset([0] * 32)
    *_, last = (match_env.step(np.ones(32, int)) for _ in range(3))
    assert (last.truncated.all(), last.final["observation"][0], last.observation["observation"][0]) == (
        True,
        3,
        0,
    )


def test_a_turn_based_game_pays_the_loser_too():
    match_env = make_run_envs(configured(KUHN, env=dict(id="PettingZoo/classic/connect_four-v3")), 16)
    played = play_episodes(RandomActor(match_env.spec), match_env, RNG, episodes=64, max_steps=21)
    assert {(one.match.seat, one.score, one.match.outcome) for one in played if one.score} == {
        (seat, result, result) for seat in (0, 1) for result in (-1, 1)
    }


def test_a_match_that_ends_before_the_agents_first_move_counts():
    match_env = make_run_envs(
        configured(KUHN, env=dict(id="OpenSpiel/nim", kwargs=dict(pile_sizes="1", is_misere=False))), 16
    )
    played = play_episodes(RandomActor(match_env.spec), match_env, RNG, episodes=64, max_steps=1)
    assert {(one.match.seat, one.steps, one.match.outcome) for one in played} == {(0, 1, 1), (1, 0, -1)}


def test_exact_payoffs_and_exploitability_agree_with_play_and_theory():
    match_env = make_run_envs(configured(KUHN), 64)
    tree, uniform = GameTree.of(match_env.games, configured(KUHN).env), np.full((12, 2), 0.5)
    assert tree.exploitability([uniform], [1]) == pytest.approx(11 / 24)
    exact = tree.payoff(np.tile([0.0, 1.0], (12, 1)), uniform)
    played = play_episodes(
        script_actor("toys:always_bet", match_env.spec, ""), match_env, RNG, episodes=4096, max_steps=3
    )
    assert (
        exact.margin
        == pytest.approx(0.375)
        == pytest.approx(np.mean([one.score for one in played]), abs=0.06)
    )
    assert exact.outcome == pytest.approx(np.mean([one.match.outcome for one in played]), abs=0.05)


@pytest.mark.parametrize(
    ("base", "sections", "message"),
    [
        (PPO, dict(league={}), "CartPole-v1 is none"),
        (PPO, dict(env=dict(id="OpenSpiel/kuhn_poker")), "add a league section"),
        (KUHN, dict(env=dict(id="OpenSpiel/kuhn_pokr")), "Did you mean kuhn_poker"),
        (KUHN, dict(env=dict(id="OpenSpiel/catch")), "two sides or more"),
        (KUHN, dict(env=toy("Relay", odd_seat=True)), "only if all have the same spaces"),
        (
            KUHN,
            dict(league=dict(opponents=dict(old="nowhere"))),
            "league.opponents.old: nowhere is not a run",
        ),
        (KUHN, dict(league=dict(matchmaker="toy_league:OnlyTheBot")), "must map the names of players"),
    ],
)
def test_what_does_not_suit_a_league(run, base, sections, message):
    with pytest.raises(InputError, match=message):
        list(report.check(configured(base, **sections), run.write(PPO).config_file))


def test_psro_serially_with_every_command():
    status = serial(KUHN, league=dict(matchmaker="psro"), stop=dict(periods=3))
    assert (status.reason, status.env_steps) == ("reached stop.periods (3)", 3 * 256)
    table = json.loads(in_process("league", "run", "--json", "-o", "map.png").stdout)
    assert [player["name"] for player in table["players"]] == ["main", "main-1", "main-2", "main-3"]
    assert sum(payoff["settled"] for payoff in table["payoffs"]) == 6
    assert sum(table["mixture"].values()) == pytest.approx(1)
    assert 0 < table["exploitability"] < 1
    assert Path("map.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(
        in_process(
            "eval", "run", "--player", "main-1", "--opponent", "main-2", "--episodes", 40, "--json"
        ).stdout
    )
    assert sum(seat["matches"] for seat in result["seats"].values()) == len(result["returns"]) == 40
    shown = hpcrl("play", "run", "--opponent", "main-3", "--seat", 1, input="7\n1\n").stdout
    assert "Your move (0 Pass, 1 Bet): '7' is not among them" in shown
    assert "You win" in shown or "You lose" in shown
    with pytest.raises(InputError, match="there is no player 'nobody'"):
        play_matches(RunDir.open("run"), None, "nobody", 1, 0, greedy=True)


def test_a_users_matchmaker_a_scripted_opponent_and_then_an_earlier_run_in_every_part():
    settings = dict(
        matchmaker="toy_league:OnlyTheBot", opponents=dict(bot="toys:always_bet"), period_steps=2048
    )
    serial(KUHN, "first", algo=dict(learning_rate=0.01), league=settings, stop=dict(periods=3))
    first = RunDir.open("first")
    assert [player["name"] for player in standings(first)["players"]] == ["bot", "main"]
    # The best response folds the jack and calls with the king, for 1/3 a hand.
    assert play_matches(first, None, "bot", 2048, 0, greedy=True)["mean_return"] == pytest.approx(
        1 / 3, abs=0.1
    )

    settings = dict(matchmaker="psro", opponents=dict(old="first", bot="toys:always_bet"), duel_matches=32)
    serial(KUHN, init_from="first", algo=dict(teacher="first"), league=settings, stop=dict(periods=1))
    league = read_league(RunDir.open("run").league)
    assert list(league.players) == ["initial-model", "old", "bot", "main", "main-1"]
    assert league.payoff(league.players["initial-model"], league.players["old"]).margin == pytest.approx(
        0, abs=1e-6
    )
    assert league.payoff(league.players["bot"], league.players["main-1"]).matches == 32


def test_a_teacher_draws_the_policy_to_its_own():
    weighed = dict(env=toy("TwoRewards"), stop=dict(updates=24))
    serial(PPO, "teacher", algo=dict(reward_weights=[0.0, 1.0], learning_rate=0.01), **weighed)
    serial(
        PPO,
        algo=dict(reward_weights=[1.0, 0.0], learning_rate=0.01, teacher="teacher", teacher_weight=10.0),
        **weighed,
    )
    assert library.load_policy("run")(0) == 1  # though the other action pays


@pytest.mark.slow
def test_two_groups_share_three_players_and_survive_kills_in_mid_period(run):
    settings = dict(matchmaker="population", roles=["main"] * 3, groups=2, period_steps=2048)
    run.write(KUHN, league=settings, checkpoint=dict(every_seconds=0.2)).start("--no-check")

    def league():
        return read_league(run.dir.league)

    run.until(lambda status: status.state == "running" and league().finished >= 2)
    os.kill(run.role("learner-1").pid, signal.SIGKILL)
    run.until(lambda status: status.groups[1].restarts == 1)
    assert run.status.restarts == 0
    for process in run.processes():
        process.kill()
    run.process.wait()
    before = league()
    pool = {path: path.read_bytes() for path in map(run.dir.snapshot, [one.name for one in before.frozen])}
    run.command("resume", "--no-check", "--set", f"stop.periods={before.finished + 3}")
    after, status = league(), run.status
    assert list(after.players)[: len(before.players)] == list(before.players)
    assert len(after.frozen) == after.finished == before.finished + 3
    assert sum(group.env_steps for group in status.groups) == 2048 * after.finished  # none was begun anew
    assert all(path.read_bytes() == data for path, data in pool.items())
    for one in before.frozen:
        for other in before.frozen:
            assert after.payoff(one, other) == before.payoff(one, other)
    assert len({player.settings["learning_rate"] for player in after.learners}) == 3
    assert all(player.periods for player in after.learners)
    assert weights.read_metadata(locate(str(run.path), "")).spec.actions.is_discrete


needs_pommerman = pytest.mark.skipif(not importlib.util.find_spec("pommerman"), reason="no registry has it")


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("pong_league", dict(max_steps=5)),
        ("pong_league", dict(max_steps=5, observation="pixels")),
        ("doom_deathmatch", dict(players=2, seconds=0.6)),
        ("doom_duel_league", dict(seconds=0.6)),
        pytest.param("pommerman_league", dict(max_steps=5), marks=needs_pommerman),
        pytest.param("pommerman_small_league", dict(max_steps=5), marks=needs_pommerman),
    ],
)
def test_the_real_games_finish_matches(name, kwargs):
    with contextlib.closing(
        make_run_envs(load(ROOT / f"configs/{name}.py", {"env.kwargs": kwargs}), 1)
    ) as match_env:
        played = play_episodes(RandomActor(match_env.spec), match_env, RNG, episodes=2, max_steps=9)
        assert [(one.steps, one.match.outcome) for one in played] == [(5, 0)] * 2
        assert all(array.any() for array in match_env.reset([0]).values())


def test_both_pong_seats_see_the_ball_come_from_the_left_before_they_miss_it():
    game, missed = TwoPlayerPong(observation="positions"), {}
    game.reset(0)
    while len(missed) < 2:
        seen, before = [game.observe(seat)[0] for seat in (0, 1)], game.returns[:, 0].copy()
        assert (seen[0][0], seen[0][4]) == (seen[1][1], -seen[1][4])
        game.play({0: 1, 1: 1} if not missed else dict(enumerate(RNG.integers(6, size=2))))
        gained = game.returns[:, 0] - before
        if gained.max() > 0 and seen[gained.argmin()][3]:
            missed[gained.argmin()] = seen[gained.argmin()]
        game.to_move or game.reset(None)
    assert all(seen[4] > 0.8 and seen[7] > 0 for seen in missed.values())


@needs_pommerman
def test_pommermans_centred_view_shows_the_agents_own_bomb_and_its_blast():
    game = Teams(side=8, observation="centred")
    game.reset(0)
    game.play({0: 0, 1: 5, 2: 0, 3: 0})
    planes = game.observe(1)[0]["board"]
    assert np.argwhere(planes[..., 5]).tolist() == [[2, 3], [3, 2], [3, 3], [3, 4], [4, 3]]
    assert (planes[3, 3, [2, 6, 7]].tolist(), planes[:, 0, 0].all()) == ([1, 1, 0], True)


def test_a_deathmatch_starts_again_if_a_player_never_joins(monkeypatch):
    game, start, absent = doom.Deathmatch(scenario="multi_duel"), doom._Engine.start, []

    def start_all_but_one(engine):
        if absent or engine is game._engines[0]:
            start(engine)
        else:
            absent.append(engine)
            doom._CONNECT_SECONDS = 60

    monkeypatch.setattr(doom, "_CONNECT_SECONDS", 1)
    monkeypatch.setattr(doom._Engine, "start", start_all_but_one)
    with contextlib.closing(game):
        game.reset(0)
        game.play({0: 0, 1: 0})
        assert len(absent) == 1
        assert game.observe(1)[0].any()
