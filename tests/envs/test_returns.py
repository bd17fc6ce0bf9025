"""A reported return is the task's: of whole episodes, over its levels, and what learning maximises."""

import contextlib
import json
import math
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcrl
from harness import PPO, TENSOR_PPO, configured, in_process, serial
from hpcrl.checks.env import try_env
from hpcrl.results.comparison import compare
from hpcrl.results.recording import record
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout import episodes
from hpcrl.rollout.actors import RandomActor
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

SHORT = dict(stop=dict(env_steps=512), eval=dict(every_steps=256, episodes=5))
CLIPPED_THEN_SUMMED = ["toy_returns:ClipRewardEnv", "toy_returns:Summed"]


def toy(name, **kwargs):
    return dict(id=None, factory=f"toy_returns:{name}", kwargs=kwargs)


def evaluate(env, count=3, max_steps=None, **options):
    with contextlib.closing(
        make_run_envs(configured(PPO, env=env), count, training=False, **options)
    ) as envs:
        actor, rng = RandomActor(envs.spec), np.random.default_rng(0)
        return episodes.play_episodes(actor, envs, rng, episodes=2 * count, max_steps=max_steps)


def reported(path, *metrics):
    """The different values that the run's training and evaluation rows have."""
    rows = [row for row in read_rows(RunDir.open(path).metrics, "main") if "return" in row]
    assert {"train", "eval"} <= {row["kind"] for row in rows}
    return {tuple(row[metric] for metric in metrics) for row in rows}


@pytest.mark.parametrize(
    "env",
    [
        toy("arcade"),
        toy("arcade", recorded=False),
        *(toy("arcades", mode=mode) for mode in ("NextStep", "SameStep", "Disabled")),
        toy("Arcade") | dict(wrappers=["toy_returns:EpisodicLifeEnv", "toy_returns:ClipRewardEnv"]),
    ],
    ids=str,
)
def test_returns_are_of_whole_games_beneath_clipping_and_lives(env):
    serial(PPO, env=env, **SHORT)
    assert reported("run", "return", "episode_steps") == {(120, 12)}


@pytest.mark.parametrize(
    ("kind", "score", "lengths"), [("arcade", 120, [4] * 6), ("StaggeredVector", 10, [10] * 2)]
)
def test_a_recording_holds_whole_games(kind, score, lengths):
    serial(PPO, env=toy(kind), stop=dict(env_steps=128))
    assert record(Path("run"), Path("a.h5"), 2, script=None, seed=0, sample=False).returns == [score] * 2
    with h5py.File("a.h5") as file:
        assert [episode["rewards"][:].sum() for episode in file.values()] == lengths


def test_a_round_that_was_cut_off_does_not_leave_its_lives_to_the_next():
    assert {(one.score, one.steps) for one in evaluate(toy("arcade"), max_steps=9)} == {(90, 9)}


@pytest.mark.parametrize("limit", [3, 4, 6])
@pytest.mark.parametrize(
    "env",
    [toy("arcade"), *(toy("arcades", mode=mode) for mode in ("NextStep", "SameStep", "Disabled"))],
    ids=str,
)
def test_a_time_limit_ends_the_game_and_not_only_a_life(env, limit):
    with contextlib.closing(
        make_run_envs(configured(PPO, env=env | dict(max_episode_steps=limit)), 1)
    ) as envs:
        envs.reset([0])
        game, ends = envs.layers[-1], []
        for _ in range(30):
            before = game.age
            ends += [(one.score, one.steps, before + 1) for one in envs.step(np.zeros(1, int)).episodes]
    assert len(ends) > 2
    assert set(ends) == {(10 * limit, limit, limit)}


@pytest.mark.parametrize("name", ["RewardSignal", "BatteryLifeWrapper"])
def test_a_tasks_wrapper_counts_though_its_name_is_like_an_aids(name):
    env = toy("Arcade") | dict(wrappers=[f"toy_returns:{name}"])
    try_env(configured(PPO, env=env), 8, forgiving=False)
    assert {one.score for one in evaluate(env)} == {240}


def test_a_vector_reward_may_be_a_list_beneath_the_users_wrappers():
    env = toy("Listed") | dict(wrappers=["toy_returns:Summed", "toy_returns:ClipRewardEnv"])
    try_env(configured(PPO, env=env), 8, forgiving=False)
    assert {one.score for one in evaluate(env)} == {10}


