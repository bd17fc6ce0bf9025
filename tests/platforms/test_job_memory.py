"""A job's memory holds the run's envs and batches."""

import dataclasses
import itertools
import re
from pathlib import Path

import pytest

from harness import PPO, configured, in_process
from hpcrl.checks import env_memory
from hpcrl.config.class_answers import ClassAnswer, with_answer
from hpcrl.config.loading import load
from hpcrl.placement import Slot
from hpcrl.platforms import memory
from hpcrl.platforms.slurm import commands, job_builders, resources
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes
from hpcrl.store.identity import Launch, Packing, SlurmOptions
from hpcrl.store.rundir import RunDir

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


@pytest.mark.parametrize(("batch_size", "steps"), [(512, 512), (5.12e2, 512), ("auto", 128), ([8], 128)])
def test_a_users_algorithm_may_have_a_batch_size_of_any_type(batch_size, steps):
    config = load(dict(env=PPO["env"], algo=dict(name="mine:Mine", batch_size=batch_size)))
    cadence = dataclasses.asdict(configured(PPO, algo=dict(batch_steps=128)).cadence)
    answer = ClassAnswer(algo={}, others={}, datasets=[], guide=None, unchangeable_keys=[], cadence=cadence)
    rank = Slot(name="learner-0", kind="learner", host="a")
    need = memory.of_roles([rank], with_answer(config, answer), SlurmOptions(input_bytes=MIB))
    assert need.total == 2000 + 4 * steps - 250


@pytest.mark.parametrize(("envs", "sizes"), [(8, (MIB, 0)), (12, (0, MIB))])
def test_each_env_is_counted_once_a_worker_has_two(monkeypatch, envs, sizes):
    monkeypatch.setattr(env_memory, "_resident", itertools.count(0, MIB).__next__)
    config = configured(PPO, collector=dict(envs=envs, workers=8), eval=dict(every_steps=None))
    assert env_memory.measure_envs(config) == sizes


def test_a_searchs_job_holds_its_largest_trial_whichever_is_drawn_first(monkeypatch):
    monkeypatch.setattr(commands, "has_slurm", lambda: False)
    space = {"collector.envs": dict(low=2, high=32), "algo.batch_steps": [128, 4096, 512]}
    first = configured(
        PPO, collector=dict(envs=2), algo=dict(batch_steps=128), tune=dict(space=space, trials=9)
    )
    sizes, packing = (
        dict(env_bytes=100 * MIB, frame_bytes=MIB),
        Packing(name="x", runs_at_once=1, is_search=True),
    )
    job = job_builders.main_job(
        RunDir(Path("run")), first, Launch(cwd="/", slurm=SlurmOptions(**sizes), packing=packing)
    )
    assert (
        job.directives["mem"] == f"{megabytes(sizes, collector=dict(envs=32), algo=dict(batch_steps=4096))}M"
    )


def test_the_check_measures_what_an_env_takes_once_it_is_reset(monkeypatch):
    monkeypatch.setenv("PATH", "")  # without Slurm, which may be installed and not running
    Path("heavy.py").write_text(HEAVY)
    config = PPO | dict(env=dict(factory="heavy:Heavy"), collector=dict(envs=100))
    Path("config.py").write_text(f"config = {config!r}")
    asked = int(re.search(r"--mem=(\d+)M", in_process("submit", "config.py", "--dry-run").stdout)[1])
    assert asked - 3500 == pytest.approx(1.3 * (60 + 100 * 40) - 250, rel=0.04)


def test_the_process_that_films_counts():
    filmed, plain = dict(every_steps=128, video_every_steps=128), dict(every_steps=128)
    assert megabytes({}, eval=filmed) - megabytes({}, eval=plain) == 500
