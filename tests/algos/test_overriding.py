"""Changing a built-in algorithm through its documented methods and keys."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import hpcrl as library
from builders import collected, collector_for
from harness import ALGORITHMS, PPO, ROOT, configured, serial, toy
from hpcrl import InputError, RunError
from hpcrl.algos import ModelConfig, Spec, Trainer
from hpcrl.algos.losses import policy_change
from hpcrl.algos.ppo import PPO as BuiltInPPO
from hpcrl.checks.training import try_policies
from hpcrl.comm.collective import Collective
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.loading import load
from hpcrl.config.validation import resolved
from hpcrl.learning.extras import policy_trunk
from hpcrl.learning.factory import make_algorithm
from hpcrl.models import ActorCritic, Memory
from hpcrl.store import weights
from toy_research import CountingBox, Informed

EXAMPLES = ROOT / "examples"


def prepared(config, **methods):
    """The config's algorithm with these methods overridden, its trainer, and one iteration's unrolls."""
    spec = collector_for(config).envs.spec
    algorithm = type("Changed", (type(make_algorithm(config, spec)),), methods)(
        config.algo, config.model, spec
    )
    trainer = Trainer(config, Collective(), torch.device("cpu"))
    trainer.prepare(algorithm)
    trainer.env_steps = 1024  # past any warm-up
    return algorithm, trainer, collected(config, config.cadence.unrolls)


def learned(algorithm, trainer, unrolls):
    list(trainer.iterate(algorithm, unrolls))
    return trainer.metrics.take(0).means()


def counting(name, **algo):
    """Its observations count the steps, so that a test can tell which follows which."""
    env = toy("Counting", length=50) | (
        dict(factory=CountingBox) if name in ("sac", "flashsac", "td3", "iql") else {}
    )
    env |= dict(factory="toy_teams:CountingPair") if name in ("mappo", "qmix", "team_bc") else {}
    return configured(ALGORITHMS[name], env=env, algo=algo | (dict(expert="random") if name == "bc" else {}))


@pytest.mark.parametrize("name", ALGO_CONFIGS)
def test_an_extra_loss_sees_true_transitions_and_trains_its_module_and_the_policy(name):
    batches = []

    def extra_losses(self, batch, trainer):
        batches.append(batch)
        return {"own_loss": 100 * (self.extra.head(batch.features) - 1).square().mean()}

    def extra_modules(self):
        return {"head": nn.Linear(self.feature_size, 1)}

    def trunk_after(**methods):
        torch.manual_seed(0)
        algorithm, trainer, unrolls = prepared(config, extra_modules=extra_modules, **methods)
        before = algorithm.extra.head.weight.clone()
        metrics = learned(algorithm, trainer, unrolls)
        assert (algorithm.extra.head.weight != before).any() == ("own_loss" in metrics) == bool(methods)
        assert "self.extra/head.weight" in trainer.registry.state()
        return next(policy_trunk(algorithm.model).parameters())

    config = counting(name)
    assert (trunk_after(extra_losses=extra_losses) != trunk_after()).any()
    batch, size = batches[0], len(batches[0].action)
    field = next(iter(batch.observation))
    ahead = (batch.next_observation[field] - batch.observation[field]).flatten(1)[:, 1]
    assert ahead.tolist() == [getattr(config.algo, "n_step", 1)] * size
    assert (
        batch.reward.shape
        == batch.terminated.shape
        == (size,)
        == (len(batch.features),)
        == (len(batch.outputs),)
    )


@pytest.mark.parametrize(
    ("losses", "text"),
    [
        (lambda self, batch: batch.features.mean(), "must return a dict"),
        (lambda self, batch: {"own": batch.features}, "must be a scalar"),
        (lambda self, batch: {"own": batch.reward.mean()}, "trainer.log"),
        (lambda self, batch: {"entropy": batch.features.mean()}, "logs 'entropy' itself"),
        (
            lambda self, batch: {"own": self.head(batch.features).mean()},
            "self.head.weight, which no optimiser",
        ),
    ],
)
def test_an_extra_loss_that_would_train_nothing_is_refused(losses, text):
    def prepare(self, trainer):
        BuiltInPPO.prepare(self, trainer)
        self.head = nn.Linear(self.feature_size, 1)

    parts = prepared(
        configured(PPO), prepare=prepare, extra_losses=lambda self, batch, _: losses(self, batch)
    )
    with pytest.raises(RunError, match=text):
        learned(*parts)


class Contrary(BuiltInPPO):
    def transform_rewards(self, unrolls, trainer):
        trainer.log(**{"return": 100.0})
        return -unrolls.steps["reward"]


def test_transformed_rewards_are_learned_and_the_envs_are_reported():
    algo = dict(name=Contrary, learning_rate=1e-2)
    status = serial(PPO, env=toy("Echo"), algo=algo, eval=dict(every_steps=10**6), stop=dict(updates=40))
    returns = [row["return"] for row in library.metrics("run", "train")]
    assert (status.eval_return, 1 < returns[0] < 3, 0 <= returns[-1] < 1) == (0, True, True)
    assert library.metrics("run", "train")[-1]["algo/return"] == 100


class Misspelt(BuiltInPPO):
    def extra_loss(self, batch, trainer):
        return {}


class OwnHelper(BuiltInPPO):
    def _extra_losses(self):
        return {}


def test_a_misspelt_hook_is_refused_unless_it_is_private():
    with pytest.raises(InputError, match="Did you mean extra_losses"):
        serial(PPO, "a", algo=dict(name=Misspelt))
    assert serial(PPO, "b", algo=dict(name=OwnHelper), stop=dict(updates=1)).updates == 1


def test_a_subclass_may_have_a_teacher():
    serial(PPO, "teacher", stop=dict(updates=1))
    serial(PPO, algo=dict(name=Contrary, teacher="teacher"), stop=dict(updates=1))
    assert "teacher_kl" in library.metrics("run")[-1]
    with pytest.raises(InputError, match="nobody is not a run directory"):
        serial(PPO, "other", algo=dict(name=Contrary, teacher="nobody"), stop=dict(updates=1))


def test_replay_holds_the_transformed_rewards_and_a_wrong_shape_is_refused():
    config = counting("dqn", n_step=1)
    algorithm, *rest = prepared(
        config, transform_rewards=lambda _, unrolls, __: unrolls.steps["reward"] * 0 + 7
    )
    learned(algorithm, *rest)
    assert set(algorithm.replay.transitions(np.arange(64), 1, 1.0).reward.ravel().tolist()) == {7}
    with pytest.raises(RunError, match=r"\(4, 16, 1\).*returned \(4, 16\)"):
        learned(*prepared(config, transform_rewards=lambda _, unrolls, __: unrolls.steps["reward"][..., 0]))


DIAGNOSTICS = dict(
    ppo={"approx_kl", "clip_fraction", "explained_variance"},
    impala={"approx_kl", "td_error"},
    dqn={"q", "td_error"},
    r2d2={"q", "td_error"},
    sac={"q", "td_error", "actor_grad_norm"},
    flashsac={"q", "td_error", "clipped_mass", "actor_grad_norm"},
    pqn={"q", "td_error"},
    bc=set(),
    team_bc={"accuracy"},
    mappo={"approx_kl", "entropy", "explained_variance"},
    qmix={"action_value", "td_error"},
    a2c={"entropy", "explained_variance"},
    rnd={"approx_kl", "rnd_error", "rnd_bonus"},
    td3={"q", "td_error", "actor_grad_norm"},
    iql={"q", "td_error", "value_loss"},
)


@pytest.mark.parametrize("name", ALGO_CONFIGS)
def test_each_algorithm_logs_its_diagnostics(name):
    algorithm, trainer, unrolls = prepared(counting(name))
    metrics = learned(algorithm, trainer, unrolls)
    assert metrics.keys() > DIAGNOSTICS[name] | {"grad_norm"}
    assert metrics["learning_rate"] == pytest.approx(trainer.algo.learning_rate)


def test_the_diagnostics_by_hand():
    ratios = torch.tensor([1.0, 1.1, 2.0, 0.5])
    change = policy_change(log_prob=ratios.log(), acting_log_prob=torch.zeros(4), clip=0.2)
    # r - 1 - ln r: 0, 0.00469, 0.30685 and 0.19315
    assert (change["approx_kl"], change["clip_fraction"]) == (pytest.approx(0.12617, abs=1e-5), 0.5)
    trainer = Trainer(configured(PPO), Collective(), torch.device("cpu"))
    # The targets' variance is 5, and that of the errors (0, 0, 0, 2) is 0.75.
    explained = trainer.explained_variance(torch.tensor([1.0, 3, 5, 5]), torch.tensor([1.0, 3, 5, 7]))
    assert explained == {"explained_variance": pytest.approx(0.85)}
    assert trainer.explained_variance(torch.arange(3.0), torch.full((3,), 0.1)) == {}
    weight = nn.Parameter(torch.zeros(2))
    assert trainer.make_optimizer("own", [weight]).step(weight @ torch.tensor([3.0, 4]), 1, 0.1) == 5


@pytest.mark.parametrize(("target", "updates"), [(None, 20), (1e3, 20), (1e-9, 2)])
def test_target_kl_ends_an_iteration_after_an_epoch(target, updates):
    algorithm, trainer, unrolls = prepared(configured(PPO, algo=dict(epochs=10, target_kl=target)))
    assert len(list(trainer.iterate(algorithm, unrolls))) == updates


@pytest.mark.parametrize(
    ("algo", "kind", "kwargs"),
    [
        (dict(weight_decay=0.1), torch.optim.Adam, dict(weight_decay=0.1)),
        (dict(optimizer="adamw"), torch.optim.AdamW, {}),
        (dict(optimizer="adamw", weight_decay=0.5), torch.optim.AdamW, dict(weight_decay=0.5)),
        (dict(optimizer_kwargs=dict(betas=(0.5, 0.6))), torch.optim.Adam, dict(betas=(0.5, 0.6))),
        (dict(optimizer="rmsprop", weight_decay=0.1), torch.optim.RMSprop, dict(weight_decay=0.1)),
        (
            dict(optimizer=torch.optim.SGD, optimizer_kwargs=dict(momentum=0.9)),
            torch.optim.SGD,
            dict(momentum=0.9),
        ),
    ],
)
def test_each_optimiser_steps_as_torchs_does_also_across_a_checkpoint(algo, kind, kwargs):
    def built():
        trainer = Trainer(configured(PPO, algo=algo), Collective(), torch.device("cpu"))
        return trainer.make_optimizer("own", [*ours.parameters(), unused]), trainer.registry

    ours, theirs, unused = nn.Linear(3, 2), nn.Linear(3, 2), nn.Parameter(torch.ones(1))
    theirs.load_state_dict(ours.state_dict())
    reference, (optimizer, registry) = kind(theirs.parameters(), lr=0.1, **kwargs), built()
    for inputs in torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0)):
        optimizer.step(ours(inputs).square().mean(), 5, 0.1)
        saved, (optimizer, registry) = weights.encode(registry.state()), built()
        assert not registry.load(weights.decode(saved))
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)
    assert unused.item() == 1


@pytest.mark.parametrize(
    ("algo", "text"),
    [
        (dict(optimizer="sgd"), "torch.optim:SGD"),
        (dict(optimizer="torch.nn:Linear"), "subclass of torch.optim.Optimizer"),
        (dict(optimizer="torch.optim:LBFGS"), "closure"),
        (dict(optimizer_kwargs=dict(momentum=0.9)), "momentum"),
        (dict(optimizer_kwargs=dict(lr=0.1)), "algo.learning_rate"),
    ],
)
def test_a_bad_optimiser_is_refused(algo, text):
    with pytest.raises(InputError, match=text):
        prepared(configured(PPO, algo=algo))


def test_the_start_up_check_tries_the_optimiser_of_an_algorithm_from_scratch(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    config = resolved(load(dict(env=PPO["env"], algo=dict(name="a2c:A2C", optimizer_kwargs=dict(lr=1)))))
    with pytest.raises(InputError, match="optimizer_kwargs has lr"):
        try_policies(config, collector_for(config).envs.spec, tmp_path)


class OwnDecay(BuiltInPPO):
    class Config(BuiltInPPO.Config):
        optimizer: str = "adamw"
        weight_decay: float = 0.5
        bonus: float = 0.0


def test_optimiser_keys_that_a_users_class_declares_again_take_effect():
    algorithm, _, _ = prepared(resolved(configured(PPO, algo=dict(name=OwnDecay))))
    weight = algorithm.model.policy_head[0].weight
    before = weight.clone()
    algorithm.optimizer.step(0 * weight.sum(), 1, 0.1)
    torch.testing.assert_close(weight, 0.95 * before)
    with pytest.raises(InputError, match="If your Config means something else by that key"):
        prepared(resolved(configured(PPO, algo=dict(name=OwnDecay, optimizer="sgd"))))


def test_schedules_reach_every_float_of_any_algorithm_and_go_on_after_a_resume():
    rate, other = dict(start=0.01, end=0, steps=512), dict(start=0.1, end=0.5, steps=512)
    algo = dict(name=OwnDecay, learning_rate=rate, clip=other, entropy_weight=other, bonus=other)
    config = resolved(configured(PPO, algo=algo))
    algorithm, trainer, unrolls = prepared(config)
    trainer.env_steps = 128
    assert learned(algorithm, trainer, unrolls)["learning_rate"] == pytest.approx(0.0075)
    assert [getattr(algorithm.config, key) for key in ("clip", "entropy_weight", "bonus")] == pytest.approx(
        [0.2] * 3
    )
    serial(PPO, algo=algo, stop=dict(env_steps=128))
    library.resume("run", overrides={"stop.env_steps": 256}, check=False)
    assert [row["learning_rate"] for row in library.metrics("run")] == pytest.approx([0.01, 0.0075])


@pytest.mark.parametrize("recurrent", [False, True])
def test_only_the_critic_reads_its_fields(recurrent):
    box = spaces.Box(-1, 1, (2,))
    spec = Spec.of(spaces.Dict(seen=box, hidden=spaces.Dict(a=box), hidden2=box), spaces.Discrete(2))
    model = ActorCritic(spec, ModelConfig(critic_only=["hidden"], recurrent=recurrent))
    inputs = {name: torch.rand(3, 2, requires_grad=True) for name in spec.fields}
    outputs, value, _ = model(inputs, Memory(torch.zeros(3, model.state_size)))

    def read_by(result):
        found = torch.autograd.grad(result.sum(), list(inputs.values()), allow_unused=True, retain_graph=True)
        return {
            name.removeprefix("observation.")
            for name, one in zip(inputs, found, strict=True)
            if one is not None
        }

    assert (read_by(outputs), read_by(value)) == ({"seen", "hidden2"}, {"seen", "hidden2", "hidden.a"})


def test_a_privileged_critic_is_refused_where_it_cannot_be():
    example = EXAMPLES / "privileged_critic.py"
    for overrides, text in [
        ({"algo.name": "dqn"}, "no critic"),
        ({"model.critic_only": ["stat"]}, "only: sensors, state"),
        ({"model.critic_only": ["sensors", "state"]}, "nothing to see"),
    ]:
        with pytest.raises(InputError, match=text):
            library.run(example, run_dir=text[:4], overrides=overrides, serial=True, check=False)


def test_sacs_actor_acts_without_the_critics_fields():
    serial(
        ALGORITHMS["sac"],
        env=dict(id=None, factory=Informed),
        model=dict(critic_only=["state"]),
        stop=dict(updates=2),
    )
    policy = library.load_policy("run")
    assert policy({"seen": [0.5]}).shape == (1,)
    assert (policy.model.actor.encoder.size, policy.model.critics.encoder.size) == (1, 3)


def test_the_privileged_example_learns_and_deploys_without_the_state():
    status = library.run(EXAMPLES / "privileged_critic.py", run_dir="run", serial=True, check=False)
    assert "reached stop.eval_return" in status.reason
    policy, sensors = library.load_policy("run"), np.float32([[0, 0, 0.2, 1], [0, 0, -0.2, -1]])
    assert [policy({"sensors": one}) for one in sensors] == [1, 0]
    assert policy.model.critic_encoder.normalizer.std.ne(1).all()
    policy.export("policy.pt2")
    assert torch.export.load("policy.pt2").module()(
        {"observation.sensors": torch.tensor(sensors)}
    ).tolist() == [1, 0]


def test_the_auxiliary_example_learns_its_prediction():
    example, short = EXAMPLES / "auxiliary_loss.py", {"stop.env_steps": 2048, "eval.every_steps": None}
    library.run(example, run_dir="run", overrides=short, serial=True, check=False)
    library.resume("run", overrides={"stop.env_steps": 6144}, check=False)
    first, *_, last = library.metrics("run", "train")
    assert last["dynamics_loss"] < first["dynamics_loss"] / 3
    theirs = json.loads(load(EXAMPLES / "plain_ppo.py").model_dump_json())
    ours = json.loads(load(example).model_dump_json())
    assert all(theirs["algo"][key] == value for key, value in ours["algo"].items() if key != "name")
