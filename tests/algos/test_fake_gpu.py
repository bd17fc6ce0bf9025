"""Every algorithm's updates on a stand-in for a GPU, which shows misplaced tensors and hidden waits."""

import sys

import numpy as np
import pytest
import torch
from fake_gpu import META, FakeGpu
from gymnasium import spaces

from builders import as_tensors, collector_for, device_source, packed_from
from harness import ALGORITHMS, configured, toy
from hpcrl.algos import Trainer
from hpcrl.comm.collective import Collective
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.fields import merged
from hpcrl.learning.device_storage import DeviceStorage
from hpcrl.learning.factory import make_algorithm
from toy_tensors import Clocks

FEED_FORWARD, RECURRENT = dict(model=dict(recurrent=False)), dict(model=dict(recurrent=True))
TRANSFORMER = dict(model=dict(memory="transformer", memory_layers=1, memory_inputs=["action", "reward"]))
PONG = dict(env=dict(id="PongNoFrameskip-v4"))
EPOCHS = dict(algo=dict(epochs=3))
CASES = {name: (name, EPOCHS if name == "impala" else {}) for name in ALGO_CONFIGS} | {
    "feed-forward ppo": ("ppo", FEED_FORWARD),
    "continuous ppo": ("ppo", FEED_FORWARD | dict(env=dict(id="Pendulum-v1"))),
    "ppo on images": ("ppo", FEED_FORWARD | PONG),
    "recurrent impala": ("impala", RECURRENT | EPOCHS),
    "recurrent mappo": ("mappo", RECURRENT | dict(env=dict(kwargs=dict(steers=True, has_state=False)))),
    "qmix with hindsight": (
        "qmix",
        dict(env=dict(factory="toy_sides:TwoSides"), algo=dict(hindsight="future", hindsight_steps=2)),
    ),
    "recurrent bc": ("bc", RECURRENT),
    "dqn on a tree": ("dqn", dict(env=toy("Mixed"))),
    "dqn on images": ("dqn", PONG | dict(algo=dict(replay_capacity=1024, warmup_steps=0))),
    "rainbow": ("rainbow with hindsight", {}),
    "quantile dqn": ("dqn", dict(algo=dict(distribution="quantile"))),
    "munchausen dqn": ("dqn", dict(algo=dict(munchausen=0.9, n_step=1))),
    "prioritized sac": ("sac", dict(algo=dict(prioritized=True))),
    "sac with a transformer": ("sac", TRANSFORMER),
    "pqn with a mingru": ("pqn", dict(model=dict(memory="mingru"))),
}


@pytest.fixture(autouse=True)
def _without_autocast(monkeypatch):
    monkeypatch.setattr(
        torch, "is_autocast_enabled", lambda _=None: False
    )  # it does not know the meta device
    yield
    if rules := sys.modules.get("torch._dynamo.trace_rules"):  # which may have noted the stand-in
        rules.get_torch_obj_rule_map.cache_clear()


def on_fake_gpu(config, spec, envs=None):
    algorithm, trainer = make_algorithm(config, spec), Trainer(config, Collective(), META, envs=envs)
    if not envs:
        trainer.fetch = lambda tensor, use: None  # on a GPU it does not wait
    trainer.prepare(algorithm)
    trainer.env_steps = 1024  # past any warm-up
    assert all(parameter.is_meta for parameter in algorithm.model.parameters())
    return algorithm, trainer


@pytest.mark.parametrize(("name", "sections"), CASES.values(), ids=CASES)
def test_updates_stay_on_the_device_and_never_wait_for_it(name, sections):
    config = configured(ALGORITHMS[name], **sections)
    spec, unrolls = collector_for(config).envs.spec, packed_from(config, config.cadence.unrolls)
    with FakeGpu() as gpu:
        algorithm, trainer = on_fake_gpu(config, spec)
        updates = trainer.iterate(algorithm, as_tensors(unrolls, META))
        next(updates)  # the first also prepares the iteration, which needs sums over the ranks
        gpu.waits.clear()
        assert len(list(updates)) > 1
    assert gpu.waits == []


