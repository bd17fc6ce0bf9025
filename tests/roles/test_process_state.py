"""An env that uses the state of its process, in real processes."""

import json
from pathlib import Path

import gymnasium
import pytest
import torch

import hpcrl as library
from harness import PPO, hpcrl, serial

SIMULATOR = """
import argparse, os, random, socket
import numpy as np
import torch
from toys import Echo

argparse.ArgumentParser().parse_args()
HERE = os.path.dirname(__file__)
os.chdir("/")


class Simulator(Echo):
    def __init__(self, env_index):
        super().__init__(length=100)
        self.port = socket.socket(socket.AF_UNIX)
        self.port.bind(f"\\0{hash(tuple(HERE.encode()))} {env_index}")
        self.index, self.has_drawn = env_index, False

    def step(self, action):
        draws = random.random(), np.random.random(), torch.rand(()).item()
        if not self.has_drawn:
            self.has_drawn = True
            with open(f"{HERE}/draws-{self.index}", "w") as file:
                print(*draws, file=file)
        observation, reward, *rest = super().step(action)
        return observation, reward + sum(draws), *rest

    def close(self):
        self.port.close()
"""
CONFIG = """
import gymnasium
from simulator import Simulator

gymnasium.register("CartPole-v1", Simulator, max_episode_steps=5)
config = {!r}
"""


@pytest.mark.slow
def test_an_env_may_register_itself_change_folder_parse_arguments_hold_a_port_and_draw_globally(
    run, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["pytest"])  # `library.run` leaves its caller's command line alone
    run.config_file.with_name("simulator.py").write_text(SIMULATOR)
    sections = dict(
        deterministic=True,
        collector=dict(count=2, envs=2, workers=2),
        eval=dict(every_steps=256, episodes=2),
        stop=dict(env_steps=256),
    )
    run.config_file.write_text(CONFIG.format(PPO | sections))
    run.command("run")
    assert {row["episode_steps"] for row in run.rows("train") + run.rows("eval")} == {5}
    draws = [draw for file in run.config_file.parent.glob("draws-*") for draw in file.read_text().split()]
    assert len(set(draws)) == len(draws) == 3 * 8  # the start-up check makes two envs

    again = library.run(run.config_file, run_dir="again", serial=True, check=False)
    assert (again.weights_digests, again.eval_return) == (run.status.weights_digests, run.status.eval_return)
    assert Path("again/run.json").exists()
    returns = json.loads(hpcrl("eval", "again", "--seed", 1, "--json").stdout)["returns"]
    policy = library.load_policy(run.path)
    assert returns == policy.evaluate(seed=1) != policy.evaluate(seed=2)
    assert gymnasium.spec("CartPole-v1").max_episode_steps == 500


def test_a_serial_learner_keeps_to_its_cpus():
    serial(PPO, learner=dict(cpus=1), model=dict(hidden=[512, 512]), stop=dict(updates=1))
    assert torch.get_num_threads() == 1
