"""A setting that config.json records is the one in use, or else it is refused."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import hpcrl as library
from harness import ALGORITHMS, PPO, configured, serial
from hpcrl import InputError
from hpcrl.algos import Trainer
from hpcrl.comm.collective import Collective
from hpcrl.store.rundir import RunDir


class Showing(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(space.shape[0], 4)

    def forward(self, observation):
        self.seen = observation
        return self.layer(observation)


def seen_by_factory(run_dir):
    policy = library.load_policy(run_dir)
    policy([1.0, 0.0, 5.0])
    encoder = next(module for module in policy.model.modules() if hasattr(module, "module"))
    return encoder.module.seen[0], encoder.normalizer


@pytest.mark.parametrize("name", ["a2c", "iql", "td3"])
@pytest.mark.parametrize("asked", [None, False, True])
def test_a_factorys_inputs_are_normalised_exactly_if_the_config_records_that(name, asked):
    base = ALGORITHMS[name] | dict(algo={**ALGORITHMS[name]["algo"]})
    base["algo"].pop("normalize_observations", None)
    algo = {} if asked is None else dict(normalize_observations=asked)
    serial(base, env=dict(id="Pendulum-v1"), algo=algo, model=dict(factory=Showing), stop=dict(updates=8))
    assert RunDir.open("run").config().algo.normalize_observations is bool(asked)
    (seen, normalizer), raw = seen_by_factory("run"), torch.tensor([1.0, 0.0, 5.0])
    assert bool(normalizer) is bool(asked)
    torch.testing.assert_close(seen, normalizer(raw).clamp(-10, 10) if asked else raw)
    assert torch.equal(seen, raw) != bool(asked)


def test_a_released_run_with_a_factory_goes_on_without_normalising():
    serial(PPO, env=dict(id="Pendulum-v1"), model=dict(factory=Showing), stop=dict(updates=2))
    stored = json.loads(Path("run/config.json").read_text())
    del stored["model"]["raw_inputs"]
    stored["algo"]["normalize_observations"] = True
    Path("run/config.json").write_text(json.dumps(stored))
    assert library.resume("run", overrides={"stop.updates": 4}, check=False).warnings == []
    assert RunDir.open("run").config().algo.normalize_observations is False
    assert seen_by_factory("run")[0].tolist() == [1, 0, 5]


def temperature(run_dir):
    return library.metrics(run_dir)[-1]["temperature"]


def test_sacs_temperature_is_the_configs_after_init_from_and_resume():
    sac = ALGORITHMS["sac"]
    serial(sac, "source", algo=dict(temperature=3.0), stop=dict(updates=1))
    serial(sac, "learned", init_from="source", algo=dict(temperature=0.5), stop=dict(updates=1))
    assert temperature("learned") == pytest.approx(0.5)
    with pytest.raises(InputError, match=r"cannot change in mid-run.*algo\.temperature"):
        library.resume("learned", overrides={"algo.temperature": 0.1, "stop.updates": 9}, check=False)
    held = {"algo.temperature": 0.1, "algo.learn_temperature": False, "stop.updates": 9}
    library.resume("learned", overrides=held, check=False)
    assert temperature("learned") == pytest.approx(0.1)


def test_returns_are_not_scaled_by_the_statistics_of_init_from():
    serial(PPO, "source", stop=dict(updates=4))
    serial(PPO, init_from="source", algo=dict(normalize_returns=False), stop=dict(updates=1))
    scales = [library.load_policy(path).model.value_scale.std.item() for path in ("source", "run")]
    assert (scales[0] > 1, scales[1]) == (True, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_a_trained_weight_keeps_its_type_and_loses_no_small_step_also_across_a_checkpoint(dtype, optimizer):
    def built(weight):
        trainer = Trainer(configured(PPO, algo=dict(optimizer=optimizer)), Collective(), torch.device("cpu"))
        return trainer.make_optimizer("own", [weight]), trainer.registry

    ours, exact = nn.Parameter(torch.ones(1, dtype=dtype)), nn.Parameter(torch.ones(1))
    (stepper, registry), (reference, _) = built(ours), built(exact)
    for _ in range(200):
        stepper.step(0.25 * ours.sum(), 1, 1e-4)  # bfloat16 has nothing between 0.996 and 1
        reference.step(0.25 * exact.sum(), 1, 1e-4)
        saved, (stepper, registry) = registry.state(), built(ours)
        registry.load(saved)
    assert ours.dtype == dtype
    assert math.isclose(ours.item(), exact.item(), abs_tol=0.002) and exact.item() < 0.985


def new_trainer():
    return Trainer(configured(PPO), Collective(), torch.device("cpu"))


def test_weights_whose_steps_would_be_lost_are_refused():
    trainer, critic = new_trainer(), nn.Linear(1, 1).bfloat16()
    with pytest.raises(InputError, match="view_as_real"):
        trainer.make_optimizer("own", [nn.Parameter(torch.ones(1, dtype=torch.complex64))])
    target = trainer.make_target("target", critic)
    with pytest.raises(library.RunError, match="16-bit"):
        trainer.move_target(target, critic, 0.005)
    critic.weight.data.fill_(3)
    trainer.move_target(target, critic)
    assert target.weight.item() == 3


def test_a_weight_is_trained_exactly_while_it_is_unfrozen():
    always, later = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer = new_trainer().make_optimizer("own", [later, always])
    for is_trained in False, True, False:
        later.requires_grad_(is_trained)
        optimizer.step(0.1 * (always + later), 1, 1.0)
    assert (always.item(), later.item()) == pytest.approx((-3, -1), abs=1e-4)
