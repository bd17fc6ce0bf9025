"""Simulators that need a GPU, allow one env in a process, or install signal handlers."""

import json
import math
import os
import signal
import sys

import pytest
import torch
from PIL import Image

import hpcrl as library
from harness import PPO, TENSOR_PPO, configured, in_process, serial
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.checks.preflight import PreflightResult
from hpcrl.client import request
from hpcrl.core.errors import HpcrlError
from hpcrl.core.processes import handling, reclaim_signals
from hpcrl.envs import factory
from hpcrl.placement import Node, transform
from hpcrl.placement.kubernetes import transform_for_kubernetes
from hpcrl.platforms.slurm import launcher, resources
from hpcrl.results.recording import record
from hpcrl.roles import envs as run_envs
from hpcrl.rollout import episodes
from hpcrl.runtime import devices
from hpcrl.store.identity import SlurmOptions
from hpcrl.store.rundir import RunDir
from toy_simulators import STAND_IN

LONELY = dict(factory="toy_simulators:Lonely", allows_one_env=True)
ON_GPU = dict(factory="toy_simulators:OnGpu", needs_gpu=True)
EVALUATED = dict(eval=dict(every_steps=256, episodes=2), stop=dict(env_steps=512))
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine that has no GPU")


def test_the_suite_gives_the_defaults_and_the_keys_win():
    isaac = dict(id="IsaacLab/Isaac-Ant-v0", factory=None)
    config = configured(TENSOR_PPO, env=isaac)
    assert (config.env.is_on_gpu, config.env.is_alone, config.learner.device) == (True, True, "cuda")
    config = configured(TENSOR_PPO, env=isaac | dict(needs_gpu=False))
    assert (config.env.is_on_gpu, config.env.is_alone, config.learner.device) == (False, True, "auto")
    with pytest.raises(InputError, match="needs a GPU, which it shares with a rank"):
        configured(TENSOR_PPO, env=ON_GPU, learner=dict(gpus_per_rank=0))
    with pytest.raises(InputError, match=r"allows one env in a process, .* set learner\.envs"):
        configured(PPO, env=LONELY | dict(id=None))


def test_the_evaluator_gets_a_gpu_on_each_platform():
    config = configured(TENSOR_PPO, env=ON_GPU, learner=dict(ranks_per_node=2), **EVALUATED)
    nodes = [Node("idle", 8), Node("gpus", 8, 2)]
    for plan in transform(config, nodes, "slurm"), transform(config, nodes[1:], "local"):
        assert (plan.slot("evaluator").host, plan.slot("evaluator").gpu) == ("gpus", 1)
    assert [node.gpus for node in transform_for_kubernetes(config, "run").nodes] == [0, 2, 1]
    with pytest.raises(InputError, match="needs a GPU in the evaluator's pod"):
        pods = dict(evaluator=dict(gpus=0))
        transform_for_kubernetes(configured(TENSOR_PPO, env=ON_GPU, kubernetes=pods, **EVALUATED), "run")


def test_a_job_has_memory_for_each_simulator_and_no_gpu_but_the_ranks():
    def requested(env, **others):
        sections = dict(env=env, learner=dict(device="cuda"), eval=dict(every_steps=256, envs=others))
        found = resources.of_main_job(configured(TENSOR_PPO, **sections), SlurmOptions(), None)
        return found["gpus-per-node"], found["mem"]

    assert requested({}) == ("1", "6500M")
    assert requested(ON_GPU) == ("1", f"{6500 + 3000 + 2 * 8000}M")
    assert requested(ON_GPU, other={}) == ("1", f"{6500 + 3000 + 3 * 8000}M")


def test_the_evaluators_step_on_slurm_has_the_jobs_gpus(monkeypatch):
    serial(TENSOR_PPO, stop=dict(env_steps=256))
    commands = []
    monkeypatch.setattr(launcher, "Step", lambda *arguments: commands.append(arguments[4]))
    plan = transform(configured(TENSOR_PPO, env=ON_GPU, **EVALUATED), [Node("gpus", 8, 1)], "slurm")
    launcher.SlurmLauncher(RunDir.open("run"), "1", None).start(plan.unit("evaluator"), 1, 1)
    assert "--overlap" in commands[0]
    assert "--gres=none" not in commands[0]


def use_other_commands(run):
    """Checks, evaluates, films and records a trained run whose episodes pay 10."""
    assert "saved and loaded" in in_process("check", run.config_file).output
    assert {row["return"] for row in library.metrics(run.path, "eval")} == {10}
    answer = in_process("eval", run.path, "--episodes", 1, "--video", "film.gif", "--json").stdout
    assert json.loads(answer)["returns"] == [10]
    with Image.open("film.gif") as film:
        assert film.n_frames == 10
    assert "a mean return of 10." in in_process("record", run.path, "-o", "set.h5", "--episodes", 2).output


def test_every_command_makes_the_env_on_the_gpu(run, monkeypatch):
    monkeypatch.setattr(run_envs, "gpu_for", lambda env: STAND_IN)
    monkeypatch.setattr(devices, "choose_device", lambda *_, **__: torch.device(STAND_IN))
    run.write(TENSOR_PPO, env=ON_GPU, **EVALUATED)
    in_process("run", run.config_file, "--run-dir", run.path, "--serial", "--no-check")
    use_other_commands(run)


@pytest.mark.gpu
@pytest.mark.parametrize("env", [ON_GPU, ON_GPU | dict(allows_one_env=True)], ids=["plain", "alone"])
def test_every_command_works_on_a_real_gpu(run, env):
    run.write(TENSOR_PPO, env=env, **EVALUATED).command("run")
    use_other_commands(run)


