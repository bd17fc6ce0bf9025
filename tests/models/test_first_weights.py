import pytest
import torch
from gymnasium.spaces import Box

from hpcrl.algos import ActorCritic, ModelConfig
from hpcrl.spaces.spec import Spec


@pytest.mark.parametrize(("start", "length"), [("orthogonal", 0.01), ("torch", 3**-0.5)])
def test_the_size_of_a_policys_last_layer(start, length):
    torch.manual_seed(0)
    spec = Spec.of(Box(-1, 1, (5,)), Box(-1, 1, (1,)))
    model = ActorCritic(spec, ModelConfig(hidden=[256], initial_weights=start))
    assert model.policy_head[-1].weight.norm().item() == pytest.approx(length, rel=0.1)
