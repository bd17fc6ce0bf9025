"""Whole runs that go well."""

import json
import os
import stat
import subprocess

import gymnasium
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hpcrl as library
from harness import DQN, HPCRL, PPO, ROOT, Terminal, hpcrl, in_process, serial, toy, until
from hpcrl.core.processes import without_launcher_variables


def test_the_demo_learns_and_every_command_can_look_at_it(run):
    run.config_file.write_text((ROOT / "configs/cartpole_ppo.py").read_text())
    assert "reached stop.eval_return (475)" in run.command("run").stdout
    assert run.processes() == []

    moved = run.path.rename("elsewhere")
    status = json.loads(hpcrl("status", moved, "--json").stdout)
    assert (status["state"], status["roles"], status["restarts"]) == ("completed", [], 0)
    assert "elsewhere  completed" in hpcrl("status", ".").stdout
    assert "completed" in hpcrl("wait", moved).stdout
    assert {"coordinator", "learner-0", "collector-0", "evaluator"} <= set(
        hpcrl("logs", moved, "-f").stdout.split()
    )
    result = json.loads(in_process("eval", moved, "--episodes", 20, "--json").stdout)
    assert len(result["returns"]) == 20
    assert result["mean_return"] > 350  # so the normaliser was saved with the weights

    policy, env = library.load_policy(moved), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(100):
        observation, _, fell, _, _ = env.step(policy(observation))
        assert not fell

    events = EventAccumulator(str(moved / "metrics/main")).Reload()
    assert max(event.value for event in events.Scalars("eval/return")) >= 475
    assert events.Scalars("train/loss")


@pytest.mark.parametrize("base", [PPO, DQN], ids=["ppo", "dqn"])
@pytest.mark.slow
def test_deterministic_weights_are_the_same_whatever_the_timing_and_serially(run, base):
    same = dict(
        deterministic=True,
        collector=dict(count=2, envs=3),
        eval=dict(every_steps=500, episodes=2),
        stop=dict(updates=90),
    )
    run.write(base, env=toy("Faulty", fault="jitter"), **same).command("run")
    alone = serial(base, **same)
    assert (
        run.status.weights_digests
        == alone.weights_digests
        != serial(base, "b", seed=1, **same).weights_digests
    )
    assert run.status.eval_return == alone.eval_return


@pytest.mark.slow
def test_two_ranks_with_one_collector_and_no_lag_end_equal_and_repeat(run, tmp_path):
    run.write(PPO, deterministic=True, env=toy("Faulty", fault="jitter"), algo=dict(max_lag=0),
              learner=dict(ranks_per_node=2), stop=dict(env_steps=1000))  # fmt: skip
    twin = subprocess.Popen([*HPCRL, "run", run.config_file, "--run-dir", "twin"])  # they share the host, too
    run.command("run")
    assert twin.wait() == 0
    status = run.status
    assert (status.env_steps, status.updates, status.policy_lag) == (1024, 32, 0)
    assert len(status.weights_digests) == 2
    assert (
        len(
            {
                *status.weights_digests,
                *json.loads(hpcrl("status", "twin", "--json").stdout)["weights_digests"],
            }
        )
        == 1
    )