@pytest.mark.gpu
def test_cudas_generator_is_seeded_before_the_env_is_made():
    config = configured(TENSOR_PPO, env=ON_GPU)
    drawn = [run_envs.make_run_envs(config, 1, seed=seed).parts[0].drawn.tolist() for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.slow
def test_no_process_makes_a_second_env(run):
    other = dict(envs=dict(rich=dict(kwargs=dict(pay=2.0))))
    run.write(TENSOR_PPO, env=LONELY, **EVALUATED | dict(eval=EVALUATED["eval"] | other))
    run.command("run", "--serial")
    assert {row["rich/return"] for row in library.metrics(run.path, "eval")} == {20}
    use_other_commands(run)
    assert not hasattr(sys, "has_simulator")


@pytest.mark.slow
def test_the_checks_reach_the_wrappers_of_an_env_in_another_process():
    config = configured(TENSOR_PPO, env=LONELY | dict(wrappers=["toy_simulators:Centred"]))
    with pytest.raises(InputError, match=r"Centred: .*statistics of observations"):
        try_env(config, 8, forgiving=False)


def test_a_second_serial_run_in_one_process_is_refused(monkeypatch):
    monkeypatch.setattr(factory, "_made_alone", set())
    sections = dict(env=dict(allows_one_env=True), stop=dict(env_steps=256))
    serial(TENSOR_PPO, **sections)
    with pytest.raises(HpcrlError, match="Start a new Python process"):
        serial(TENSOR_PPO, "second", **sections)


def test_a_tensor_env_plays_all_episodes_in_one_batch():
    env = dict(factory="toy_simulators:Timer", log_episode=["envs"])
    serial(TENSOR_PPO, env=env, eval=dict(every_steps=256, episodes=30), stop=dict(env_steps=256))
    assert {row["episode/envs"] for row in library.metrics("run", "eval")} == {30}
    assert json.loads(in_process("eval", "run", "--episodes", 64, "--json").stdout)["episode"] == {"envs": 32}


@pytest.mark.slow
@without_gpu
def test_a_machine_without_a_gpu_leaves_the_check_to_the_job(run):
    run.write(TENSOR_PPO, env=ON_GPU)
    asked = request.Request.from_config(run.config_file, run.path, {}, request.Profile(), check=True)
    with asked.checked() as (code, _), asked.claimed(code, request.Launch(cwd="."), "queued"):
        assert run.dir.identity().check_is_due
    with pytest.raises(InputError, match="Run this command on a node that has one"):
        try_env(asked.config, 8, forgiving=True)


@pytest.mark.slow
def test_a_check_that_fails_in_the_job_fails_the_run_once(run, monkeypatch):
    monkeypatch.setattr(request, "preflight", lambda *_, **__: PreflightResult(0, 0, [], is_put_off=True))
    run.write(TENSOR_PPO, env=dict(factory="toy_simulators:Timer", wrappers=["toy_simulators:Centred"]))
    with pytest.raises(HpcrlError, match=r"Centred: .*statistics of observations"):
        library.run(run.config_file, run_dir=run.path)
    assert (run.status.state, run.status.env_steps) == ("failed", 0)
    assert run.log("learner-0").count("learner-0 starts") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("options", "number"), [((), signal.SIGTERM), (("--serial",), signal.SIGINT)])
def test_a_simulators_signal_handlers_do_not_cost_the_last_save(run, options, number):
    sections = dict(checkpoint=dict(every_seconds=3600), stop=dict(env_steps=10**9))
    run.write(TENSOR_PPO, env=dict(factory="toy_simulators:Possessive"), **sections)
    run.start("--no-check", *options)
    before = run.until(lambda status: status.env_steps > 256)
    assert not before.checkpoint_env_steps
    os.kill(run.process.pid if options else run.role("learner-0").pid, number)
    run.until(lambda status: (status.checkpoint_env_steps or 0) >= before.env_steps, 30)


def test_only_the_handlers_of_open_blocks_are_reclaimed():
    outer, inner = [], []
    with handling(outer.append, signal.SIGUSR2):
        with handling(inner.append, signal.SIGUSR2):
            pass
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        reclaim_signals()
        signal.raise_signal(signal.SIGUSR2)
    reclaim_signals()
    assert (outer, inner, signal.getsignal(signal.SIGUSR2)) == ([signal.SIGUSR2], [], signal.SIG_DFL)


def test_counted_levels_are_refused_though_the_run_evaluated_without_its_check():
    env = dict(id=None, factory="toy_returns:Levels", kwargs=dict(shown=False))
    serial(PPO, env=env, eval=dict(every_steps=128, episodes=1), stop=dict(env_steps=128))
    with pytest.raises(InputError, match="same series of episodes"):
        library.load_policy("run").evaluate()


def test_a_recorded_episode_that_is_given_up_has_no_return(run, monkeypatch, tmp_path):
    monkeypatch.setattr(episodes, "GIVE_UP_STEPS", 50)
    run.write(PPO, env=dict(id=None, factory="toy_returns:Long"))
    done = record(run.config_file, tmp_path / "a.h5", 2, script="random", seed=0, sample=False)
    assert (done.steps, list(map(math.isnan, done.returns))) == (100, [True, True])
    options = ["-o", "b.h5", "--episodes", 2, "--policy", "random"]
    assert "2 of them did not end" in in_process("record", run.config_file, *options).output
