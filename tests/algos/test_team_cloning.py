"""Cloning a team, and MAPPO that starts from the clone and keeps close to it."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import hpcrl as library
from builders import collected, learner_for
from harness import ALGORITHMS, configured, serial
from hpcrl.algos import Samples
from hpcrl.results.recording import record
from hpcrl.spaces.teams import ACTIVE
from toy_skirmish import STRUCTURE

CLONING, MAPPO = ALGORITHMS["team_bc"], ALGORITHMS["mappo"]
SKIRMISH = dict(
    env=dict(factory="toy_skirmish:Skirmish", **STRUCTURE),
    model=dict(memory="gru", hidden=[16], attention=dict(width=16, layers=0)),
)


def with_biases(model, *biases):
    for head, bias in zip(model.heads, biases, strict=True):
        head[-1].weight.data.zero_()
        head[-1].bias.data.copy_(torch.tensor(bias))


def first_update(algorithm, trainer, unrolls, **steps):
    """The metrics of an update on all of a Crew's steps, each of which has the same values for `steps`."""
    shape = len(unrolls), unrolls.length
    given = {name: torch.tensor(row).expand(*shape, -1) for name, row in steps.items()}
    metrics = next(algorithm.learn(dataclasses.replace(unrolls, steps=unrolls.steps | given), trainer))
    return {name: value.item() for name, value in metrics.items()}


def test_the_cloning_loss_and_accuracy_count_only_active_agents():
    """`early` and `late` are each active half of the time, with two options. The pilot steers."""
    config = configured(CLONING, env=dict(kwargs=dict(steers=True)), algo=dict(batch_size=128))
    cloning, trainer = learner_for(config)
    with_biases(cloning.model, [0, 0, np.log(3)], [0.5, 0])
    metrics = first_update(cloning, trainer, collected(config, 4), teacher_action=[2.0, 0, 0, 0])
    assert metrics["loss"] == pytest.approx((np.log(4 / 3) + np.log(4)) / 2 + 0.25)
    assert metrics["accuracy"] == 0.5


def test_fitting_logits_leaves_out_absent_agents():
    config = configured(CLONING, algo=dict(batch_size=128))
    unrolls = collected(config, 4)
    cloning, trainer = learner_for(config)
    cloning.config = cloning.config.model_copy(update={"fit": "logits"})
    with_biases(cloning.model, [0, -1e9, 0], [0, 0])
    metrics = first_update(cloning, trainer, unrolls, teacher_outputs=[2, -1e9, 0, 0, -1e9, 4, 1, 0])
    assert metrics["loss"] == pytest.approx((4 / 2 + 16 / 2 + 1) / 8)


def test_the_divergence_from_a_teacher_is_that_of_the_active_agents():
    config = configured(MAPPO, algo=dict(minibatch_size=128))
    mappo, trainer = learner_for(config)
    mappo.config = mappo.config.model_copy(update={"teacher": "clone"})
    with_biases(mappo.model, [0, 0, 0], [0, 0])
    teacher = [np.log(3), -1e9, 0, 0, -1e9, 0, 0, 0]
    metrics = first_update(mappo, trainer, collected(config, 8), teacher_outputs=np.float32(teacher))
    # Only `early` differs. The mean over the active agents counts for each of the team's three.
    assert metrics["teacher_kl"] == pytest.approx(3 * np.log(4 / 3) / 2 / 4)


@pytest.mark.parametrize("shared", [None, True])
def test_a_warm_up_trains_all_of_the_critic_and_nothing_of_the_policy(shared):
    config = configured(MAPPO | SKIRMISH, algo=dict(value_warmup_steps=128), model=dict(shared=shared))
    mappo, trainer = learner_for(config)
    before = {name: tensor.clone() for name, tensor in mappo.model.state_dict().items()}
    list(trainer.iterate(mappo, collected(config, 8)))
    after = mappo.model.state_dict()
    changed = {name.partition(".")[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"critic", "critic_state", "value_scale"} | (set() if shared else {"critic_encoder"})
    assert 102 < after["critic_state.encoder.normalizer.mean"][0] < 103


@pytest.mark.slow
def test_mappo_starts_from_the_clone_of_a_recorded_team(run):
    file = run.write(MAPPO | SKIRMISH).config_file
    played = record(file, Path("team.h5"), 24, script="toy_skirmish:weakest", seed=0, sample=False)
    assert played.returns == pytest.approx([16 / 3] * 24)
    data = dict(expert=None, dataset="team.h5", unroll_steps=8, learning_rate=0.01, validation_share=0.2)
    serial(CLONING | SKIRMISH, "clone", algo=data | dict(epochs=10), stop=dict(updates=120))
    clone = library.load_policy("clone", "latest")
    assert clone.evaluate(8) == pytest.approx([16 / 3] * 8)

    algo = dict(teacher="clone", value_warmup_steps=256)
    serial(MAPPO | SKIRMISH, "warm", init_from="clone", algo=algo, stop=dict(env_steps=256))
    config = configured(MAPPO | SKIRMISH)
    samples = Samples(collected(config, 8), learner_for(config)[1])
    batch = next(samples.minibatches({}, 1))
    assert 0 < batch.observation[ACTIVE].mean() < 1
    cloned, warm = (
        policy.model.policy(batch.observation, batch.memory)[0]
        for policy in (clone, library.load_policy("warm", "latest"))
    )
    assert cloned.equal(warm)

    # In the first update, the learner is still its teacher, whose memory ran in the collector.
    serial(MAPPO | SKIRMISH, "on", init_from="clone", algo=algo, stop=dict(updates=9))
    assert library.metrics("on")[-1]["teacher_kl"] == pytest.approx(0, abs=1e-6)
