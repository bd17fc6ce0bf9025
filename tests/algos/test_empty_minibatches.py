"""A rank with fewer unrolls than an epoch has updates gets empty minibatches, with any kind of network."""

import pytest

from builders import collected, learner_for
from harness import ALGORITHMS, configured
from hpcrl.config.fields import merged
from hpcrl.learning.batches import Samples
from toy_entities import CHAIN

PENDULUM = dict(id="Pendulum-v1")
BRAWL = dict(id=None, factory="toy_entities:Brawl", action_parts=CHAIN)
SQUAD = dict(id=None, factory="toy_entities:Squad", kwargs=dict(brawls=True), action_parts=CHAIN)
CASES = {
    **{memory: ("ppo", {}, memory) for memory in ("lstm", "gru", "mingru", "transformer")},
    "continuous": ("ppo", PENDULUM, "gru"),
    "linked actions": ("ppo", BRAWL, "gru"),
    "team": ("mappo", {}, "gru"),
    "team with linked actions": ("mappo", SQUAD, "gru"),
    **{name: (name, {}, "gru") for name in ("a2c", "rnd", "pqn", "bc")},
}


@pytest.mark.parametrize("case", CASES)
def test_an_empty_minibatch_is_an_update_that_leaves_the_weights_finite(case, monkeypatch):
    name, env, memory = CASES[case]
    model = dict(hidden=[8], memory=memory, memory_inputs=["action", "reward"])
    config = configured(merged(ALGORITHMS[name], dict(env=env, model=model)))
    minibatches, sizes = Samples.minibatches, []

    def with_an_empty_one(samples, targets, count, epochs=1):
        for batch in minibatches(samples, targets, len(samples.unrolls) + 1):
            sizes.append(batch.size)
            yield batch

    monkeypatch.setattr(Samples, "minibatches", with_an_empty_one)
    algorithm, trainer = learner_for(config)
    updates = list(trainer.iterate(algorithm, collected(config, config.cadence.unrolls)))
    assert sizes[-1] == 0 and len(updates) == len(sizes)
    assert all(weight.isfinite().all() for weight in algorithm.model.parameters())
