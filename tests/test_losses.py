"""Against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from torch import tensor

from hpcrl.algos.losses import clipped_surrogate, generalized_advantages, huber, q_learning_error
from hpcrl.algos.optimizer import Optimizer
from hpcrl.comm.collective import Collective
from hpcrl.config.algos import EpsilonConfig
from hpcrl.models.distributions import Categorical, Gaussian
from hpcrl.models.networks import WideLinear


@pytest.mark.parametrize(
    ("terminated", "cut", "expected"),
    [
        # The one-step errors are 1 + 2/2 - 1 = 1, then 2 + 6/2 - 2 = 3, then 3 + 8/2 - 4 = 3.
        (False, False, [1 + 3.75 / 4, 3 + 3 / 4, 3]),
        (False, True, [1 + 3 / 4, 3, 3]),  # a time limit bootstraps, but carries nothing over
        (True, False, [1, 0, 3]),  # termination does neither
    ],
)
def test_advantages(terminated, cut, expected):
    advantage = generalized_advantages(
        reward=np.array([[1.0, 2, 3]]),
        value=np.array([[1.0, 2, 4]]),
        next_value=np.array([[2.0, 6, 8]]),
        terminated=np.array([[False, terminated, False]]),
        cut=np.array([[False, cut, True]]),
        discount=0.5,
        trace_decay=0.5,
    )
    assert advantage[0].tolist() == expected


def test_the_surrogate_clips_only_where_that_is_pessimistic():
    log_prob = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = clipped_surrogate(
        log_prob=log_prob, acting_log_prob=torch.zeros(4), advantage=tensor([2.0, -2, 2, -2]), clip=0.2
    )
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.4, 3, -1, 1.6])
    assert log_prob.grad.tolist() == pytest.approx([0, 3, -1, 0])


@pytest.mark.parametrize(
    ("selector", "expected"), [([[0.0, 1]], 1 + 4 / 2 - 2), ([[10.0, 4]], 1 + 10 / 2 - 2)]
)
def test_td_error_values_the_action_that_the_selector_picks(selector, expected):
    error = q_learning_error(
        q=tensor([[7.0, 2]]),
        action=tensor([1]),
        reward=tensor([1.0]),
        discount=tensor([0.5]),
        next_q=tensor([[10.0, 4]]),
        next_selector=tensor(selector),
    )
    assert error.tolist() == [expected]


def test_huber():
    assert huber(tensor([0.5, -3.0])).tolist() == [0.125, 2.5]


def test_epsilon_schedules():
    linear = EpsilonConfig(start=1.0, end=0.2, steps=100)
    assert [linear.at(steps) for steps in (0, 50, 500)] == pytest.approx([1, 0.6, 0.2])
    assert EpsilonConfig(schedule="exponential", end=0.0, steps=100).at(100) == pytest.approx(1 / math.e)


def test_categorical_samples_and_scores_alike():
    logits = np.log(np.tile(np.float32([1, 3]), (4000, 1)))
    action, acting = Categorical().sample(logits, np.random.default_rng(0))
    log_prob, entropy = Categorical()(tensor(logits), tensor(action))
    assert action.mean() == pytest.approx(0.75, abs=0.02)
    assert np.exp(acting) == pytest.approx(np.where(action, 0.75, 0.25))
    assert log_prob.numpy() == pytest.approx(acting)
    assert entropy[0].item() == pytest.approx(0.5623, abs=1e-4)


def test_gaussian_samples_and_scores_as_torch_does():
    mean, gaussian = np.ones((5, 2), np.float32), Gaussian(2).requires_grad_(False)
    action, acting = gaussian.sample(mean, np.random.default_rng(0))
    log_prob, entropy = gaussian(tensor(mean), tensor(action))
    reference = torch.distributions.Normal(tensor(mean), math.exp(-0.5))
    torch.testing.assert_close(log_prob, reference.log_prob(tensor(action)).sum(1))
    torch.testing.assert_close(entropy, reference.entropy().sum(1))
    torch.testing.assert_close(tensor(acting), log_prob)


def test_the_flat_optimiser_steps_as_torchs_adam_does():
    ours, theirs = (torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    flat = Optimizer(ours.parameters(), Collective(), max_grad_norm=0.5, epsilon=1e-5)
    adam = torch.optim.Adam(theirs.parameters(), lr=0.01, eps=1e-5)
    for images in torch.randn(5, 4, 2, 3, 3, generator=torch.Generator().manual_seed(0)):
        flat.step(ours(images).square().mean(), 4, 0.01)
        adam.zero_grad()
        theirs(images).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_wide_layer_computes_what_a_plain_one_does():
    wide, features = WideLinear(300, 200), torch.randn(5, 300, requires_grad=True)
    results = wide(features), torch.nn.Linear.forward(wide, features)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [features, *wide.parameters()]) for y in results)
    )