def test_a_long_episode_is_played_to_its_end():
    means = episodes.summarize(evaluate(toy("Long", length=27_500), 1))
    assert (means["return"], means["episode/is_success"]) == (-27_500, 1)


def test_only_an_episode_without_a_time_limit_is_given_up_and_then_it_has_no_return(monkeypatch):
    monkeypatch.setattr(episodes, "GIVE_UP_STEPS", 50)
    assert {one.score for one in evaluate(toy("Long") | dict(max_episode_steps=80))} == {-80}
    means = episodes.summarize(evaluate(toy("Long")))
    assert math.isnan(means["return"])
    assert means["reward_per_step"] == -1
    assert episodes.UNENDED in serial(PPO, env=toy("Long"), **SHORT).warnings
    assert "Reward per step -1 " in in_process("eval", "run").output
    serial(PPO, "other", env=toy("Arcade"), **SHORT)
    assert "episode did not end" in in_process("table", "run", "other").output


def test_an_episode_that_is_cut_off_in_a_worker_keeps_its_rewards():
    assert {one.score for one in evaluate(toy("Long"), 2, max_steps=7, workers=2)} == {-7}


@pytest.mark.parametrize(("base", "kind"), [(TENSOR_PPO, "Staggered"), (PPO, "StaggeredVector")])
def test_an_episode_that_began_part_way_does_not_count(base, kind):
    serial(base, env=toy(kind), **SHORT | dict(stop=dict(env_steps=1024)))
    assert reported("run", "return", "episode_steps") == {(10, 10)}


def test_a_tensor_env_is_scored_beneath_clipping():
    env = toy("Staggered") | dict(wrappers=["toy_returns:ClipRewardTensors"])
    serial(TENSOR_PPO, env=env, **SHORT | dict(stop=dict(env_steps=1024)))
    assert reported("run", "return", "reward_per_step") == {(10, 1)}
    with contextlib.closing(make_run_envs(configured(TENSOR_PPO, env=env), 1)) as envs:
        envs.reset([0])
        step = envs.step(np.zeros((1, 1), np.float32))
    assert (step.reward.item(), step.task_reward.item()) == (0.5, 1)


@pytest.mark.parametrize(
    ("learned", "scored", "expected"),
    [(None, None, 8), ([2, -1], None, -2), ([2, -1], "first", 2), (None, [0, 0.5], 3)],
)
def test_a_vector_reward_is_scored_as_it_is_learned_and_by_channel(learned, scored, expected):
    serial(PPO, env=toy("Channels") | dict(return_weights=scored), algo=dict(reward_weights=learned), **SHORT)
    assert reported("run", "return", "episode/return_0", "episode/return_1") == {(expected, 2, 6)}
    assert hpcrl.load_policy("run").evaluate(2) == [expected] * 2


@pytest.mark.parametrize(("first", "expected"), [(None, 8), ([2, -1], -2)])
def test_a_curve_keeps_its_meaning_when_the_reward_weights_change(first, expected):
    serial(PPO, env=toy("Channels"), algo=dict(reward_weights=first), **SHORT)
    in_process("resume", "run", "--set", "algo.reward_weights=[5, 5]", "--set", "stop.env_steps=768")
    serial(
        PPO, env=toy("Channels"), algo=dict(reward_weights=[5, 5]), **SHORT | dict(stop=dict(env_steps=1024))
    )
    assert RunDir.open("run").record().main.progress.env_steps == 1024
    assert reported("run", "return") == {(expected,)}


def test_runs_whose_returns_are_weighted_differently_are_different_tasks():
    for name, weights in dict(sum=None, ones=[1, 1], other=[1, 2]).items():
        serial(PPO, name, env=toy("Channels"), algo=dict(reward_weights=weights), stop=dict(env_steps=128))
    assert len(compare([RunDir.open(name) for name in ("sum", "ones", "other")]).tasks) == 2


def as_first_release(path):
    """Makes a run's files say what they did before returns had weights, and while evaluations had a cap."""
    config, identity = (json.loads(Path(path, name).read_text()) for name in ("config.json", "run.json"))
    del config["env"]["return_weights"], config["model"]["actor_sees"], identity["defaults"]
    config["eval"]["max_episode_steps"] = 27_000
    for name, data in ("config.json", config), ("run.json", identity):
        Path(path, name).write_text(json.dumps(data))


