"""A rank that steps its own envs acts through one compiled graph, and explores as it does eagerly."""

import contextlib

import numpy as np
import pytest
import torch
from gymnasium import spaces

from builders import device_source
from harness import ALGORITHMS, configured, needs_gpu
from hpcrl.algos.dqn import DQN
from hpcrl.algos.iql import IQL
from hpcrl.algos.sac import SAC
from hpcrl.algos.td3 import TD3
from hpcrl.comm.messages import Settings, Weights
from hpcrl.config.validation import resolved
from hpcrl.learning.compiler import Compiler
from toy_tensors import Clocks

ENVS = 512


class Masked(Clocks):
    """The last of its three actions is forbidden."""

    def action_masks(self):
        return (torch.arange(3, device=self.device) < 2).expand(self.num_envs, 3)


class Steered(Clocks):
    single_action_space = spaces.Box(-1, 1, (2,))


@contextlib.contextmanager
def compiled_source(name, env, /, device="cpu", **algo):
    """Gives a function that returns an iteration's unrolls at an env step count, and the algorithm."""
    base = ALGORITHMS[name]
    sizes = dict(batch_steps=4 * ENVS) if name == "a2c" else dict(publish_every_steps=4 * ENVS)
    sections = dict(env=dict(id=None, factory=env), learner=dict(envs=ENVS))
    config = resolved(configured(base, algo=dict(unroll_steps=4) | sizes | algo, **sections))
    compiler = Compiler(torch.device(device), list)
    source, algorithm = device_source(config, device, compiler)

    def take(env_steps):
        source.request(Weights(0, b"", 0, Settings()), env_steps)
        return source.take()[0]

    torch.manual_seed(0)
    compiler.start(pytest.fail)
    torch._dynamo.config.suppress_errors = False  # `stop` restores it
    try:
        yield take, algorithm
    finally:
        compiler.stop()


def test_sampled_actions_have_their_recorded_chances(only_traced):
    with compiled_source("a2c", Masked) as (take, algorithm):
        algorithm.model.policy_head[-1].bias.data = torch.tensor([1.0, 4.0, 9.0]).log()
        steps = [take(env_steps) for env_steps in (0, 100, 200)][-1].steps
    assert steps["action"].max() == 1
    assert steps["action"].float().mean() == pytest.approx(0.8, abs=0.03)
    torch.testing.assert_close(steps["log_prob"].exp(), 0.2 + 0.6 * steps["action"], atol=0.01, rtol=0)
    assert (steps["action"][:, 1] != steps["action"][:, 2]).any(), "each step needs new noise"
    assert only_traced.refusals == [None]


@pytest.mark.parametrize("name", ["dqn", "r2d2"])
def test_epsilon_falls_without_another_graph(name, only_traced):
    epsilon = dict(start=1.0, end=0.0, steps=1000)
    with compiled_source(name, Masked, epsilon=epsilon) as (take, algorithm):
        algorithm.model.head[-1].bias.data = torch.tensor([0.0, 100.0, 200.0])
        newest = [take(env_steps).steps["action"][:, -4:] for env_steps in (0, 500, 1000)]
    assert [action.float().mean() for action in newest] == pytest.approx([0.5, 0.75, 1.0], abs=0.04)
    assert only_traced.refusals == [None]


def warm_up_and_then_policy(name, device):
    with compiled_source(name, Steered, device, warmup_steps=250) as (take, algorithm):
        algorithm.model.actor.head[-1].weight.data.zero_()
        algorithm.model.actor.head[-1].bias.data[:2] = 10
        actions = [take(env_steps).steps["action"] for env_steps in range(0, 600, 100)]
    assert (actions[2].mean().item(), actions[2].std().item()) == pytest.approx((0, 3**-0.5), abs=0.04)
    assert actions[-1].mean() > 0.9


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_warm_up_ends_in_compiled_code(name, only_traced):
    warm_up_and_then_policy(name, "cpu")
    assert only_traced.refusals == [None] * 3  # at the first step count, and at any before and after the end


class Gentle:
    def random_actions(self, observation, rng):
        actions = super().random_actions(observation, rng)
        return np.ones_like(actions) if self.spec.actions.is_discrete else actions / 10


GENTLE = {
    kind.__name__.lower(): type(f"Gentle{kind.__name__}", (Gentle, kind), {"__module__": __name__})
    for kind in (SAC, TD3, IQL, DQN)
}
globals().update({kind.__name__: kind for kind in GENTLE.values()})


@pytest.mark.parametrize("name", ["sac", "td3", "iql"])
def test_a_subclass_warms_up_with_its_own_random_actions(name, only_traced):
    with compiled_source(name, Steered, name=GENTLE[name], warmup_steps=250) as (take, _):
        action = take(0).steps["action"]
    assert action.std(0).flatten().tolist() == pytest.approx([0.1 / 3**0.5] * action[0].numel(), rel=0.1)
    assert (action[:, 2] != action[:, 3]).all()


def test_epsilon_takes_a_subclasses_own_random_actions(only_traced):
    with compiled_source("dqn", Masked, name=GENTLE["dqn"]) as (take, _):
        assert take(0).steps["action"].unique().tolist() == [1]


@needs_gpu
def test_acting_is_captured_on_a_gpu():
    from torch._dynamo.utils import counters

    counters.clear()
    warm_up_and_then_policy("sac", "cuda")
    assert not counters["inductor"]["cudagraph_skips"]
