"""pgx's games and JaxMARL's envs, against the packages' own steps."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

from harness import ROOT
from hpcrl.config import EnvConfig
from hpcrl.config.loading import load
from hpcrl.core.errors import InputError
from hpcrl.envs import make_envs
from hpcrl.games.batch import Move
from hpcrl.games.factory import make_games
from hpcrl.games.pgx_leduc import PgxLeduc
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import RandomActor
from hpcrl.rollout.episodes import play_episodes


def started(env_id, count, **kwargs):
    games = make_games(EnvConfig(id=env_id, kwargs=kwargs), count, global_state=True)
    games.reset(np.arange(count), [0] * count)
    return games


def move(games, rows, actions):
    seats = games.standing.to_move[rows].argmax(1)
    games.play(rows, [Move(rows, seats, torch.as_tensor(actions))])


def test_the_first_seat_moves_first_and_a_match_that_waits_stays_as_it_is():
    games, playing = started("pgx/tic_tac_toe", 16), np.arange(1, 16)
    assert games.standing.to_move.tolist() == [[True, False]] * 16  # whoever pgx has drawn
    for cell in 0, 3, 1, 4, 2:
        move(games, playing, [cell] * 15)
    assert games.standing.returns[..., 0].tolist() == [[0, 0]] + [[1, -1]] * 15
    assert games.standing.to_move.any(1).tolist() == [True] + [False] * 15
    move(games, np.array([0]), [8])
    games.reset(playing)
    seen = games.observe(np.arange(2), np.array([1, 0]))
    assert seen["observation.observation"].flatten(1).sum(1).tolist() == [1, 0]
    assert seen["observation.seat"].tolist() == [1, 0]
    assert seen["action_mask"][0].tolist() == [1] * 8 + [0]


def test_leducs_twin_in_openspiel_sees_and_pays_as_pgx_does():
    games, rng = started("pgx/leduc_holdem", 200), np.random.default_rng(0)
    twin, table = PgxLeduc(games.rules.specs[0]), games.parts[0]._carry.state
    states, public = [], []
    for cards, first in zip(np.asarray(table.state._cards), np.asarray(table.first), strict=True):
        ranks = [cards[first], cards[1 - first], cards[2]]
        dealt = [2 * rank + ranks[:place].count(rank) for place, rank in enumerate(ranks)]
        states.append(twin.game.new_initial_state().child(dealt[0]).child(dealt[1]))
        public.append(dealt[2])
    while len(rows := np.flatnonzero(games.standing.to_move.any(1))):
        seats = games.standing.to_move[rows].argmax(1)
        assert seats.tolist() == [states[row].current_player() for row in rows]
        expected = twin.spec.batch(
            [twin.observation(states[row], seat) for row, seat in zip(rows, seats, strict=True)]
        )
        np.testing.assert_equal(games.place.read(games.observe(rows, seats)), expected)
        actions = [rng.choice(states[row].legal_actions()) for row in rows]
        move(games, rows, [twin.policy_options[action] for action in actions])
        for row, action in zip(rows, actions, strict=True):
            states[row].apply_action(action)
            if states[row].is_chance_node():
                states[row].apply_action(public[row])
    assert games.standing.returns[..., 0].tolist() == [state.returns() for state in states]


def test_a_game_of_one_player_is_a_tensor_env():
    envs = make_envs(EnvConfig(id="pgx/minatar-breakout"), 4, device="cpu")
    episodes = play_episodes(
        RandomActor(envs.spec), envs, np.random.default_rng(0), episodes=4, max_steps=200
    )
    assert all(3 < episode.steps < 200 for episode in episodes)


def test_two_armies_point_at_the_enemy_that_they_hit():
    games = started("JaxMARL/SMAX", 8, scenario="3m", observation="entities", max_steps=40)
    rng, hits = np.random.default_rng(0), [0, 0]
    while len(rows := np.flatnonzero(games.standing.to_move.any(1))):
        at, seats = games.standing.to_move[rows].nonzero()
        seen = games.place.read(games.observe(rows[at], seats))
        # In each match, one unit shoots at an enemy that it can reach. All walk towards each other till then.
        actions = np.where(
            seen["observation.enemies_in_sight"].all(1) & seen["action_mask"][:, 5:].any(1),
            4,
            1 + 2 * (seats > 2),
        )
        shots = {}
        for place in rng.permutation(len(at)):
            if (targets := np.flatnonzero(seen["action_mask"][place, 5:])).size and at[place] not in shots:
                shots[at[place]] = place, rng.choice(targets)
                actions[place] = 5 + shots[at[place]][1]
        before = games.standing.returns.copy()
        games.play(rows, [Move(rows[at], seats, torch.as_tensor(actions))])
        for place, target in shots.values():
            row, seat = rows[at[place]], seats[place]
            after = games.place.read(games.observe(np.array([row]), np.array([seat])))
            damage = (games.standing.returns - before)[row, seat, 1]
            if damage and after["observation.enemies_in_sight"][0, target]:
                lost = (
                    seen["observation.enemies"][place, target, 0] - after["observation.enemies"][0, target, 0]
                )
                assert lost == pytest.approx(3 * damage)
                hits[seat // 3] += 1
    assert min(hits) > 10
    alive = np.asarray(games.parts[0]._carry.state.unit_alive).reshape(8, 2, 3).any(2)
    assert games.standing.returns[:, 0, 0].tolist() == (alive[:, 0].astype(int) - alive[:, 1]).tolist()
    assert games.standing.truncated.any(1).tolist() == alive.all(1).tolist()
    assert (
        games.episode_numbers(np.arange(8), np.full(8, 3))["success"].tolist()
        == (~alive[:, 0] & alive[:, 1]).tolist()
    )


def test_a_team_that_stands_still_loses_to_the_scripted_enemy():
    env = dict(id="JaxMARL/HeuristicEnemySMAX", kwargs=dict(scenario="3m"))
    envs = make_run_envs(load(dict(env=env, algo=dict(name="mappo"))), 4)
    assert envs.reset([0] * 4)["observation.state"].shape == (4, 72)
    steps = [envs.step(np.full((4, 3), 4)) for _ in range(30)]
    episodes = [episode for step in steps for episode in step.episodes]
    assert len(episodes) >= 4
    assert {(episode.score, episode.numbers["success"]) for episode in episodes} == {(0, 0)}
    assert not any(step.truncated.any() for step in steps)


def test_mpe_follows_jaxmarls_own_steps_and_ends_by_truncation():
    games, rows = started("JaxMARL/MPE_simple_spread_v3", 1), np.zeros(1, int)
    env, state = (
        games.parts[0]._game._env,
        jax.tree.map(lambda leaf: leaf[0], games.parts[0]._carry.state.state),
    )
    total, is_done = 0.0, False
    while not is_done:
        assert games.standing.to_move.all()
        games.play(rows, [Move(np.zeros(3, int), np.arange(3), torch.tensor([1, 2, 3]))])
        seen, state, rewards, dones, _ = env.step_env(
            jax.random.key(0), state, dict(zip(env.agents, [1, 2, 3], strict=True))
        )
        total, is_done = total + rewards["agent_1"], dones["__all__"]
    assert games.standing.returns[0, 1, 0] == pytest.approx(float(total), rel=1e-4)
    assert (games.standing.to_move.any(), games.standing.interrupted.all()) == (False, True)
    np.testing.assert_allclose(games.observe(rows, rows + 1)["observation"][0], seen["agent_1"], atol=1e-4)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("pgx/connect4", {}, "It has: 2048, "),
        ("pgx/hex", dict(size=5), "have no settings"),
        ("JaxMARL/coin_game", {}, "It has: HeuristicEnemySMAX, SMAX, MPE_"),
        ("JaxMARL/SMAX", dict(scenario="3M"), "It has: 3m, "),
        ("JaxMARL/SMAX", dict(action_type="continuous"), "Leave out env.kwargs.action_type"),
        ("JaxMARL/SMAX", dict(senario="3m"), "unexpected keyword argument 'senario'"),
    ],
)
def test_what_is_refused(env_id, kwargs, message):
    with pytest.raises(InputError, match=message):
        started(env_id, 1, **kwargs)


def test_a_league_learns_connect_four_in_a_rank(tmp_path):
    def hpcrl(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "hpcrl", *map(str, arguments)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    small = ["learner.envs=512", "algo.batch_steps=4096", "algo.minibatch_size=512", "stop.env_steps=200000"]
    options = [
        f"--set={setting}" for setting in (*small, "league.period_steps=50000", "eval.every_steps=None")
    ]
    hpcrl(
        "run",
        ROOT / "configs/pgx_connect_four_league.py",
        "--serial",
        "--no-check",
        "--run-dir",
        tmp_path / "run",
        *options,
    )
    result = json.loads(hpcrl("eval", tmp_path / "run", "--opponent", "random", "--episodes", 400, "--json"))
    assert min(seat["wins"] for seat in result["seats"].values()) > 0.9