@pytest.mark.slow
def test_resuming_with_other_ranks_keeps_replay_and_records_the_change(run):
    run.write(DQN, stop=dict(env_steps=640)).command("run", "--serial")
    run.command("resume", "--local", "--set", "learner.ranks_per_node=2", "--set", "stop.env_steps=1280")
    status = run.status
    assert (status.replay_size, status.updates, status.restarts) == (1280, (1280 - 64) // 16, 1)
    assert len(status.weights_digests) == 2
    (change,) = run.dir.identity().changes
    assert (change.env_steps, change.keys["learner.ranks_per_node"]) == (640, (1, 2))
    run.assert_one_curve()


@pytest.mark.slow
def test_a_live_run_scales_refuses_a_twin_keeps_its_secret_and_stops(run):
    run.write(PPO).start().progressed()
    assert "already running" in run.command("run", expect=2).stderr

    run.command("scale", "--collectors", 2)
    first, second = run.role("collector-0"), run.role("collector-1")
    secret = run.path / "secret"
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    visible = [str(one.cmdline()) + str(one.environ()) for one in run.processes()] + [
        run.command("logs").stdout
    ]
    assert secret.read_text() not in "".join(visible)
    maps = {one.pid: str(one.memory_maps()) for one in run.processes()}
    assert "libmpi" not in maps[first.pid] + maps[run.role("learner-0").pid]

    run.command("scale", "--collectors", 1)
    until(lambda: second.pid not in [one.pid for one in run.processes()])
    run.progressed()
    run.command("stop")
    assert run.process.wait() == 0
    status = run.status
    assert (status.state, status.restarts, status.checkpoint_env_steps) == ("stopped", 0, status.env_steps)
    assert run.processes() == []
    run.command("wait", expect=1)


def test_ctrl_c_in_a_terminal_saves(run):
    terminal = Terminal(*HPCRL, "run", run.write(PPO).config_file, "--run-dir", run.path)
    terminal.expect("Ctrl-C saves")
    while not run.status.updates:
        terminal.expect("\r\x1b[K")  # the line is redrawn
    terminal.type("\x03")
    assert terminal.wait() == 0
    assert (run.status.state, run.status.reason) == ("stopped", "interrupted by SIGINT")
    assert run.status.checkpoint_env_steps == run.status.env_steps


def test_a_breakpoint_in_an_env_works_serially(run):
    run.write(PPO, env=toy("Faulty", fault="breakpoint"), collector=dict(envs=1), stop=dict(updates=1))
    assert "(Pdb) 420" in run.command("run", "--serial", input="p self.steps * 42\nc\n").stdout


@pytest.mark.slow
def test_later_edits_do_not_reach_a_resumed_run(run):
    folder = run.config_file.parent
    (folder / "lab").mkdir()
    (folder / "lab/length.txt").write_text("3")
    (folder / "lab/sizes.py").write_text(
        "from pathlib import Path\nLENGTH = int(Path(__file__).with_name('length.txt').read_text())"
    )
    run.config_file.write_text(
        "import toys\nfrom lab import sizes\ndef make():\n    return toys.Counting(sizes.LENGTH)\n"
        f"config = {PPO!r} | dict(env=dict(factory=make), stop=dict(updates=4))"
    )
    run.command("run", "--serial")
    (folder / "lab/sizes.py").write_text("LENGTH = 4")
    run.command("resume", "--set", "stop.updates=8")
    assert run.status.train_return == 1 + 2 + 3
    assert "lab/sizes.py" in run.command("run", "--serial", "--set", "stop.updates=12", expect=2).stderr


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("base", [PPO, DQN], ids=["ppo", "dqn"])
def test_trees_of_observations_are_learned(base, precision):
    status = serial(
        base,
        env=toy("Mixed"),
        algo=dict(learning_rate=3e-3),
        model=dict(hidden=[]),
        learner=dict(precision=precision),
        eval=dict(every_steps=256, episodes=16),
        stop=dict(eval_return=1, env_steps=20_000),
    )
    assert "eval_return" in status.reason


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_a_warning_or_an_error(run):
    missing = without_launcher_variables(os.environ) | {"CUDA_VISIBLE_DEVICES": "99"}  # and in no job
    run.write(PPO, stop=dict(updates=1))
    assert "WARNING: TRAINING ON THE CPU" in run.command("run", "--serial", env=missing).stdout
    assert "GPU IDLE" in run.status.warnings[0]
    settings = ["--set", "learner.device=cuda", "--set", "stop.updates=2"]
    assert "cannot use a GPU" in run.command("resume", *settings, expect=2, env=missing).stderr


def test_a_time_budget_counts_over_restarts_and_a_completed_run_stays_as_it_is():
    first = serial(PPO, stop=dict(seconds=0.3))
    assert first.reason.startswith("reached stop.seconds")
    assert serial(PPO, stop=dict(seconds=0.3)) == first
    assert serial(PPO, stop=dict(seconds=0.2)).updates == first.updates


def test_the_plan_is_json_alone_though_the_config_prints(run):
    run.config_file.write_text(f"print('hello')\nconfig = {PPO!r}")
    plan = json.loads(hpcrl("plan", run.config_file, "--hosts", "a,b", "--json").stdout)
    assert [(role["name"], role["host"]) for role in plan["roles"]] == [
        ("coordinator", "a"),
        ("learner-0", "a"),
        ("collector-0", "b"),
    ]
