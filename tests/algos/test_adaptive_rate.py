"""PPO's settings for robots: the rate that follows the KL, clipping, activations and the first deviation."""

import importlib
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from fake_gpu import META, FakeGpu
from gymnasium import spaces
from torch.distributions import Categorical, Normal, kl_divergence

import hpcrl as library
from builders import as_tensors, collected, collector_for, learner_for, packed_from
from harness import ALGORITHMS, PPO, ROOT, configured, serial
from hpcrl import InputError
from hpcrl.algos import Trainer
from hpcrl.algos.adaptive_rate import AdaptiveRate
from hpcrl.algos.losses import clipped_value_error
from hpcrl.checks.actions import first_spread
from hpcrl.comm.collective import Collective
from hpcrl.envs import Actions, Spec
from hpcrl.learning.factory import make_algorithm
from hpcrl.models.distributions import Distribution
from hpcrl.models.numpy_policy import with_numpy_policy
from hpcrl.platforms.mpi_library import mpiexec

PENDULUM = PPO | dict(env=dict(id="Pendulum-v1"))
ROBOT = dict(desired_kl=0.01, value_clip=0.2, clip_critic_apart=True)


def rates(adaptive, *divergences):
    return [adaptive.follow(torch.tensor(kl)).item() for kl in divergences]


def test_the_rate_moves_by_half_outside_its_band_and_within_its_limits():
    adaptive = AdaptiveRate(0.01)
    adaptive.begin_iteration(6e-3)
    found = rates(adaptive, 1e-9, 0.004, 0.004, 0.006, 0.019, 0.021)
    assert found == pytest.approx([6e-3, 9e-3, 1e-2, 1e-2, 1e-2, 1e-2 / 1.5])
    adaptive.begin_iteration(6e-3)
    assert rates(adaptive, 0.0, 1.0) == pytest.approx([1e-2 / 1.5, 1e-2 / 2.25])
    adaptive.begin_iteration(1.8e-5)  # a callback has set it
    assert rates(adaptive, 0.0, 1.0, 1.0) == pytest.approx([1.8e-5, 1.2e-5, 1e-5])


@pytest.mark.parametrize(("start", "kl", "expected"), [(1e-6, 1, 1e-6), (1e-6, 0, 1.5e-6), (0.1, 0, 0.1)])
def test_a_rate_beyond_the_limits_never_moves_the_wrong_way(start, kl, expected):
    adaptive = AdaptiveRate(0.01)
    adaptive.begin_iteration(start)
    assert rates(adaptive, 0.0, float(kl)) == pytest.approx([start, expected])


def test_the_divergence_is_exact_and_each_side_has_its_own_deviations():
    distribution = Distribution(Actions.of(spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))])), 1.0)
    before = distribution.snapshot(torch.tensor([[0.0, 0.0, 0.0]]))
    distribution.set_std(2.0)
    found = distribution.divergence_since(before, torch.tensor([[0.0, math.log(3), 1.0]]))
    choice = 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    assert found.item() == pytest.approx(choice + math.log(2) + (1 + 1) / (2 * 4) - 0.5)


def test_a_value_gains_nothing_beyond_the_clip():
    value = torch.tensor([1.1, 1.5, 0.5], requires_grad=True)
    errors = clipped_value_error(value=value, first_value=torch.ones(3), target=torch.full((3,), 2), clip=0.2)
    assert errors.tolist() == pytest.approx([0.81, 0.64, 2.25])
    assert torch.autograd.grad(errors.sum(), value)[0].tolist() == pytest.approx([-1.8, 0, -3])


def test_ppo_clips_the_values_that_its_critic_predicts():
    losses = {}
    for clip in None, 1e-6, 100.0:
        config = configured(PENDULUM, algo=dict(value_clip=clip, minibatch_size=128, epochs=4))
        algorithm, trainer = learner_for(config)
        losses[clip] = [step["value_loss"].item() for step in algorithm.learn(collected(config, 8), trainer)]
    assert losses[1e-6][0] == pytest.approx(losses[None][0])
    assert losses[None][3] < losses[None][0] - 0.01
    assert losses[1e-6][3] >= losses[1e-6][0] - 1e-5
    assert losses[100.0] == pytest.approx(losses[None], rel=1e-4)


