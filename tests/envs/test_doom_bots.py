"""Matches against Doom's built-in bots."""

import contextlib
from pathlib import Path

import numpy as np
import psutil
import pytest

import hpcrl
from hpcrl import InputError
from hpcrl.games import doom

CONFIGS = Path(__file__).parents[2] / "configs"
LEFT, FORWARD, FIRE = 0, 2, 7


def play(env, choose):
    """Plays on to the match's end, and returns each channel's rewards, the last screen and the last info."""
    rewards, is_over = [], False
    while not is_over:
        screen, reward, terminated, is_over, info = env.step(choose())
        assert not terminated
        rewards.append(reward)
    return dict(zip(doom._REWARDS, np.transpose(rewards), strict=True)), screen, info


def match(**kwargs):
    return contextlib.closing(doom.BotMatch(rewards=doom._REWARDS, **kwargs))


def test_every_match_has_its_bots_and_one_socket_on_the_loopback_interface():
    before = psutil.Process().children()
    with match(bots=15, seconds=4) as env:
        for seed in 0, None:
            env.reset(seed=seed)
            assert len(play(env, lambda: LEFT)[0]["frags"]) == 35
            assert env._engine.read("PLAYER_COUNT") == [16]
        (process,) = [child for child in psutil.Process().children() if child not in before]
        assert [end.laddr.ip for end in process.net_connections()] == ["127.0.0.1"]


def test_a_seed_repeats_a_match_and_later_matches_differ():
    with match(seconds=4) as env:
        ends = []
        for seed in 1, None, None, 1:
            env.reset(seed=seed)
            play(env, lambda: FORWARD)
            state = env._engine.game.get_server_state()
            ends.append((env.render().tobytes(), *state.players_names))
    assert ends[0] == ends[3]
    assert len(set(ends)) == 3


def test_a_player_that_turns_to_its_rivals_and_fires_earns_aim_damage_and_frags():
    def hunt():
        bearing = env._bearing()
        return LEFT if bearing is None else FIRE if abs(bearing) < 5 else int(bearing < 0)

    with match(seconds=60) as env:
        env.reset(seed=1)
        rewards, _, info = play(env, hunt)
        frags = env._engine.game.get_server_state().players_frags
    sums = {name: channel.sum() for name, channel in rewards.items()}
    assert sums["frags"] == frags[0] > 0
    assert info["best_bot_frags"] == max(frags[1:8])
    assert min(sums["aim"], sums["damage"]) > 100
    assert sums["good_shots"] > 0
    assert not sums["bad_shots"]
    sightings = np.cumsum([rewards[name] for name in doom._SIGHTINGS], 1)
    assert (sightings.max(1).tolist(), sightings.sum(0).max(), sightings.min()) == ([1, 1, 1], 1, 0)


@pytest.mark.parametrize("armed", [True, False])
def test_alone_a_suicide_costs_a_frag_and_an_unarmed_player_walks_instead(armed):
    actions = iter([FORWARD] * 60 + [FIRE] * 80 if armed else [FIRE] * 140)
    with match(bots=0, seconds=16, armed=armed) as env:
        env.reset(seed=0)
        rewards, _, info = play(env, lambda: next(actions))
    assert rewards["frags"].sum() == -info["deaths"]
    assert (info["deaths"] > 0, rewards["wounds"].sum() >= 100) == (armed, armed)
    assert rewards["bad_shots"].sum() == 80 * armed
    assert 5 < rewards["ground"][:60].sum() <= 45  # it walks about half a tile in a step
    assert not any(rewards[name].any() for name in ("aim", "good_shots"))


@pytest.mark.parametrize(
    "kwargs",
    [dict(bots=16), dict(bots=-1), dict(seconds=0), dict(rewards="frags"), dict(rewards=[])],
    ids=str,
)
def test_a_match_that_cannot_be_played_is_refused(kwargs):
    with pytest.raises(InputError, match=f"env.kwargs.{next(iter(kwargs))} is"):
        doom.BotMatch(**kwargs)


@pytest.mark.slow
def test_both_second_stages_start_from_the_first_and_are_scored_in_frags(tmp_path):
    small = {
        "env.kwargs.seconds": 1,
        "collector.envs": 1,
        "algo.batch_steps": 32,
        "algo.minibatch_size": 32,
        "stop": dict(env_steps=32),
        "eval.every_steps": None,
    }
    first = {"init_from": str(tmp_path / "navigation")}
    # Its second channel is sure to count up, and must be no part of the score.
    alone = dict(bots=0, armed=False, seconds=4, rewards=["frags", "ground"])
    scoring = {"league": None, "env.factory": "hpcrl.games.doom:BotMatch", "env.kwargs": alone}
    for name, more in (
        ("navigation", {}),
        ("bots", first),
        ("deathmatch", first | {"env.kwargs.players": 2, "env.kwargs.seconds": 4}),
    ):
        run = tmp_path / name
        hpcrl.run(CONFIGS / f"doom_{name}.py", run_dir=run, overrides=small | more, serial=True, check=False)
        assert hpcrl.load_policy(run).evaluate(1, overrides=scoring, sample=True) == [0]
