"""Wrappers, time limits and `info`, and the returns that are reported in spite of them."""

import contextlib

import numpy as np
import pytest

from harness import PPO, configured, toy
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.envs import MASK, make_envs
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.episodes import summarize

TWICE, TENFOLD = (dict(name="toys:scaled", kwargs=dict(by=by)) for by in (2, 10))
QBERT, TIC_TAC_TOE = dict(id="QbertNoFrameskip-v4"), dict(id="PettingZoo/classic/tictactoe-v3")


def play(steps, env, count=1, league=None, **options):
    """Returns the steps of random play, and the first env's episodes."""
    config, rng = configured(PPO, env=env, league=league), np.random.default_rng(0)
    with contextlib.closing(make_run_envs(config, count, **options)) as envs:
        observation, results = envs.reset([7] * envs.count), []
        for _ in range(steps):
            results.append(envs.step(envs.spec.actions.random(rng, envs.count, observation.get(MASK))))
            observation = results[-1].observation
    return results, [episode for result in results for episode in result.episodes if episode.env == 0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("training", "learned"), [(True, 20), (False, 2)])
def test_returns_include_wrappers_but_not_training_wrappers(training, learned, workers):
    env = toy("Counting", length=3) | dict(wrappers=[TWICE], train_wrappers=[TENFOLD])
    steps, episodes = play(3, env, 2, training=training, workers=workers)
    assert (steps[0].reward[0, 0], episodes[0].score) == (learned, 12)


@pytest.mark.parametrize("kind", ["around an env", "in a vector env", "around a vector env"])
def test_returns_are_from_beneath_a_reward_normaliser(kind):
    steps, episodes = play(12, toy("normalised", kind=kind), 2)
    assert {episode.score for episode in episodes} == {6}
    assert steps[1].reward[0, 0] != steps[1].task_reward[0, 0] == 2


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (dict(wrappers=["gymnasium.wrappers:NormalizeObservation"]), "algo.normalize_observations"),
        (dict(train_wrappers=["gymnasium.wrappers:NormalizeObservation"]), "algo.normalize_observations"),
        (toy("normalised", kind="in a subprocess"), "collector.workers"),
        (dict(train_wrappers=["gymnasium.wrappers:NormalizeReward"]), "algo.normalize_returns"),
        (toy("normalised", kind="around a vector env"), "algo.normalize_returns"),
        (dict(wrappers=["builtins:id"]), "env.wrappers: builtins:id returned"),
        (dict(wrappers=["toys:Nothing"]), "env.wrappers"),
        (dict(wrappers=[dict(name="toys:scaled", kwargs=dict(bye=2))]), "env.wrappers: toys:scaled.*by"),
        (dict(train_wrappers=["gymnasium.wrappers:TimeAwareObservation"]), "Move the wrapper"),
        (dict(wrappers=["gymnasium.wrappers.vector:ClipReward"]), "is for a vector env"),
        (dict(wrappers=["gymnasium.wrappers.ClipReward"]), "must be written as module:name"),
        (dict(kwargs=dict(gravity=1)), r"env\.kwargs: .* 'gravity'.* Its parameters are: "),
        (QBERT | dict(log_info=["score"]), "It has lives"),
        (QBERT | dict(kwargs=dict(mood=1)), "mood"),
        (toy("Chatty") | dict(log_episode=["at"]), "env.log_episode names 'at.place'"),
    ],
)
def test_what_would_mislead_is_refused_with_the_key_to_use(env, message):
    with pytest.raises(InputError, match=message):
        try_env(configured(PPO, env=env), 8, forgiving=False)


def test_a_run_that_began_with_an_observation_normaliser_goes_on_with_a_warning():
    config = configured(PPO, env=dict(wrappers=["gymnasium.wrappers:NormalizeObservation"]))
    assert "algo.normalize_observations" in try_env(config, 8, forgiving=False, is_new=False).warnings[0]