class Dials(Clocks):
    single_action_space = spaces.Box(-1, 1, (2,))


CLOCKS = dict(id=None, factory="toy_tensors:Clocks")
DIALS = dict(id=None, factory=f"{__name__}:Dials")
BITS = dict(id=None, factory="toy_goal_tensors:Bits")
PRIORITIZED = dict(prioritized=True, n_step=3)
ON_TENSORS = {
    "ppo": ("ppo", DIALS, FEED_FORWARD),
    "recurrent ppo": ("ppo", CLOCKS, RECURRENT),
    "a2c": ("a2c", CLOCKS, {}),
    "rnd": ("rnd", CLOCKS, {}),
    "recurrent impala": ("impala", CLOCKS, RECURRENT),
    "prioritized dqn": ("dqn", CLOCKS, {}),
    "r2d2": ("r2d2", CLOCKS, {}),
    "rainbow with hindsight": ("rainbow with hindsight", BITS, {}),
    "sac": ("sac", DIALS, {}),
    "prioritized sac": ("sac", DIALS, dict(algo=PRIORITIZED)),
    "td3": ("td3", DIALS, {}),
    "iql": ("iql", DIALS, {}),
    "flashsac": ("flashsac", DIALS, {}),
    "pqn": ("pqn", CLOCKS, TRANSFORMER),
}


def traffic_of_an_iteration(name, env, sections, *, envs, steps, updates):
    """The waits for the device in a run's second iteration, and the elements that are copied from it."""
    base, total = merged(ALGORITHMS[name], sections), envs * steps
    if "batch_size" in base["algo"]:
        sizes = dict(publish_every_steps=total, steps_per_update=total // updates, warmup_steps=0)
    elif name == "impala":
        sizes = dict(batch_steps=total, epochs=updates)
    else:
        sizes = dict(batch_steps=total, minibatch_size=total // updates)
        sizes |= {} if name == "a2c" else dict(epochs=1)
    small = dict(model=dict(hidden=[8]), learner=dict(envs=envs))
    config = configured(base, env=env, algo=sizes | dict(unroll_steps=steps), **small)
    with FakeGpu() as gpu:
        source, _ = device_source(config, META)
        algorithm, trainer = on_fake_gpu(config, source._stepping.envs.spec, source._stepping.envs)
        source._learners_model = algorithm.model
        for _ in range(2):
            gpu.waits, gpu.copied = [], 0
            assert len(list(trainer.iterate(algorithm, source.take()[0]))) == updates
    return gpu.waits, gpu.copied


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_TENSORS.values(), ids=ON_TENSORS)
def test_an_iteration_on_a_tensor_env_reads_a_few_numbers_whatever_its_size(case):
    waits, copied = traffic_of_an_iteration(*case, envs=2, steps=2, updates=1)
    assert traffic_of_an_iteration(*case, envs=64, steps=4, updates=2) == (waits, copied)
    assert len(waits) <= 20
    assert copied < 64


def test_spending_the_uses_of_stored_unrolls_waits_at_most_once():
    config = configured(ALGORITHMS["dqn"])
    spec, packed = collector_for(config).envs.spec, packed_from(config, 4)
    with FakeGpu() as gpu:
        storage = DeviceStorage(64, 16, 1.0, None, spec, META, by_uses=True)
        storage.add(packed, np.full((4, 16), 3.0))
        gpu.waits.clear()
        assert [len(storage.spend(4, np.random.default_rng(0))) for _ in range(3)] == [4, 4, 4]
    assert gpu.waits == ["item"]


def test_the_stand_in_notices_both_faults():
    with FakeGpu() as gpu:
        values = torch.ones(3).to(META)
        assert values.sum() > 0
        with pytest.raises(AssertionError, match="mixes"):
            values[torch.tensor([0, 1])]
    assert gpu.waits == ["a copy from cpu", "item"]
    assert gpu.copied == 1
