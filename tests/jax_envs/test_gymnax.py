"""gymnax's envs by id."""

import importlib.metadata
import os
import subprocess
import sys

import gymnax
import jax
import numpy as np
import pytest
import torch
from gymnax.wrappers import FlattenObservationWrapper

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs import make_envs
from hpcrl.envs.factory import make_one


def made(task, count=2, **kwargs):
    return make_envs(EnvConfig(id=f"gymnax/{task}", kwargs=kwargs), count, device="cpu")


def test_cartpole_follows_gymnaxs_own_steps_to_its_true_last_observation():
    envs = made("CartPole-v1", force_mag=20)
    x, x_dot, theta, theta_dot = envs.reset([5])["observation"][0]
    own, params = gymnax.make("CartPole-v1")
    key, params = jax.random.key(0), params.replace(force_mag=20.0)
    state = own.reset(key, params)[1].replace(x=x, x_dot=x_dot, theta=theta, theta_dot=theta_dot)
    for _ in range(20):
        step = envs.step(np.ones(2, np.int64))
        _, state, _, terminated, _, info = own.step(key, state, 1, params)
        assert (step.terminated[0], step.truncated[0]) == (terminated, False)
        if terminated:
            break
    np.testing.assert_allclose(step.final["observation"][0], info["final_observation"], rtol=1e-5)
    assert abs(step.final["observation"][0, 2]) > 0.2 > 0.05 >= abs(step.observation["observation"][0]).max()
    assert step.episodes[0].score == step.episodes[0].steps


def test_the_time_limit_is_a_param_that_kwargs_and_set_env_reach():
    envs = made("Pendulum-v1", max_steps_in_episode=2)
    envs.reset([0])

    def flags(count):
        steps = [envs.step(np.zeros((2, 1), np.float32)) for _ in range(count)]
        assert not any(one.terminated.any() for one in steps)
        return [one.truncated[0] for one in steps]

    assert flags(4) == [False, True] * 2
    envs.set_attributes({"max_steps_in_episode": 3})
    assert flags(3) == [False, False, True]


def test_kwargs_reach_the_constructor():
    assert made("DeepSea-bsuite", size=3).spec.fields["observation"].shape == (3, 3)
    assert made("Catch-bsuite", rows=6, columns=3).reset([0])["observation"].shape == (2, 6, 3)


@pytest.mark.parametrize(
    "task", ["Breakout-MinAtar", "Catch-bsuite", "FrozenLake-misc", "MemoryChain-bsuite"]
)
def test_observations_are_in_their_space(task):
    env = make_one(EnvConfig(id=f"gymnax/{task}"), 8, device="cpu")
    space, seen = env.single_observation_space, [env.reset(seed=0)[0]]
    seen += [env.step(torch.arange(8) % 2)[4]["final_obs"] for _ in range(12)]
    assert all(row in space for row in torch.cat(seen).numpy())


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("Cartpole", {}, "gymnax has no task 'Cartpole'. It has: CartPole-v1, "),
        ("CartPole-v1", {"gravty": 1}, "has no setting 'gravty'. It has: force_mag, gravity, "),
        ("CartPole-v1", {"gravity": "low"}, "env.kwargs.gravity must have the shape and type of its default"),
    ],
)
def test_bad_input_is_refused(task, kwargs, message):
    with pytest.raises(InputError, match=message):
        made(task, **kwargs)


def test_a_registered_wrapper_is_refused_because_its_step_would_be_left_out():
    gymnax.register("Flat-Catch", lambda: FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]))
    with pytest.raises(InputError, match=r"is a wrapper or has its own reset\(\)"):
        made("Flat-Catch")


def test_the_version_that_loses_final_observations_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.0.9")
    with pytest.raises(InputError, match=r"gymnax 0\.0\.9 loses final observations.*gymnax>=1\.0\.1"):
        made("CartPole-v1")


def test_jax_is_told_to_leave_gpu_memory_before_gymnax_starts_it():
    script = """
import os, sys

class Watch:
    def find_spec(self, name, *_):
        if name == "gymnax":
            sys.exit(os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", "unset"))

sys.meta_path.insert(0, Watch())
from hpcrl.envs.simulators.gymnax import make
make("CartPole-v1", num_envs=1, device="cpu", seed=0)
"""
    environment = {name: value for name, value in os.environ.items() if "PREALLOCATE" not in name}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stderr.split()[-1] == "false"