@pytest.mark.parametrize(
    "env",
    [
        dict(id="MountainCar-v0"),
        dict(id="gym:MountainCar-v0"),
        toy("old_gym", api=21),
        *(toy("counting_vector", mode=mode) for mode in ("NextStep", "SameStep", "Disabled")),
        QBERT,
        TIC_TAC_TOE,
        dict(id="OpenSpiel/connect_four"),
    ],
    ids=str,
)
def test_any_kind_of_env_is_truncated(env):
    league = {} if "/" in (env["id"] or "") else None
    steps, episodes = play(4, env | dict(max_episode_steps=2), league=league)
    assert [episode.steps for episode in episodes] == [2, 2]
    assert [(step.terminated[0], step.truncated[0]) for step in steps] == [(False, False), (False, True)] * 2


def test_a_limit_replaces_the_registered_one():
    assert play(210, dict(id="MountainCar-v0", max_episode_steps=210))[1][0].steps == 210


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_an_episodes_numbers_are_those_of_its_last_step(mode):
    env = toy("vector_of", kind="Echo", mode=mode, length=2) if mode else toy("Echo", length=2)
    _, episodes = play(60, env | dict(log_episode=["steps"]), 2)
    assert {(one.score, *one.numbers.values()) for one in episodes} == {(0, 0, 2), (1, 0, 2), (2, 1, 2)}


def test_an_episode_without_a_success_key_is_a_failure():
    _, (episode, *_) = play(4, toy("Echo"))
    solved, silent = episode._replace(numbers={"success": 1.0, "x": 3.0}), episode._replace(numbers={})
    means = summarize([solved, silent, silent, silent])
    assert (means["episode/success"], means["episode/x"]) == (0.25, 3)


@pytest.mark.parametrize("more", [{}, dict(log_episode=["lives"])], ids=["native", "wrapped"])
def test_atari_logs_its_info_and_scores_whole_games(more):
    steps, (game, *_) = play(
        500, QBERT | dict(log_info=["lives"], kwargs=dict(noop_max=0, frameskip=5)) | more
    )
    assert steps[0].logged == [("lives", 4)]
    assert game.numbers == ({"lives": 0} if more else {})
    assert game.score == sum(step.task_reward[0, 0] for step in steps[: game.steps]) >= 25
    assert max(step.reward[0, 0] for step in steps) == 1
    assert sum(step.terminated[0] for step in steps[: game.steps]) == 4


def test_atari_takes_a_mode_and_shows_the_same_frames_as_the_native_envs():
    def frames(**kwargs):
        steps, _ = play(
            60, dict(id="ALE/Breakout-v5", kwargs=dict(noop_max=0, repeat_action_probability=0.0) | kwargs)
        )
        return np.array([step.observation["observation"][0] for step in steps], int)

    native = frames()
    assert np.array_equal(frames(mode=0), native)
    assert np.abs(frames(difficulty=1) - native).max() > 50  # a shorter paddle


def test_a_game_logs_its_info_or_says_that_it_has_none():
    steps, episodes = play(3, toy("Relay") | dict(log_info=["round"], log_episode=["round"]), league={})
    assert (steps[0].logged, episodes[0].numbers) == ([("round", 1)], {"round": episodes[0].steps})
    with pytest.raises(InputError, match=r"Leave out env\.log_info"):
        play(1, dict(id="OpenSpiel/kuhn_poker", log_info=["pot"]), league={})


def test_only_the_chosen_envs_are_stepped():
    config = configured(PPO, env=toy("Counting")).env
    with contextlib.closing(make_envs(config, 4, workers=2)) as envs:
        envs.reset([0] * 4)
        envs.step(np.zeros(2, int), np.array([1, 2]))
        assert envs.step(np.zeros(4, int)).reward[:, 0].tolist() == [1, 2, 2, 1]


def test_a_logged_dict_counts_as_seen_and_a_part_of_its_name_does_not():
    env = toy("Counting") | dict(log_info=["at", "a"], log_episode=["at"])
    (warning,) = try_env(configured(PPO, env=env), 16, forgiving=False).warnings
    assert "never had 'a'," in warning
