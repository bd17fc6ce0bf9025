"""Whole runs on a GPU. One GPU is enough, as ranks on this machine share it."""

import json
import os
import shutil

import pytest

import hpcrl as library
from harness import ALGORITHMS, DQN, PPO, ROOT, TENSOR_PPO, hpcrl, needs_gpu, serial, toy
from hpcrl.runtime.learner import aggregator

pytestmark = needs_gpu

PONG = dict(id="PongNoFrameskip-v4")
CUDA = dict(device="cuda")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("base", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_cnn_trains_saves_and_resumes(base, precision):
    same = dict(env=PONG, learner=CUDA | dict(precision=precision))
    serial(base, stop=dict(updates=8), **same)
    status = serial(base, stop=dict(updates=16), **same)
    assert (status.updates, status.restarts, status.warnings) == (16, 1, [])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_moves_between_the_gpu_and_the_cpu(run, name, precision):
    shutil.copy(ROOT / "examples/a2c.py", run.config_file.parent)
    run.write(ALGORITHMS[name], learner=dict(precision=precision))
    digests = set()
    for updates, device in (8, "cuda"), (16, "cpu"), (24, "cuda"):
        changes = {"stop.updates": updates, "learner.device": device}
        changes |= {"learner.precision": "fp32"} if device == "cpu" else {}
        status = library.run(run.config_file, run_dir=run.path, overrides=changes, serial=True, check=False)
        digests |= {*status.weights_digests}
    assert (status.updates, status.warnings, len(digests)) == (24, [], 3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "env", "algo"),
    [
        ("ppo", "Recall", dict(learning_rate=1e-2)),
        ("r2d2", "Recall", dict(learning_rate=1e-2)),
        ("dqn", "Mixed", dict(learning_rate=3e-3)),
    ],
)
def test_memory_and_trees_of_observations_are_learned(name, env, algo, precision):
    status = serial(
        ALGORITHMS[name],
        env=toy(env),
        algo=algo,
        model=dict(hidden=[16] if env == "Recall" else []),
        learner=CUDA | dict(precision=precision),
        eval=dict(every_steps=512, episodes=16),
        stop=dict(eval_return=1, env_steps=40_000),
    )
    assert "eval_return" in status.reason


def test_the_demo_finds_the_gpu_and_its_policy_plays_without_one(run):
    run.config_file.write_text((ROOT / "configs/cartpole_ppo.py").read_text())
    assert "reached stop.eval_return (475)" in run.command("run").stdout
    assert "Learning on cuda:0" in run.log("learner-0")
    played = hpcrl("eval", run.path, "--json", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(played.stdout)["mean_return"] > 350


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_two_ranks_and_an_inference_server_end_with_equal_weights(run, name):
    sections = dict(learner=CUDA | dict(ranks_per_node=2), inference=dict(count=1, gpus=1))
    run.write(ALGORITHMS[name], stop=dict(updates=40), **sections).command("run", "--no-check")
    first, second = run.status.weights_digests
    assert (first, run.status.warnings) == (second, [])


@pytest.mark.parametrize("base", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_deterministic_run_repeats(run, base):
    same = dict(deterministic=True, env=PONG, learner=CUDA, stop=dict(updates=16))
    run.write(base, **same).command("run", "--no-check")
    hpcrl("run", run.config_file, "--run-dir", "again", "--no-check", "--serial")
    again = json.loads(hpcrl("status", "again", "--json").stdout)
    assert run.status.weights_digests == again["weights_digests"]


def test_deterministic_priorities_do_not_depend_on_when_the_learner_reports(monkeypatch):
    same = dict(deterministic=True, learner=CUDA, stop=dict(updates=64))
    monkeypatch.setattr(aggregator, "_VOTE_SECONDS", 0.0)  # a vote after every update
    digests = []
    for seconds in 0.0, 1e6:
        monkeypatch.setattr(aggregator, "_REPORT_SECONDS", seconds)
        digests.append(serial(DQN, f"every {seconds}", **same).weights_digests)
    assert digests[0] == digests[1]


@pytest.mark.parametrize(
    "learner",
    [{}, dict(precision="bf16"), dict(compile=True), dict(ranks_per_node=2)],
    ids=["fp32", "bf16", "graphs", "two ranks"],
)
def test_a_tensor_env_is_learned_across_a_resume(run, learner):
    evaluation = dict(every_steps=2048, episodes=16)
    run.write(TENSOR_PPO, learner=CUDA | learner, eval=evaluation, stop=dict(env_steps=1024))
    run.command("run", "--no-check")
    run.command("resume", "--no-check", "--set=stop.eval_return=0.85", "--set=stop.env_steps=100000")
    status = run.status
    assert ("eval_return" in status.reason, status.restarts, status.warnings) == (True, 1, [])
    assert len(set(status.weights_digests)) == 1
