"""MuJoCo Playground's tasks by id."""

import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from mujoco_playground import dm_control_suite
from mujoco_playground._src import mjx_env

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs import make_envs
from hpcrl.spaces.privileged import privileged_keys

STILL = np.zeros((2, 1), np.float32)


def made(task, **kwargs):
    return make_envs(EnvConfig(id=f"Playground/{task}", kwargs=kwargs), 2, device="cpu")


def test_cartpole_repeats_actions_times_out_and_starts_anew_each_time():
    envs = made("CartpoleBalance", episode_length=4, action_repeat=2)
    firsts = [envs.reset([0])["observation"]]
    steps = [envs.step(STILL) for _ in range(6)]
    assert [one.truncated.tolist() for one in steps] == [[False] * 2, [True] * 2] * 3
    assert not any(one.terminated.any() for one in steps)
    # An upright pole earns nearly 1 in each of the task's own steps.
    assert [episode.score for one in steps for episode in one.episodes] == pytest.approx([4] * 6, abs=0.03)
    firsts += [one.observation["observation"] for one in steps[1::2]]
    assert len(set(np.concatenate(firsts)[:, 0])) == 8
    for first, last in zip(firsts, steps[1::2], strict=False):  # the cart has hardly moved
        np.testing.assert_allclose(last.final["observation"][:, 0], first[:, 0], atol=2e-3)


class Diverging:
    """Has the groups of Playground's robots, and diverges in its third step."""

    action_size = 1

    def __init__(self, config, config_overrides):
        pass

    def reset(self, rng):
        return self._state(jnp.zeros(()))

    def step(self, state, action):
        return self._state(state.data + 1)

    def _state(self, steps):
        seen = jnp.where(steps >= 3, jnp.nan, steps)
        groups = {"state": seen[None], "privileged_state": jnp.stack([seen, seen])}
        return mjx_env.State(steps, groups, seen, (steps >= 3).astype(float), {}, {})


def test_the_privileged_group_is_hidden_and_diverged_physics_only_ends_an_episode(monkeypatch):
    monkeypatch.setitem(dm_control_suite._envs, "CartpoleBalance", Diverging)
    envs = made("CartpoleBalance", action_repeat=4)
    assert privileged_keys(envs.spec) == ["privileged_state"]
    envs.reset([0])
    step = envs.step(STILL)
    assert (step.reward.tolist(), step.terminated.tolist()) == ([[1 + 2]] * 2, [True] * 2)
    assert all(np.isfinite(one).all() for one in step.final.values())


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("Go1JoystickFlatTerrain", {}, r"needs the robots of MuJoCo Menagerie.*ensure_menagerie_exists\(\)"),
        ("Cartpole", {}, "Playground has no task 'Cartpole'. It has: AcrobotSwingup, "),
        ("CartpoleBalance", {"length": 1}, "has no setting length. Did you mean episode_length"),
        ("CartpoleBalance", {"vision_config.size": 1}, "has no setting vision_config.size. "),
        (
            "CartpoleBalance",
            {"episode_length": "long"},
            "episode_length is 1000, so it cannot be 'long'",
        ),
        ("CartpoleBalance", {"episode_length": [5]}, r"episode_length is 1000, so it cannot be \[5\]"),
        ("CartpoleBalance", {"impl": "warp"}, 'runs only with impl="jax"'),
    ],
)
def test_bad_input_is_refused_and_nothing_is_cloned(task, kwargs, message, monkeypatch, tmp_path):
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "missing")
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(InputError, match=message):
        made(task, **kwargs)
