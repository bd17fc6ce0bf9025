"""C51 fails if the task's returns do not fit its atoms, and only then."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import collected, learner_for
from harness import DQN, configured
from hpcrl.algos import dqn
from hpcrl.algos.return_range import proven_returns
from hpcrl.core.errors import RunError


class Wage(gymnasium.Env):
    """It pays the same at every step, and terminates after `length` of them."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, pay, length=None):
        self.pay, self.length = pay, length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(1, np.float32), self.pay, self.time == self.length, False, {}


def c51(pay, length=None, **algo):
    env = dict(id=None, factory=Wage, kwargs=dict(pay=pay, length=length))
    return configured(DQN, env=env, model=dict(hidden=[]), algo=dict(distribution="categorical") | algo)


def train(config, iterations=2):
    algorithm, trainer = learner_for(config)
    unrolls = collected(config, 4)
    for _ in range(iterations):
        list(trainer.iterate(algorithm, unrolls))
    return trainer.updates


@pytest.mark.parametrize(
    ("pay", "length", "algo", "text"),
    [
        (100.0, 1, {}, r"100 or more, above algo.max_value \(10\)"),
        (-2.0, None, {}, r"or less, below algo.min_value \(-10\)"),
        (1.0, 1, dict(reward_weights=[30]), "30 or more"),
        (0.0, 1, dict(min_value=5), r"0 or less, below algo.min_value \(5\)"),
    ],
)
def test_returns_outside_the_range_fail_the_first_iteration(pay, length, algo, text):
    with pytest.raises(RunError, match=text):
        train(c51(pay, length, **algo), iterations=1)
    assert train(c51(pay, length, clip_returns=True, **algo)) == 4


def test_small_rewards_that_add_up_fail_once_the_values_reach_the_edge(monkeypatch):
    monkeypatch.setattr(dqn, "SETTLING_UPDATES", 128)
    algo = dict(atoms=5, min_value=0, learning_rate=0.2, target_every_updates=1, steps_per_update=1)
    with pytest.raises(RunError, match=r"outside algo.min_value \(0\) to algo.max_value \(1\)"):
        train(c51(0.05, max_value=1, **algo), iterations=3)  # which are worth 5
    assert train(c51(0.05, max_value=5, **algo), iterations=3) == 128


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(-5, 5), st.sampled_from("..te")), min_size=1, max_size=12))
def test_the_proven_returns_are_those_of_a_plain_sum(steps):
    def total(start, after):
        reward, end = steps[start]
        is_cut = end == "t" or start + 1 == len(steps)
        return reward + 0.9 * (0 if end == "e" else after if is_cut else total(start + 1, after))

    reward, ends = (np.array([column]) for column in zip(*steps, strict=True))
    algo = c51(0, discount=0.9, min_value=-3).algo
    reward, terminated, truncated = map(torch.tensor, (reward.astype(float), ends == "e", ends == "t"))
    found = proven_returns(reward=reward, terminated=terminated, truncated=truncated, config=algo)
    starts = range(len(steps))
    assert found == pytest.approx((min(total(t, 10) for t in starts), max(total(t, -3) for t in starts)))
