"""What a new algorithm may build on: sequences from replay, several replays, and a tree of state."""

import numpy as np
import pytest
import torch
from torch import nn

import hpcrl as library
from builders import collected, collector_for, device_source, learner_for, lease_of
from harness import DQN, PPO, configured, serial, toy
from hpcrl import RunError
from hpcrl.algos import Algorithm, OnPolicyConfig, SequenceConfig, Sequences
from hpcrl.algos.dqn import DQN as BuiltInDQN
from hpcrl.config.validation import resolved
from hpcrl.learning.unrolls import Unrolls


class Dreaming(Algorithm):
    Config = SequenceConfig

    def build(self, model):
        return nn.Linear(1, 1)

    def outputs(self, observation, memory):
        return torch.zeros(len(observation["observation"]), self.spec.actions.outputs), None

    def explore(self, observation, memory, acting):
        return {"action": self.random_actions(observation, acting.rng)}, None

    def prepare(self, trainer):
        self.replay = trainer.make_replay()

    def learn(self, unrolls, trainer):
        yield {}


@pytest.mark.parametrize("length", [1, 5, 23])
def test_sequences_of_any_length_begin_at_any_step(length):
    algo = dict(name=Dreaming, unroll_steps=4, sequence_steps=23, n_step=1)
    config = resolved(configured(DQN, env=toy("Counting", length=6), algo=algo))
    (algorithm, trainer), collector = learner_for(config), collector_for(config)
    for _ in range(3):
        algorithm.replay.add(Unrolls.from_packed(collector.fill(lease_of(4))[0], trainer.device))
    drawn = algorithm.replay.sequences(np.arange(48), length)
    seen, following = (drawn.observations.every(after=after)["observation"] for after in (False, True))
    time = seen[:, 1].view(48, length)
    starts = torch.tensor([4 * turn + step for turn in range(3) for _ in range(4) for step in range(4)])
    assert (time == (starts[:, None] + torch.arange(length)) % 6).all()
    assert (following[:, 1] == seen[:, 1] + 1).all()
    assert (drawn.first == (time == 0)).all()
    one_earlier = algorithm.replay.sequences(np.arange(0, 48, 4), 2).steps["action"][:, 0]
    assert (drawn.previous_action[1::4, 0] == one_earlier * ~drawn.first[1::4, 0]).all()
    with pytest.raises(RunError, match=r"reads 24 steps in a row .* algo\.sequence_steps"):
        algorithm.replay.sequences(np.arange(2), 24)


class TwoReplays(BuiltInDQN):
    def prepare(self, trainer):
        super().prepare(trainer)
        self.doubled = trainer.make_replay(capacity=128)

    def learn(self, unrolls, trainer):
        if len(self.doubled):  # before anything is added, so that a resumed run reads what was saved
            rewards = [trainer.read(source.draw()).reward.mean() for source in (trainer, self.doubled)]
            trainer.log(first=rewards[0], second=rewards[1], held=len(self.doubled))
        yield from super().learn(unrolls, trainer)
        unrolls.steps["reward"] = 2 * unrolls.steps["reward"]
        self.doubled.add(unrolls)


def test_each_of_several_replays_is_drawn_from_and_saved():
    serial(DQN, algo=dict(name=TwoReplays, n_step=1), stop=dict(env_steps=256))
    status = library.resume("run", overrides={"stop.env_steps": 320}, check=False)
    last = library.metrics("run")[-1]
    assert (last["first"], last["second"], last["held"]) == (1, 2, 128)
    assert (status.replay_size, status.warnings) == (320 + 128, [])


class Tally(nn.Module):
    """It counts an episode's steps, and keeps its last two observations."""

    def __init__(self):
        super().__init__()
        self.state_size = {"count": 1, "window": {"seen": (2, 2)}}
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, observation, state):
        seen = torch.cat([state["window"]["seen"][:, 1:], observation["observation"][:, None]], 1)
        return {"count": state["count"] + 1, "window": {"seen": seen}}


class Counting(Algorithm):
    Config = OnPolicyConfig

    def build(self, model):
        return Tally()

    def outputs(self, observation, memory):
        state = self.model(observation, memory.state)
        return torch.cat([state["count"], 2.5 + 0 * state["count"], 0 * state["count"]], 1)[
            :, : self.spec.actions.outputs
        ], state

    def explore(self, observation, memory, acting):
        outputs, state = self.outputs(observation, memory)
        return {"action": outputs.argmax(1), "count": memory.state["count"][:, 0]}, state

    def prepare(self, trainer):
        pass

    def learn(self, unrolls, trainer):
        yield {}