@pytest.mark.parametrize("base", [PPO, PENDULUM], ids=["discrete", "continuous"])
def test_each_step_takes_the_rate_that_the_divergence_before_it_gives(base):
    algo = dict(desired_kl=1e-9, minibatch_size=128, epochs=3, normalize_observations=False)
    config = configured(base, algo=algo)
    (algorithm, trainer), unrolls = learner_for(config), collected(config, 8)
    model = algorithm.model

    def policy():
        outputs = model.policy(unrolls.observations.every())[0].detach().double()
        if base is PPO:
            return Categorical(logits=outputs)
        return Normal(outputs, model.distribution.log_std.detach().double().exp())

    acting, updates = policy(), algorithm.learn(unrolls, trainer)
    first = next(updates)
    expected = kl_divergence(acting, policy()).mean().item()
    second, third = updates
    assert second["kl"].item() == pytest.approx(expected, rel=0.01)
    found = [step["learning_rate"].item() for step in (first, second, third)]
    assert found == pytest.approx([1e-3, 1e-3 / 1.5, 1e-3 / 2.25])

    config = configured(base, algo=algo | dict(desired_kl=None))
    twin, twins_trainer = learner_for(config)
    for batch, rate in zip(twin.minibatches(unrolls, twins_trainer), found, strict=True):
        twin.update(batch, twins_trainer, rate, 0.2, 0.0, False)
    torch.testing.assert_close(twin.model.state_dict(), model.state_dict())


def test_the_rate_is_resumed_unless_the_config_gives_a_new_one():
    def next_rate(**algo):
        twin, twins_trainer = learner_for(configured(PPO, algo=dict(desired_kl=10.0, **algo)))
        assert not twins_trainer.load(trainer.state())
        return next(twin.learn(unrolls, twins_trainer))["learning_rate"].item()

    config = configured(PPO, algo=dict(desired_kl=10.0))
    (algorithm, trainer), unrolls = learner_for(config), collected(config, 8)
    assert len(list(trainer.iterate(algorithm, unrolls))) == 4
    logged = trainer.metrics.take(4).means()["learning_rate"]
    assert logged == pytest.approx(1e-3 * (1 + 1.5 + 2.25 + 3.375) / 4)
    assert next_rate() == pytest.approx(3.375e-3)
    assert next_rate(learning_rate=2e-4) == pytest.approx(2e-4)


@pytest.mark.parametrize(
    "algo", [dict(learning_rate_schedule="linear"), dict(learning_rate=dict(start=1e-3, end=0, steps=99))]
)
def test_a_second_rule_for_the_rate_is_refused(algo):
    with pytest.raises(InputError, match="cannot follow a schedule too"):
        configured(PPO, algo=algo | ROBOT, stop=dict(env_steps=99))


class FakeGpuWithRates(FakeGpu):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._fused_adam_.tensor_lr:  # which CUDA has, but not the meta device
            assert kwargs["lr"].is_meta
            operation, kwargs = torch.ops.aten._fused_adam_.default, kwargs | {"lr": 1.0}
        return super().__torch_dispatch__(operation, types, args, kwargs)


@pytest.mark.parametrize("base", [PENDULUM, ALGORITHMS["mappo"]])
def test_the_updates_never_wait_for_a_gpu(base, monkeypatch):
    importlib.import_module("torch._dynamo")  # which must learn of torch's own function, for later tests
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)  # it knows no meta device
    config = configured(base, algo=ROBOT)
    spec, unrolls = collector_for(config).envs.spec, packed_from(config, 8)
    with FakeGpuWithRates() as gpu:
        algorithm, trainer = make_algorithm(config, spec), Trainer(config, Collective(), META)
        trainer.prepare(algorithm)
        updates = algorithm.learn(as_tensors(unrolls, META), trainer)
        next(updates)
        gpu.waits.clear()
        assert [step["learning_rate"].is_meta for step in updates] == [True] * 3
    assert gpu.waits == []


@pytest.mark.slow
def test_the_update_is_one_graph_and_equals_the_eager_one():
    def detached(update, *inputs):
        return {name: value.detach() for name, value in update(*inputs).items()}

    config = configured(PENDULUM, algo=ROBOT | dict(desired_kl=1e-5), model=dict(activation="elu"))
    unrolls, states = collected(config, 8), []
    for is_traced in False, True:
        algorithm, trainer = learner_for(config)
        if is_traced:
            trainer.compiled = torch.compile(detached, backend="aot_eager", fullgraph=True)
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            list(algorithm.learn(unrolls, trainer))
        states.append(algorithm.model.state_dict() | algorithm.adaptive_rate.state_dict())
    torch._dynamo.reset()
    torch.testing.assert_close(*states)
    assert states[1]["rate"] < 1e-3


