"""What an algorithm learns with is stepped, saved and restored. `sharded.py` has the cases with ranks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.optim import lr_scheduler

from builders import collected
from harness import PPO, configured
from hpcrl import RunError
from hpcrl.algos import ActorCritic, Critics, QNetwork, Spec, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.learning.factory import make_algorithm
from hpcrl.store import weights

SPEC = Spec.of(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))


def trainer_for(base=PPO, **sections):
    return Trainer(configured(base, **sections), Collective(), torch.device("cpu"))


def halving_twice(optimizer):
    return lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)


class Own:
    """Keeps torch's own objects in attributes, lists and dicts, as a user's algorithm may."""

    def __init__(self, make_optimizer, rate=0.1, make_schedule=halving_twice):
        torch.manual_seed(0)
        self.make_optimizer, self.rate, self.make_schedule = make_optimizer, rate, make_schedule
        self.model, self.trainer = nn.Linear(3, 3), trainer_for()
        self.trainer.prepare(self)

    def prepare(self, trainer):
        self.heads = {"value": nn.Linear(3, 1)}
        self.parameters = [*self.model.parameters(), *self.heads["value"].parameters()]
        self.optimizers = [self.make_optimizer(self.parameters, self.rate)]
        self.schedule = self.make_schedule(self.optimizers[0])

    def learn(self, updates):
        def closure():
            self.optimizers[0].zero_grad()
            (loss := self.heads["value"](self.model(torch.eye(3)).tanh()).sub(3).square().mean()).backward()
            return loss

        for _ in range(updates):
            self.optimizers[0].step(closure)
            self.schedule.step()
        return nn.utils.parameters_to_vector(self.parameters)

    def restore(self, other):
        self.model.load_state_dict(other.model.state_dict())
        self.trainer.registry.load(weights.decode(weights.encode(other.trainer.registry.state())))
        return self


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters, rate: torch.optim.SGD(parameters, rate, momentum=0.9),
        lambda parameters, rate: torch.optim.LBFGS(parameters, rate, max_iter=2),
        torch.optim.AdamW,
        torch.optim.RMSprop,
    ],
)
def test_any_torch_optimiser_with_its_schedule_and_an_extra_module_goes_on_as_if_never_stopped(make):
    original = Own(make)
    original.learn(3)
    assert torch.equal(Own(make).restore(original).learn(3), original.learn(3))


def test_a_changed_setting_holds_after_a_resume_and_the_moments_stay():
    original = Own(torch.optim.Adam)
    original.learn(1)
    (optimizer,) = Own(torch.optim.Adam, rate=0.007).restore(original).optimizers
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.007, 4)


@pytest.mark.parametrize(
    "schedule", [halving_twice, lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 0.5 ** (n // 2))]
)
def test_a_changed_learning_rate_goes_on_from_its_place_in_the_schedule(schedule):
    original = Own(torch.optim.Adam, 0.1, schedule)
    original.learn(2)
    resumed = Own(torch.optim.Adam, 0.008, schedule).restore(original)
    assert resumed.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.004)
    resumed.learn(2)
    assert resumed.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.002)
    assert resumed.schedule.last_epoch == 4


def test_changed_milestones_replace_the_saved_ones():
    original = Own(torch.optim.Adam)
    original.learn(3)
    resumed = Own(torch.optim.Adam, 0.1, lambda one: lr_scheduler.MultiStepLR(one, [2, 6], 0.5))
    schedule = resumed.restore(original).schedule
    assert (sorted(schedule.milestones), schedule.last_epoch) == ([2, 6], 3)


def test_entries_that_a_checkpoint_lacks_are_named():
    registry = Own(torch.optim.Adam).trainer.registry
    state = registry.state()
    assert registry.load(state) == set()
    registry.add("added_later", nn.Linear(1, 1))
    assert registry.load(state) == {"added_later"}


class Bare:
    """Keeps tensors outside any module, in each way that users do."""

    def __init__(self, start):
        self.model, self.start, self.trainer = nn.Linear(1, 1), start, trainer_for()
        self.trainer.prepare(self)

    def prepare(self, trainer):
        self.alias, self.by_hand = self.model.weight, nn.Parameter(torch.tensor(self.start))
        self.stepped = [torch.tensor([self.start], requires_grad=True) for _ in range(2)]
        self.optimizers = torch.optim.SGD(self.stepped[:1]), trainer.make_optimizer("adam", self.stepped[1:])
        self.count = trainer.register("count", torch.tensor(int(self.start)))


def test_tensors_outside_any_module_are_restored():
    saved, resumed = Bare(7.0).trainer.registry.state(), Bare(0.0)
    assert resumed.trainer.registry.load(weights.decode(weights.encode(saved))) == set()
    assert [one.item() for one in (resumed.by_hand, *resumed.stepped, resumed.count)] == [7] * 4
    assert sum(name.endswith("/value") for name in saved) == 4  # and not the model's weight again
    with pytest.raises(RunError, match="'count' cannot be registered"):
        trainer_for().register("count", 3)


def test_two_optimisers_over_one_parameter_both_move_it():
    trainer, weight = trainer_for(), nn.Parameter(torch.ones(2))
    optimizers = [trainer.make_optimizer(name, [weight]) for name in ("main", "auxiliary")]
    for optimizer, expected in zip(optimizers, (0.9, 0.8), strict=True):
        optimizer.step(weight.sum(), 1, 0.1)
        assert weight.tolist() == pytest.approx([expected] * 2)
    with pytest.raises(RunError, match="two optimisers or modules called 'main'"):
        trainer.make_optimizer("main", [weight])


def test_the_first_step_of_an_actor_after_the_value_warm_up_is_adams_first():
    """That step moves each weight by the learning rate, which it would not with a stale bias correction."""
    config = configured(PPO, algo=dict(value_warmup_steps=1280, learning_rate=0.01, max_grad_norm=None))
    unrolls, trainer = collected(config, 8), Trainer(config, Collective(), torch.device("cpu"))
    trainer.prepare(algorithm := make_algorithm(config, SPEC))
    bias, trainer.new_steps = algorithm.model.policy_head[0].bias, 128
    for trainer.env_steps in range(128, 1281, 128):
        list(algorithm.learn(unrolls, trainer))
    assert not bias.any()
    trainer.env_steps += 128
    next(algorithm.learn(unrolls, trainer))
    assert bias.abs().tolist() == pytest.approx([0.01] * 2, rel=0.02)


@pytest.mark.parametrize("kind", ["policy", "value", "q", "critics"])
def test_heads_keep_float32_precision_under_bf16(kind):
    trainer, inputs = trainer_for(learner=dict(precision="bf16")), [{"observation": torch.ones(1, 4)}]
    model = trainer._config.model
    if kind == "critics":
        network = Critics(Spec.of(spaces.Box(-1, 1, (4,)), spaces.Box(-1, 1, (1,))), model, 1, [8])
        last, inputs = network.each[0][-1], [*inputs, torch.ones(1, 1)]
    else:
        network = QNetwork(SPEC, model, dueling=False) if kind == "q" else ActorCritic(SPEC, model)
        last = getattr(network, "head" if kind == "q" else f"{kind}_head")[-1]
    nn.init.zeros_(last.weight)
    nn.init.constant_(last.bias, 300.7)  # bf16 has 300 and 302
    assert trainer.forward(network, *inputs)[int(kind == "value")].flatten()[0].item() == np.float32(300.7)
