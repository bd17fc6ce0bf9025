"""The warnings of `check`, as the commands that start runs show them."""

from pathlib import Path

from harness import PPO, configured, in_process, toy
from hpcrl.checks.env import Hurry, try_env


def test_a_sweep_shows_each_finding_of_check_once_on_stderr():
    Path("outside.py").write_text(
        "import gymnasium\n"
        "def make():\n"
        "    env = gymnasium.make('CartPole-v1')\n"
        "    space = gymnasium.spaces.Box(0, 1e-3, (4,))\n"
        "    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen, space)\n"
    )
    config = PPO | dict(env=dict(factory="outside:make", log_info=["absent"]), stop=dict(updates=1))
    Path("config.py").write_text(f"config = {config}")
    found = [line for line in in_process("check", "config.py").stdout.splitlines() if "WARNING" in line]
    done = in_process("run", "config.py", "--serial", "--seeds", "0-1")
    assert len(found) == 2
    assert [line for line in done.stderr.splitlines() if line.startswith("WARNING")] == found
    assert "never had" not in done.stdout


def test_a_slow_env_takes_only_the_steps_that_are_needed():
    assert try_env(configured(PPO, env=toy("Echo")), 256, forgiving=True, hurry=Hurry(0, 8)).steps == 8