@pytest.mark.slow
def test_two_ranks_follow_the_rate_of_one():
    command = [*mpiexec(2), sys.executable, "-m", "mpi4py", ROOT / "tests/algos/sharded_rate.py"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert done.stdout.count("equal") == 2, done.stderr


def test_a_large_gradient_of_the_critic_does_not_shrink_that_of_the_policy():
    trainer = Trainer(configured(PPO, algo=dict(max_grad_norm=1.0)), Collective(), torch.device("cpu"))
    policy, critic = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    optimizer = trainer.make_optimizer("adam", [policy, critic])
    optimizer.clip_apart([critic])
    norm = optimizer.step(policy @ torch.tensor([0.3, 0.4]) + critic @ torch.tensor([30.0, 40.0]), 1, 0.1)
    assert optimizer.gradient.flat.tolist() == pytest.approx([0.3, 0.4, 0.6, 0.8])
    assert norm.item() == pytest.approx(math.hypot(0.5, 50))


def test_adams_first_step_has_the_given_epsilon():
    config = configured(PENDULUM, algo=dict(optimizer_epsilon=0.5))
    algorithm, trainer = learner_for(config)
    next(algorithm.learn(collected(config, 8), trainer))
    gradient = algorithm.optimizer.gradient.flat[-1].item()  # of the log deviation
    moved = algorithm.model.distribution.log_std.item() + 0.5
    assert moved == pytest.approx(-1e-3 * gradient / (abs(gradient) + 0.5), rel=0.02)


def test_ppo_clips_its_critic_apart():
    config = configured(PENDULUM, algo=dict(clip_critic_apart=True, max_grad_norm=1e-3))
    algorithm, trainer = learner_for(config)
    next(algorithm.learn(collected(config, 8), trainer))
    squares = {True: 0.0, False: 0.0}
    names = [name for name, _ in algorithm.model.named_parameters()]
    for name, part in zip(names, algorithm.optimizer.gradient.parts, strict=True):
        squares[name.split(".")[0] in ("critic", "value_head")] += part.square().sum().item()
    assert squares == pytest.approx({True: 1e-6, False: 1e-6}, rel=1e-3)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("elu", [-0.632121, 2]), ("gelu", [-0.158655, 1.9545]), ("silu", [-0.268941, 1.761594])],
)
def test_activations_are_the_same_in_torch_and_numpy(activation, expected):
    spec = Spec.of(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,)))
    model = make_algorithm(configured(PPO, model=dict(hidden=[1], activation=activation)), spec).model
    observation = {"observation": torch.tensor([[-1.0], [2.0]])}
    with torch.no_grad():
        model.actor.layers[0].weight.fill_(1)
        model.policy_head[0].weight.fill_(1)
        assert model.policy(observation)[0][:, 0].tolist() == pytest.approx(expected, abs=1e-5)
        with_numpy_policy(model)
        assert model.policy._layers
        assert model.policy(observation)[0][:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_first_actions_spread_as_check_says():
    spec = Spec.of(
        spaces.Box(-1, 1, (1,)), spaces.Box(np.float32([-100, -np.inf]), np.float32([100, np.inf]))
    )
    algorithm = make_algorithm(configured(PPO, model=dict(initial_std=0.02)), spec)
    action, _ = algorithm.model.distribution.sample(torch.zeros(4000, 2), np.random.default_rng(0))
    assert spec.actions.for_env(action.detach().numpy()).std(0) == pytest.approx([2, 0.02], rel=0.05)
    assert "deviation of 0.02 to 2 in the env's units" in first_spread(algorithm)
    with pytest.raises(InputError, match=r"sac explores by settings of its own"):
        configured(ALGORITHMS["sac"], model=dict(initial_std=0.1))


def test_a_new_first_deviation_replaces_that_of_init_from():
    def std(name, **sections):
        serial(PENDULUM, name, stop=dict(updates=1), **sections)
        return library.load_policy(name).model.distribution.log_std.exp().item()

    learned = std("first", model=dict(initial_std=0.5), algo=dict(learning_rate=0.05))
    assert learned != pytest.approx(0.5, abs=0.005)
    still = dict(init_from="first", algo=dict(learning_rate=1e-9))
    assert std("same", model=dict(initial_std=0.5), **still) == pytest.approx(learned)
    assert std("new", model=dict(initial_std=0.1), **still) == pytest.approx(0.1)
