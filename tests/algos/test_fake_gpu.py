"""Every algorithm's updates on a stand-in for a GPU, which shows misplaced tensors and hidden waits."""

import pytest
import torch
from fake_gpu import META, FakeGpu

from builders import as_tensors, collector_for, device_source, packed_from
from harness import ALGORITHMS, configured, toy
from hpcrl.algos import Trainer
from hpcrl.comm.collective import Collective
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.learning.factory import make_algorithm

FEED_FORWARD, RECURRENT = dict(model=dict(recurrent=False)), dict(model=dict(recurrent=True))
PONG = dict(env=dict(id="PongNoFrameskip-v4"))
EPOCHS = dict(algo=dict(epochs=3))
CASES = {name: (name, EPOCHS if name == "impala" else {}) for name in ALGO_CONFIGS} | {
    "feed-forward ppo": ("ppo", FEED_FORWARD),
    "continuous ppo": ("ppo", FEED_FORWARD | dict(env=dict(id="Pendulum-v1"))),
    "ppo on images": ("ppo", FEED_FORWARD | PONG),
    "recurrent impala": ("impala", RECURRENT | EPOCHS),
    "recurrent mappo": ("mappo", RECURRENT | dict(env=dict(kwargs=dict(steers=True, has_state=False)))),
    "recurrent bc": ("bc", RECURRENT),
    "dqn on a tree": ("dqn", dict(env=toy("Mixed"))),
    "dqn on images": ("dqn", PONG | dict(algo=dict(replay_capacity=1024, warmup_steps=0))),
    "rainbow": ("rainbow with hindsight", {}),
    "quantile dqn": ("dqn", dict(algo=dict(distribution="quantile"))),
    "munchausen dqn": ("dqn", dict(algo=dict(munchausen=0.9, n_step=1))),
    "prioritized sac": ("sac", dict(algo=dict(prioritized=True))),
}


@pytest.fixture(autouse=True)
def _without_autocast(monkeypatch):
    monkeypatch.setattr(
        torch, "is_autocast_enabled", lambda _=None: False
    )  # it does not know the meta device


def on_fake_gpu(config, spec):
    algorithm, trainer = make_algorithm(config, spec), Trainer(config, Collective(), META)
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


@pytest.mark.parametrize(
    ("name", "recurrent"), [("ppo", False), ("impala", True), ("rnd", False), ("dqn", False), ("r2d2", True)]
)
def test_a_tensor_env_waits_as_often_however_long_its_unrolls_are(name, recurrent):
    waits = []
    for steps in 4, 16:
        algo = dict(unroll_steps=steps)
        algo |= dict(batch_steps=4 * steps, epochs=2) if "batch_steps" in ALGORITHMS[name]["algo"] else {}
        algo |= dict(minibatch_size=2 * steps) if "minibatch_size" in ALGORITHMS[name]["algo"] else {}
        env = dict(id=None, factory="toy_tensors:Clocks")
        config = configured(
            ALGORITHMS[name], env=env, algo=algo, model=dict(recurrent=recurrent), learner=dict(envs=4)
        )
        with FakeGpu() as gpu:
            source, _ = device_source(config, META)
            algorithm, trainer = on_fake_gpu(config, source._envs.spec)
            source._learners_model = algorithm.model
            gpu.waits.clear()
            assert len(list(trainer.iterate(algorithm, source.take()[0]))) > 1
        waits.append(gpu.waits)
    assert waits[0] == waits[1]


def test_the_stand_in_notices_both_faults():
    with FakeGpu() as gpu:
        values = torch.ones(3).to(META)
        assert values.sum() > 0
        with pytest.raises(AssertionError, match="mixes"):
            values[torch.tensor([0, 1])]
    assert gpu.waits == ["a copy from cpu", "item"]