def test_a_run_that_scored_its_first_channel_goes_on_doing_so():
    serial(PPO, env=toy("Channels") | dict(return_weights="first"), **SHORT)
    as_first_release("run")
    assert serial(PPO, env=toy("Channels"), **SHORT | dict(stop=dict(env_steps=1024))).env_steps == 1024
    assert reported("run", "return") == {(2,)}


def test_a_cap_that_no_episode_met_does_not_make_another_task():
    for name in "old", "new":
        serial(PPO, name, env=toy("Arcade"), **SHORT)
    as_first_release("old")
    assert compare([RunDir.open("old"), RunDir.open("new")]).tasks == ["Arcade"]


def test_seeds_stay_one_task_if_only_one_may_have_met_the_cap():
    for seed, steps in enumerate([12, 6000]):
        serial(PPO, f"run{seed}", env=toy("Arcade"), seed=seed, **SHORT)
        as_first_release(f"run{seed}")
        for file in RunDir.open(f"run{seed}").metrics.rglob("*.jsonl"):
            file.write_text(re.sub(r'("episode_steps": ?)12', rf"\g<1>{steps}", file.read_text()))
    serial(PPO, "new", env=toy("Arcade"), **SHORT)
    cells = compare([RunDir.open(name) for name in ("run0", "run1", "new")]).cells
    assert sorted(len(cell.runs) for cell in cells) == [1, 2]
    assert len({cell.task for cell in cells}) == 2


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toy("Noise") | dict(wrappers=["toy_returns:Centred"]), "Centred: .*statistics of observations"),
        (toy("Noise") | dict(train_wrappers=["toy_returns:OverLargest"]), "OverLargest: .*of rewards"),
        (toy("Levels", shown=True), "same series of episodes"),
        (toy("Levels", shown=False), "same series of episodes"),
        (toy("Levels", shown=False) | dict(wrappers=["toy_returns:Novelty"]), "same series of episodes"),
        (toy("Channels") | dict(wrappers=CLIPPED_THEN_SUMMED), "sums the reward's channels"),
        (toy("Channels") | dict(train_wrappers=["toy_returns:Summed"]), "sums the reward's channels"),
        (toy("clipped_then_summed"), "sums the reward's channels"),
        (toy("Channels") | dict(return_weights=[1, 2, 3]), "3 weights, but the env's reward has 2"),
    ],
    ids=str,
)
def test_what_would_give_another_number_is_refused(env, message):
    with pytest.raises(hpcrl.InputError, match=message):
        try_env(configured(PPO, env=env, eval=dict(every_steps=100)), 8, forgiving=False)


def test_counted_levels_are_refused_in_any_env_that_is_evaluated():
    levels = toy("Levels", shown=False)
    with pytest.raises(hpcrl.InputError, match=r"copy of eval\.envs\.other starts the same series"):
        try_env(configured(PPO, eval=dict(envs=dict(other=levels))), 8, forgiving=False)
    serial(PPO, env=levels, stop=dict(env_steps=128))
    with pytest.raises(hpcrl.InputError, match="same series of episodes"):
        hpcrl.load_policy("run").evaluate()


@pytest.mark.parametrize("name", ["Smoothed", "Jitter", "Novelty"])
def test_a_wrapper_with_other_state_is_accepted(name):
    env = toy("Noise") | dict(train_wrappers=[f"toy_returns:{name}"])
    assert try_env(configured(PPO, env=env, eval=dict(every_steps=100)), 8, forgiving=False).steps == 8


def test_a_bonus_for_exploring_is_not_taken_for_counted_levels():
    env = toy("Arcade") | dict(wrappers=["toy_returns:Novelty"])
    assert try_env(configured(PPO, env=env, eval=dict(every_steps=100)), 8, forgiving=False).steps == 8


def test_the_checks_forgive_the_errors_that_a_run_may_survive():
    config = configured(PPO, env=toy("Brittle") | dict(wrappers=["toy_returns:Smoothed"]))
    assert try_env(config, 8, forgiving=True).steps == 8
    with pytest.raises(AssertionError):
        try_env(config, 8, forgiving=False)


def test_seeded_noise_is_not_taken_for_statistics_where_episodes_may_end_at_once():
    floats = dict(name="gymnasium.wrappers:DtypeObservation", kwargs=dict(dtype=np.float32))
    noise = dict(name="toy_returns:Jitter", kwargs=dict(seed=0))
    env = dict(id="Blackjack-v1", wrappers=["gymnasium.wrappers:FlattenObservation", floats, noise])
    assert try_env(configured(PPO, env=env), 8, forgiving=False).steps == 8
