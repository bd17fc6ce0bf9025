"""Masks, casts, resets and privileged inputs, in every kind of env."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import hpcrl as library
from builders import device_source
from harness import ALGORITHMS, DQN, KUHN, PPO, TENSOR_PPO, configured, in_process, serial
from hpcrl import InputError
from hpcrl.envs.resets import ResetWatch
from hpcrl.learning.factory import make_algorithm
from hpcrl.roles.envs import make_run_envs


def env(name, masks=None, **kwargs):
    return dict(id=None, factory=f"toy_slips:{name}", masks=masks, kwargs=kwargs)


def masks_seen(section):
    """Returns the first env's mask at each of an episode's four steps."""
    envs = make_run_envs(configured(PPO, env=section), 2)
    seen = [envs.reset([0, 1]), *(envs.step(np.zeros(2, int)).observation for _ in range(3))]
    return [one["action_mask"][0].tolist() if "action_mask" in one else None for one in seen]


@pytest.mark.parametrize("name", ["Gate", "gates", "TensorGate"])
def test_a_mask_counts_at_exactly_the_steps_that_give_it(name):
    free, gated = [1, 1], [1, 0]
    assert masks_seen(env(name, masked=[0, 2])) == [gated, free, gated, free]
    assert masks_seen(env(name, masks=True)) == [free, free, gated, free]
    assert masks_seen(env(name, masks=True, mask=[0, 0])) == [free] * 4
    assert masks_seen(env(name, masks=False, masked=[0, 2])) == [None] * 4
    with pytest.raises(InputError, match=r"env\.masks=True"):
        masks_seen(env(name))
    with pytest.raises(InputError, match="added to logits"):
        masks_seen(env(name, masked=[0], mask=[0.0, -1e9]))


def test_a_rank_obeys_a_tensor_envs_masks():
    source, _ = device_source(configured(TENSOR_PPO, env=env("TensorGate", masks=True)))
    assert source.take()[0].steps["action"].amax(0).tolist() == [1, 1, 0, 1]


def test_a_policy_learns_and_acts_with_masks_at_some_steps():
    serial(PPO, env=env("Gate", masks=True), algo=dict(learning_rate=0.01), stop=dict(env_steps=512))
    policy = library.load_policy("run")
    assert policy.evaluate(2) == [3, 3]
    assert [policy(np.float32([2]), mask) for mask in (None, [1, 0])] == [1, 0]


def test_a_replay_keeps_its_masks_through_a_resume():
    serial(DQN, env=env("Gate", masked=[0]), stop=dict(env_steps=128))
    resume = ["resume", "run", "--no-check", "--set", "stop.env_steps=256", "--set"]
    with pytest.raises(InputError, match="replay holds steps with action masks"):
        in_process(*resume, "env.masks=False")
    in_process(*resume, "env.masks=True")
    assert library.load_policy("run").env_steps >= 256


def test_a_mask_in_the_observation_cannot_be_turned_off():
    with pytest.raises(InputError, match=r"Leave out env\.masks"):
        make_run_envs(configured(KUHN, env=dict(masks=False)), 1)


@pytest.mark.parametrize(
    ("space", "value", "kept"),
    [
        ("bytes", 0.9, None),
        ("bytes", 300, None),
        ("bytes", -1, None),
        ("bytes", 7.0, 7),
        ("image", 0.9, None),
        ("image", 200.5, 200),
        ("number", 1.5, None),
        ("number", 2.0, 2),
    ],
)
def test_a_tensor_is_cast_only_if_its_values_survive(space, value, kept):
    config = configured(TENSOR_PPO, env=env("TensorValues", space=space, value=value))
    source, _ = device_source(config)
    if kept is None:
        with pytest.raises(InputError, match="cannot hold"):
            source.take()
    else:
        assert source.take()[0].observations.every()["observation"].unique().tolist() == [kept]


def test_shared_memory_does_not_hide_that_fractions_became_bytes():
    make_run_envs(configured(PPO, env=env("bytes_in_subprocesses", value=1.0)), 1).close()
    with pytest.raises(InputError, match=r"0\.5, which the type uint8 of its space cannot hold"):
        make_run_envs(configured(PPO, env=env("bytes_in_subprocesses", value=0.5)), 1)


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_a_tensor_env_that_does_not_reset_itself_is_refused(flag):
    config = configured(TENSOR_PPO, env=env("TensorGate", masked=[], forgets=flag))
    source, _ = device_source(config)
    source.take()
    with pytest.raises(InputError, match=f"does not reset itself: once `{flag}`"):
        source.take()
    envs = make_run_envs(config, 32)
    envs.reset([0])
    with pytest.raises(InputError, match="does not reset itself"):
        [envs.step(np.zeros(32, int)) for _ in range(16)]


def test_a_vector_env_that_resets_a_step_late_is_no_tensor_env():
    with pytest.raises(InputError, match="autoreset_mode is NEXT_STEP"):
        make_run_envs(configured(TENSOR_PPO, env=env("gates_in_tensors")), 2)


def test_episodes_of_one_step_are_no_sign_of_a_missing_reset():
    always, never, often = np.ones(500, bool), np.zeros(500, bool), np.arange(500) % 100 > 0
    learns_to_quit = (np.arange(500) > 8) | (np.arange(500) == 4)
    for envs in [always], [always, never], [often], [learns_to_quit]:
        terminated = np.stack(envs, 1)
        watch = ResetWatch(len(envs), torch.device("cpu"))
        for flags in np.split(np.stack([terminated, terminated & False]), 100, 1):
            watch.add(torch.from_numpy(flags))


@pytest.mark.parametrize(
    ("name", "base", "keys", "hidden"),
    [
        ("TensorGroups", TENSOR_PPO, ["actor", "critic"], ["critic"]),
        ("TensorGroups", TENSOR_PPO, ["policy", "teacher", "critic_obs"], ["teacher", "critic_obs"]),
        ("Groups", PPO, ["state", "privileged_state"], ["privileged_state"]),
        ("Groups", PPO, ["obs", "states"], ["states"]),
        ("Groups", DQN, ["obs", "privilegedObs"], ["privilegedObs"]),
        ("Groups", PPO, ["critical_path", "teacher_position", "states"], []),
    ],
)
def test_the_actor_reads_privileged_groups_only_if_asked(name, base, keys, hidden):
    for asked in [], hidden:
        config = configured(base, env=env(name, keys=keys), model=dict(actor_sees=asked))
        algorithm = make_algorithm(config, make_run_envs(config, 1).spec)
        inputs = {key: torch.ones(1, 1, requires_grad=True) for key in keys}
        outputs, _ = algorithm.outputs({f"observation.{key}": one for key, one in inputs.items()}, None)
        outputs.sum().backward()
        assert [key for key, one in inputs.items() if one.grad is None] == ([] if asked else hidden)


@pytest.mark.parametrize(
    ("base", "section", "model", "message"),
    [
        (PPO, env("Groups", keys=["critic"]), {}, "nothing to see.*model.actor_sees"),
        (PPO, env("Groups", keys=["a", "critic"]), dict(actor_sees=["critc"]), "has only: a, critic"),
        (PPO, env("Groups", keys=["a", "b"]), dict(actor_sees=["b"], critic_only=["b"]), "both name 'b'"),
        (ALGORITHMS["mappo"], env("PairGroups", keys=["critic"]), {}, "nothing to see"),
    ],
)
def test_unclear_privileges_are_refused(base, section, model, message):
    with pytest.raises(InputError, match=message):
        make_run_envs(configured(base, env=section, model=model), 1)


def test_a_run_from_before_model_actor_sees_keeps_its_actors_inputs():
    section = env("Groups", keys=["obs", "critic", "teacher"])
    model = dict(critic_only=["teacher"])
    serial(PPO, env=section, model=model | dict(actor_sees=["critic"]), stop=dict(updates=1))
    stored = json.loads(Path("run/config.json").read_text())
    del stored["model"]["actor_sees"]
    Path("run/config.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"model\.actor_sees: \['critic'\] -> \[\]"):
        serial(PPO, env=section, model=model, stop=dict(updates=8))
    in_process("resume", "run", "--set", "stop.updates=8", "--no-check")
    assert library.load_policy("run")._actor.algorithm.actor_spec.input_keys == ["obs", "critic"]
