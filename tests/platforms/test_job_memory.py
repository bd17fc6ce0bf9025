"""A job's memory holds the run's envs and batches."""

import re
from pathlib import Path

import pytest

from harness import PPO, configured, in_process
from hpcrl.platforms.slurm import resources
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes
from hpcrl.store.identity import SlurmOptions

MIB = 1 << 20
HEAVY = """
import gymnasium
import numpy as np

ENGINE = np.ones(60 << 20, np.uint8)


class Heavy(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, **options):
        self.scene = getattr(self, "scene", None) or b"x" * (40 << 20)
        return super().reset(**options)
"""


def megabytes(sizes, **sections):
    found = resources.of_main_job(configured(PPO, **sections), SlurmOptions(**sizes), None)
    return parse_megabytes(found["mem"])


def test_each_env_of_each_role_counts_and_each_process_that_has_envs():
    sizes = dict(env_bytes=100 * MIB, env_process_bytes=200 * MIB)
    sections = dict(collector=dict(count=2, envs=8, workers=4), eval=dict(every_steps=128, episodes=20))
    rank, collector, evaluator = 200 + 100, 4 * 200 + 8 * 100, 200 + 10 * 100
    added = sum(round(1.3 * size) - 250 for size in (rank, collector, collector, evaluator))
    assert megabytes(sizes, **sections) - megabytes({}, **sections) == added


def test_a_large_batch_of_images_counts():
    sizes, algo = dict(frame_bytes=MIB, input_bytes=4 * MIB), dict(batch_steps=4096, minibatch_size=512)
    assert megabytes(sizes, algo=algo) - megabytes({}, algo=algo) == 3 * 4096 + 4 * 4 * 512 - 250


def test_the_check_measures_what_an_env_takes_once_it_is_reset(monkeypatch):
    monkeypatch.setenv("PATH", "")  # without Slurm, which may be installed and not running
    Path("heavy.py").write_text(HEAVY)
    config = PPO | dict(env=dict(factory="heavy:Heavy"), collector=dict(envs=100))
    Path("config.py").write_text(f"config = {config!r}")
    asked = int(re.search(r"--mem=(\d+)M", in_process("submit", "config.py", "--dry-run").stdout)[1])
    assert asked - 3500 == pytest.approx(1.3 * (60 + 100 * 40) - 250, rel=0.04)
