"""Each faster form of a computation gives what the plain one does."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from builders import collected, collector_for
from harness import ALGORITHMS, PPO, configured
from hpcrl.algos import Critics, ModelConfig, Spec, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.learning.factory import make_algorithm
from hpcrl.models import ActorCritic
from hpcrl.models.layers import Linear, Tanh
from hpcrl.models.numpy_policy import with_numpy_policy

BOX = spaces.Box(-1, 1, (3,))


def assert_same_with_gradients(ours, theirs, inputs):
    weights = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad((one * weights).sum(), inputs) for one in (ours, theirs))
    )


def test_tanh_of_a_large_batch():
    values = torch.linspace(-60, 60, 1 << 17, requires_grad=True)
    assert_same_with_gradients(Tanh()(values), values.tanh(), [values])


@pytest.mark.parametrize(("rows", "inputs"), [(256, 3), (2048, 3), (2048, 40), (2049, 40)])
def test_a_linear_layer_on_a_large_batch(rows, inputs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    layer, values = Linear(inputs, 40), torch.randn(rows, inputs, requires_grad=True)
    plain = torch.nn.functional.linear(values, layer.weight, layer.bias)
    assert_same_with_gradients(layer(values) / 64, plain / 64, [values, *layer.parameters()])


@pytest.mark.parametrize("hidden", [[], [8, 4], [40]])
def test_critics_as_one_product(hidden):
    critics = Critics(Spec.of(BOX, BOX), ModelConfig(hidden=hidden), 2, hidden)
    observation, action = torch.randn(2, 5, 3)
    singly = torch.stack([one(torch.cat([observation, action], 1))[:, 0] for one in critics.each])
    assert_same_with_gradients(critics({"observation": observation}, action), singly, [*critics.parameters()])


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_the_numpy_policy_follows_new_weights_and_statistics(activation):
    spec, config = Spec.of(spaces.Dict(a=BOX, b=BOX), spaces.Discrete(4)), ModelConfig(activation=activation)
    acting, learning = (ActorCritic(spec, config, normalize_observations=True) for _ in range(2))
    with_numpy_policy(acting)
    learning.observe({name: 2 + torch.rand(9, 3) for name in spec.fields}, lambda sums: sums)
    acting.load_state_dict(learning.state_dict())
    observation = {name: 3 * torch.randn(5, 3) for name in spec.fields}
    with torch.no_grad():
        ours = acting.policy(observation)[0]
    torch.testing.assert_close(ours, learning.policy(observation)[0])
    assert not ours.untyped_storage().resizable()  # as it is a NumPy array's


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.policy_head.append(torch.nn.Softplus()),
        lambda model: setattr(model, "policy_head", torch.nn.Linear(64, 4)),
        lambda model: setattr(model.policy_head[0].bias, "data", torch.ones(4)),
        lambda model: model.actor.register_forward_hook(lambda _, __, result: (2 * result[0], None)),
    ],
)
@torch.no_grad()
def test_the_numpy_policy_notices_changes_to_the_network(change):
    model = ActorCritic(Spec.of(BOX, spaces.Discrete(4)), ModelConfig())
    with_numpy_policy(model)
    observation = {"observation": torch.randn(5, 3)}
    before = model.policy(observation)[0]
    change(model)
    after = model.policy(observation)[0]
    torch.testing.assert_close(after, ActorCritic.policy(model, observation)[0])
    assert not torch.equal(before, after)


def prepared(config):
    algorithm = make_algorithm(config, collector_for(config).envs.spec)
    trainer = Trainer(config, Collective(), torch.device("cpu"))
    trainer.prepare(algorithm)
    return algorithm, trainer


def test_batches_that_are_read_together_are_each_a_draw_from_the_whole_replay():
    config = configured(ALGORITHMS["sac"], algo=dict(steps_per_update=8))
    algorithm, trainer = prepared(config)
    algorithm.replay.add(collected(config, 32))
    trainer.env_steps, trainer.new_steps = 1024, 64
    batches = [(draw.place, trainer.read(draw)) for draw in trainer.draws()]
    assert len(batches) == 8
    assert len({batch.action.untyped_storage().data_ptr() for _, batch in batches}) == 2  # one, then the rest
    for place, batch in batches:
        assert (place // 16).tolist() == list(range(16))  # a step from each sixteenth of the replay
        assert np.array_equal(batch.action, algorithm.replay.transitions(place, 1, 1.0).action)


@pytest.mark.parametrize("recurrent", [False, True])
def test_ppo_runs_no_pass_larger_than_a_minibatch_and_gets_the_same_targets(recurrent):
    found = []
    for size in 512, 32:
        config = configured(
            PPO, algo=dict(batch_steps=512, minibatch_size=size), model=dict(recurrent=recurrent)
        )
        torch.manual_seed(0)
        (algorithm, trainer), passes = prepared(config), []
        algorithm.model.register_forward_hook(
            lambda _, __, result, seen=passes: seen.append(len(result.value))
        )
        batches = list(algorithm.minibatches(collected(config, 32), trainer))[: 512 // size]
        assert 0 < max(passes) <= size * 17 / 16  # a recurrent pass includes the last observations
        found.append(torch.cat([batch.targets["advantage"] for batch in batches]).sort().values)
    torch.testing.assert_close(*found)