COUNTING = PPO | dict(algo=dict(name=Counting, unroll_steps=4, batch_steps=32), env=toy("Counting", length=6))


@pytest.mark.parametrize("in_rank", [False, True])
def test_a_tree_of_state_is_carried_reset_and_stored(in_rank):
    sections = dict(env=dict(factory="toy_tensors:Clocks"), learner=dict(envs=4)) if in_rank else {}
    base = COUNTING | dict(env={}) if in_rank else COUNTING
    config = resolved(configured(base, **sections))
    unrolls = device_source(config)[0].take()[0] if in_rank else collected(config, 8)
    time = unrolls.observations.every()["observation"][:, 0 if in_rank else 1].view(8, 4)
    assert (unrolls.steps["count"] == time).all()
    assert (unrolls.first == (time == 0)).all()
    state = Sequences(unrolls, learner_for(config)[1]).memory.state
    assert (state["count"][:, 0] == time[:, 0]).all()
    assert (time[:, 0].max() > 0, state["window"]["seen"].shape) == (True, (8, 2, 2))


def test_a_policy_with_a_tree_of_state_is_played_and_exported():
    serial(COUNTING, stop=dict(updates=1))
    policy = library.load_policy("run")
    assert [policy([0, 0]) for _ in range(4)] == [1, 1, 0, 0]
    policy.export("policy.pt2")
    module, state, actions = torch.export.load("policy.pt2").module(), torch.zeros(2, 5), []
    for _ in range(4):
        action, state = module(torch.zeros(2, 2), state)
        actions.append(action[0].item())
    assert actions == [1, 1, 0, 0]


@pytest.mark.parametrize(("name", "n_step"), [("dqn", 1), ("dqn", 3), ("r2d2", 2)])
def test_a_ranks_own_steps_reach_the_replay_as_they_happened(name, n_step):
    algo = dict(name=name, n_step=n_step, unroll_steps=3, publish_every_steps=18, discount=0.5)
    env = dict(id=None, factory="toy_tensors:Clocks")
    config = configured(DQN, env=env, algo=algo, learner=dict(envs=3))
    (source, _), (algorithm, _) = device_source(config), learner_for(config)
    for _ in range(3):
        algorithm.replay.add(source.take()[0])
    drawn = algorithm.replay.transitions(np.arange(54), n_step, 0.5)
    time, env = drawn.observation["observation"].T
    steps = torch.tensor([6 * turn + step for turn in range(3) for _ in range(3) for step in range(6)])
    assert (time == steps % (env + 2)).all()
    summed = torch.minimum(env + 2 - time, torch.tensor(n_step))
    assert (drawn.next_observation["observation"][:, 0] == time + summed).all()
    assert (drawn.reward[:, 0] == 2 - 2 * 0.5**summed).all()
    assert (drawn.discount == 0.5**summed * ~((time + summed == env + 2) & (env % 2 == 0))).all()


def test_every_second_batch_of_those_read_together_covers_the_replay():
    config = configured(DQN, algo=dict(batch_size=8, n_step=1, unroll_steps=4))
    (algorithm, trainer), collector = learner_for(config), collector_for(config)
    for _ in range(4):
        algorithm.replay.add(Unrolls.from_packed(collector.fill(lease_of(4))[0], trainer.device))
    second = [algorithm.replay.draw(2).place[8:] for _ in range(800)]
    counts = np.bincount(np.concatenate(second), minlength=64)
    assert 60 < counts.min() <= counts.max() < 140  # 100 each


class Thawing(BuiltInDQN):
    def prepare(self, trainer):
        next(self.model.parameters()).requires_grad_(False)
        super().prepare(trainer)

    def learn(self, unrolls, trainer):
        self.model.requires_grad_(True)
        yield from super().learn(unrolls, trainer)


def test_unfreezing_a_part_that_no_optimiser_has_is_an_error():
    with pytest.raises(RunError, match="has been unfrozen, but no optimiser trains it"):
        serial(DQN, algo=dict(name=Thawing))
