"""A student that fits the actions of a teacher who reads groups that the student cannot see."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_gpu import META, FakeGpu

import hpcrl as library
from builders import collected, device_source
from harness import PPO, configured, serial
from hpcrl import InputError
from hpcrl.algos import Trainer
from hpcrl.comm.collective import Collective
from hpcrl.learning.factory import make_algorithm
from hpcrl.models import to_arrays
from hpcrl.roles.factory import make_rank_envs
from hpcrl.store import weights
from hpcrl.store.record import Progress
from hpcrl.store.rundir import input_path

PRIVILEGED = dict(actor_sees=["critic"], critic_only=["policy"])
STUDENT = PPO | dict(
    env=dict(factory="toy_robots:Recall"),
    algo=dict(
        name="bc",
        expert="teacher.safetensors",
        student_share=1.0,
        unroll_steps=8,
        batch_steps=256,
        batch_size=64,
    ),
    learner=dict(envs=32),
)


def write_teacher(told=("critic",), **model):
    """Writes a teacher whose one layer gives the goal, if it reads that. Returns its algorithm."""
    env = dict(factory="toy_robots:Recall", kwargs=dict(told=list(told)))
    config = configured(PPO | dict(env=env), model=dict(hidden=[], **model), learner=dict(envs=4))
    teacher = make_algorithm(
        config, make_rank_envs(config, 0, torch.device("cpu"), np.random.default_rng(0)).spec
    )
    torch.nn.init.constant_(teacher.model.policy_head[0].weight, 0.5)  # actions of -1 to 1 span -2 to 2
    metadata = weights.Metadata(teacher.spec, config.model_dump(), Progress())
    data = weights.encode(to_arrays(teacher.model.state_dict()), metadata)
    for path in Path("teacher.safetensors"), input_path(Path("code"), "algo.expert"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return teacher


@pytest.mark.parametrize(
    ("teachers", "model", "students"),
    [
        (["critic"], PRIVILEGED, ["critic"]),
        (["critic"], PRIVILEGED, ["critic", "privileged"]),
        (["policy", "critic"], {}, ["teacher"]),
    ],
    ids=["the same env", "a further group", "the teacher's input has moved"],
)
@pytest.mark.parametrize("on_rank", [True, False], ids=["rank", "collector"])
def test_the_teacher_labels_each_step_from_its_own_inputs(teachers, model, students, on_rank):
    write_teacher(teachers, **model)
    config = configured(STUDENT, env=dict(kwargs=dict(told=students)), learner=dict(envs=32 * on_rank))
    unrolls = device_source(config)[0].take()[0] if on_rank else collected(config, 4)
    goal = unrolls.observations.every()[f"observation.{students[0]}"]
    torch.testing.assert_close(unrolls.steps["teacher_action"].flatten(0, 1), goal / 2)
    assert (unrolls.steps["action"] != unrolls.steps["teacher_action"]).all()


def test_the_teacher_takes_its_share_of_the_actions():
    write_teacher(**PRIVILEGED)
    steps = device_source(configured(STUDENT, algo=dict(student_share=0.25)))[0].take()[0].steps
    assert (steps["action"] == steps["teacher_action"]).float().mean() == pytest.approx(0.75, abs=0.08)


def test_a_teacher_whose_input_is_missing_is_refused():
    write_teacher(**PRIVILEGED)
    with pytest.raises(InputError, match="the fields that its actor read"):
        device_source(configured(STUDENT, env=dict(kwargs=dict(told=["privileged"]))))


@pytest.mark.parametrize(("recurrent", "share"), [(False, 1.0), (True, 0.5)])
def test_no_step_goes_to_the_host(recurrent, share, monkeypatch):
    importlib.import_module("torch._dynamo")  # which must learn of torch's own function, for later tests
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)  # it knows no meta device
    write_teacher(recurrent=recurrent, **PRIVILEGED)
    waits = []
    for steps in 4, 16:
        algo = dict(unroll_steps=steps, batch_steps=32 * steps, student_share=share)
        with FakeGpu() as gpu:
            source, algorithm = device_source(
                configured(STUDENT, algo=algo, model=dict(recurrent=recurrent)), META
            )
            trainer = Trainer(source._config, Collective(), META, envs=source._stepping.envs)
            trainer.prepare(algorithm)
            for _ in range(2):
                gpu.waits, gpu.copied = [], 0
                assert list(trainer.iterate(algorithm, source.take()[0]))
        waits.append((gpu.waits, gpu.copied))
    assert waits[0] == waits[1]
    assert gpu.copied < 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recurrent", "forgets", "low", "high"),
    [(False, False, 3.8, 4), (True, True, 3.7, 4), (False, True, 2, 2.8)],
)
def test_the_student_learns_what_it_can_sense_or_remember(recurrent, forgets, low, high):
    """The teacher scores 4. With no memory of a goal that it saw once, the most is 1 + 3 * 0.5."""
    write_teacher(**PRIVILEGED)
    serial(
        STUDENT,
        env=dict(kwargs=dict(forgets=forgets)),
        algo=dict(learning_rate=3e-3, epochs=2),
        model=dict(hidden=[32], recurrent=recurrent, initial_std=0.05),
        stop=dict(env_steps=10_240),
    )
    assert low < np.mean(library.load_policy("run").evaluate(64)) <= high
