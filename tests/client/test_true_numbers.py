"""The figures that runs report, and what is pooled with what."""

import csv
import json
from pathlib import Path

import h5py
import imageio.v2 as imageio
import numpy as np
import pytest

import hpcrl as library
from harness import ALGORITHMS, PPO, configured, hpcrl, in_process, serial, toy
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.results.comparison import compare
from hpcrl.results.metrics import write_csv
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

ONE_UPDATE = dict(stop=dict(updates=1))


def last_row(kind):
    return [row for row in read_rows(Path("run/metrics"), "main") if row["kind"] == kind][-1]


def test_a_solved_task_shows_its_own_return_and_success_in_every_place():
    status = serial(
        PPO,
        env=toy("Echo") | dict(train_wrappers=["gymnasium.wrappers:NormalizeReward"], log_episode=["steps"]),
        algo=dict(learning_rate=1e-2),
        eval=dict(every_steps=2048, envs=dict(long=dict(kwargs=dict(length=6)))),
        stop=dict(env_steps=2048),
    )
    evaluation, training = last_row("eval"), last_row("train")
    assert (status.eval_return, evaluation["episode/is_success"], evaluation["episode/steps"]) == (4, 1, 4)
    assert (evaluation["long/return"], evaluation["long/episode/is_success"]) == (6, 1)
    assert 0.4 < training["episode/is_success"] <= training["reward_per_step"] <= 1

    options = "--env", "long", "--set", "env.kwargs.pay=2", "--json"
    played = json.loads(in_process("eval", "run", *options).stdout)
    assert (played["mean_return"], played["episode"]) == (12, {"is_success": 1, "steps": 6})
    policy = library.load_policy("run")
    for wrong, message in [
        (dict(env="hard"), "It has: long"),
        (dict(overrides={"env.train_wrappers": []}), "no effect on a trained policy"),
        (dict(overrides={"algo.epochs": 1}), "no effect on a trained policy"),
        (dict(overrides={"env.id": "CartPole-v1", "env.kwargs": {}}), "must keep the spaces"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.evaluate(**wrong)


def test_sampled_actions_differ_from_greedy_ones_and_repeat():
    serial(PPO, env=toy("Echo"), **ONE_UPDATE)
    policy = library.load_policy("run")
    assert policy.evaluate(16) != policy.evaluate(16, sample=True) == policy.evaluate(16, sample=True)


@pytest.mark.parametrize(
    ("envs", "message"),
    [(dict(hard=dict(kwarg={})), "eval.envs.hard.kwarg: unknown key"), ({"a/b": {}}, "cannot name")],
)
def test_a_wrong_evaluation_env_is_named(envs, message):
    with pytest.raises(InputError, match=message):
        configured(PPO, eval=dict(envs=envs))


def test_an_endless_task_out_of_bounds_shows_its_reward_per_step_and_each_warning_once():
    sections = dict(env=toy("Echo", length=None, loudness=3), collector=dict(count=2, envs=1))
    bounds, endless = serial(PPO, stop=dict(env_steps=5120), **sections).warnings
    assert "observation outside the bounds" in bounds
    assert "env.max_episode_steps" in endless
    assert ("return" in last_row("train"), 0.4 < last_row("train")["reward_per_step"] <= 1) == (False, True)


def methods_of(runs):
    names = {run: cell.method for cell in compare(runs).cells for run in cell.runs}
    return [names[run] for run in runs]


def test_runs_are_seeds_of_one_experiment_only_if_their_code_is_the_same():
    own = "from toys import Echo\ndef make():\n    return Echo(pay={})  # {}\n"
    for seed, source in enumerate([own.format(1, "a"), own.format(1, "b"), own.format(20, "a")]):
        Path("own.py").write_text(source)
        config = PPO | ONE_UPDATE | dict(env=dict(factory="own:make"), seed=seed)
        Path("config.py").write_text(f"config = {config!r}")
        library.run("config.py", run_dir=f"runs/paper/{seed % 2}/{seed}", serial=True, check=False)
    runs = sorted(RunDir.find_all(Path("runs")), key=lambda run: run.path.name)
    first, second, third = methods_of(runs)
    assert first == second != third
    assert "code = " in third

    write_csv(runs, Path("a.csv"))
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert [row["run"] for row in rows] == ["0/0", "1/1", "0/2"]
    assert rows[0]["code"] == rows[1]["code"] != rows[2]["code"]
    assert len(json.loads(hpcrl("status", "--json").stdout)) == 3


def test_runs_on_different_data_of_one_name_are_not_seeds():
    for seed, action in enumerate([0, 0, 1]):
        if seed != 1:
            with h5py.File("data.h5", "w") as file:
                file.update(observations=np.zeros((40, 4)), actions=[action] * 40, terminals=[0, 1] * 20)
        algo = dict(name="bc", dataset="data.h5", batch_steps=64, batch_size=64)
        serial(PPO | dict(algo=algo), f"runs/{seed}", seed=seed, **ONE_UPDATE)
    first, second, third = methods_of(RunDir.find_all(Path("runs")))
    assert first == second != third


def test_an_env_that_counts_through_its_levels_is_refused_and_one_that_is_only_unseeded_is_not():
    def warnings(name, **options):
        config = configured(PPO, env=toy(name), eval=dict(every_steps=128))
        return try_env(config, 8, forgiving=False, **options).warnings

    assert warnings("Echo") == []
    assert "same seed" in warnings("Unseeded")[0]
    assert "same seed" in warnings("Levels", is_new=False)[0]
    with pytest.raises(InputError, match="only its first levels"):
        warnings("Levels")


def test_final_goals_are_refused_if_hindsight_cannot_see_the_episodes_end():
    def check(steps):
        algo = dict(hindsight="final", hindsight_steps=steps)
        config = configured(ALGORITHMS["rainbow with hindsight"], env=dict(kwargs=dict(bits=8)), algo=algo)
        return try_env(config, 64, forgiving=False)

    assert check(8).warnings == []
    with pytest.raises(InputError, match="looks only 7 steps ahead"):
        check(7)


def test_a_video_ends_with_the_episodes_last_picture():
    serial(PPO, env=toy("Levels"), **ONE_UPDATE)
    library.load_policy("run").film("a.gif")
    assert [frame[0, 0, 0] for frame in imageio.mimread("a.gif")] == pytest.approx(
        [0, 40, 80, 120, 160], abs=3
    )


def test_an_evaluation_env_adds_to_the_kwargs_unless_it_is_another_env():
    envs = dict(same=dict(kwargs=dict(pay=2)), other=dict(id="CartPole-v1", kwargs={}))
    found = configured(PPO, env=toy("Echo", length=3), eval=dict(envs=envs)).eval_envs
    assert (found["same"].kwargs, found["other"].kwargs) == (dict(length=3, pay=2), {})
