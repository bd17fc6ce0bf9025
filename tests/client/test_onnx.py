"""Exported .onnx files act as the policy does, in onnxruntime."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import hpcrl as library
from builders import collector_for
from harness import ALGORITHMS, PPO, TENSOR_PPO, configured, in_process, serial, toy
from hpcrl import InputError
from hpcrl.envs import Spec
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.results import standalone
from hpcrl.rollout.actors import Acting
from hpcrl.spaces import trees

pytestmark = pytest.mark.slow


def session_of(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def test_the_command_writes_one_file_for_a_control_loop():
    serial(TENSOR_PPO, model=dict(recurrent=True, hidden=[8], activation="elu"), stop=dict(env_steps=1024))
    in_process("export", "run", "-o", "out/policy.onnx")
    assert list(Path("out").iterdir()) == [Path("out/policy.onnx")]
    assert b".py" not in Path("out/policy.onnx").read_bytes()
    session, policy = session_of("out/policy.onnx"), library.load_policy("run")
    assert {value.name: value.shape for value in (*session.get_inputs(), *session.get_outputs())} == {
        "observation.policy": ["batch", 1],
        "state": ["batch", 16],
        "action": ["batch", 1],
        "next_state": ["batch", 16],
    }
    state = np.zeros((1, 16), np.float32)
    for cue in np.float32([[0.5], [-0.9], [0.5]]):
        action, state = session.run(None, {"observation.policy": cue[None], "state": state})
        assert action[0] == pytest.approx(policy({"policy": cue, "critic": cue.repeat(3)}), abs=1e-5)


CASES = {
    "sac": (ALGORITHMS["sac"], dict(model=dict(activation="gelu"))),
    "rainbow": (ALGORITHMS["rainbow with hindsight"], dict(model=dict(activation="silu"))),
    "a tree": (PPO, dict(env=toy("Mixed"))),
    "images": (PPO, dict(env=dict(id="PongNoFrameskip-v4"))),
    "a recurrent team": (
        ALGORITHMS["mappo"],
        dict(model=dict(recurrent=True), env=dict(kwargs=dict(steers=True))),
    ),
}


@pytest.mark.parametrize(("base", "sections"), CASES.values(), ids=CASES)
def test_each_kind_of_policy_acts_the_same_in_its_env(base, sections):
    config = configured(base, collector=dict(envs=3), **sections)
    envs = collector_for(config).envs
    algorithm, rng = make_algorithm(config, envs.spec), np.random.default_rng(0)
    standalone.export_policy(algorithm, Path("policy.onnx"))
    session, actor = session_of("policy.onnx"), NetworkActor(algorithm, greedy=True)
    observation, state = envs.reset([0, 1, 2]), np.zeros((3, actor.state_size), np.float32)
    for _ in range(3):
        given = observation | {"state": state}
        results = session.run(None, {value.name: given[value.name] for value in session.get_inputs()})
        found = dict(zip((value.name for value in session.get_outputs()), results, strict=True))
        decision, state = actor.act(observation, state, Acting(rng))
        action = envs.spec.actions.for_env(decision["action"])
        for part in envs.spec.actions.parts:
            expected = trees.pick(action, part.path)
            np.testing.assert_allclose(found[trees.name_of("action", part.path)], expected, atol=1e-5)
        np.testing.assert_allclose(found.get("next_state", state), state, atol=1e-5)
        observation = envs.step(decision["action"]).observation


def linear_policy():
    """Each action is (observation - 1) / 2, before it is scaled to the env's range and clipped."""
    box = spaces.Box(np.float32([10, -np.inf, 0]), np.float32([14, np.inf, np.inf]))
    algorithm = make_algorithm(configured(PPO, model=dict(hidden=[])), Spec.of(spaces.Box(-9, 9, (1,)), box))
    torch.nn.init.ones_(algorithm.model.policy_head[0].weight)
    algorithm.model.encoder.normalizer.mean.fill_(1)
    algorithm.model.encoder.normalizer.std.fill_(2)
    return algorithm


def test_the_file_normalises_scales_and_clips():
    standalone.export_policy(linear_policy(), Path("policy.onnx"))
    (action,) = session_of("policy.onnx").run(None, {"observation": np.float32([[2], [-5], [101]])})
    assert action.tolist() == [[13, 0.5, 0.5], [10, -3, 0], [14, 10, 10]]


def test_a_file_that_acts_otherwise_is_not_written():
    algorithm = linear_policy()
    algorithm.model.policy_head.register_forward_hook(
        lambda _module, _inputs, outputs: outputs + 0.01 * torch.compiler.is_compiling()
    )
    with pytest.raises(InputError, match="differ from torch's"):
        standalone.export_policy(algorithm, Path("out/policy.onnx"))
    assert not any(Path("out").iterdir())


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"needs onnxscript.*\[onnx\]"):
        standalone.export_policy(linear_policy(), Path("policy.onnx"))
