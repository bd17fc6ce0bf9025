"""What a team's training may read or change beyond what its agents act on: privileged keys and goals."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import hpcrl as library
from builders import collected, collector_for, learner_for
from harness import ALGORITHMS, configured, serial
from hpcrl import InputError
from hpcrl.algos import Draw, Trainer
from hpcrl.checks.env import try_env
from hpcrl.checks.goals import measure_horizon
from hpcrl.comm.collective import Collective
from hpcrl.envs.goal_fields import Goals
from hpcrl.learning.factory import make_algorithm
from hpcrl.models.encoder import example_observation
from hpcrl.spaces.teams import ACTIVE

MAPPO, QMIX = ALGORITHMS["mappo"], ALGORITHMS["qmix"]
BOX = spaces.Box(-99, 99, (1,))


class Walkers(ParallelEnv):
    """Agent n achieves 10 * n + the step, and never its goal. `brief`, of another group, leaves in step 2."""

    possible_agents: ClassVar = ["first", "brief", "last"]
    metadata: ClassVar = {}
    state_space = BOX

    def __init__(self, keys=()):
        self.keys = ["achieved_goal", "desired_goal", *keys]

    def observation_space(self, agent):
        return spaces.Dict(dict.fromkeys(self.keys, BOX))

    def action_space(self, agent):
        return spaces.Discrete(2 + (agent == "brief"))

    def state(self):
        return np.float32([self.steps])

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self._seen(), {}

    def step(self, actions):
        self.steps += 1
        seen, left = self._seen(), {agent: agent == "brief" and self.steps == 2 for agent in actions}
        self.agents = [agent for agent in actions if not left[agent] and self.steps < 4]
        return seen, dict.fromkeys(actions, -1.0), left, dict.fromkeys(actions, self.steps == 4), {}

    def _seen(self):
        return {
            agent: dict.fromkeys(self.keys, np.float32([-1]))
            | dict(achieved_goal=np.float32([10 * self.possible_agents.index(agent) + self.steps]))
            for agent in self.agents
        }

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class Leavers(Walkers):
    """An agent leaves at a goal below 10, which only `first` achieves, or of 4 more than a ten."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return ((achieved_goal == desired_goal) & ((desired_goal < 10) | (desired_goal % 10 == 4))).all(-1)


class Misjudged(Walkers):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 3 * super().compute_reward(achieved_goal, desired_goal, info)


def walkers(base, kind="Walkers", keys=(), **sections):
    return configured(base, env=dict(factory=f"{__name__}:{kind}", kwargs=dict(keys=keys)), **sections)


def read_by(function, spec):
    """The agents' keys, and the global state as "whole", on which a function of observations depends."""
    seen = {name: field.requires_grad_() for name, field in example_observation(spec, 2).items()}
    function(seen).square().sum().backward()
    read = {name for name, field in seen.items() if field.grad is not None} - {ACTIVE}
    return {"whole" if name == "observation.state" else name.rpartition(".")[2] for name in read}


@pytest.mark.parametrize("base", [MAPPO, QMIX], ids=["mappo", "qmix"])
@pytest.mark.parametrize(
    ("keys", "model", "hidden"),
    [
        (["secret", "state"], dict(critic_only=["secret"]), {"secret"}),
        (["state"], dict(critic_only=["state"]), {"state"}),
        (["critic", "priv"], dict(actor_sees=["priv"]), {"critic"}),
    ],
)
def test_only_the_critic_reads_the_agents_privileged_keys(base, keys, model, hidden):
    algorithm, _ = learner_for(walkers(base, keys=keys, model=model))
    network, every = algorithm.model, {"achieved_goal", "desired_goal", *keys}

    def value(seen):
        return network(seen).value if base is MAPPO else network.value_mixer(torch.ones(2, 3), seen)

    assert read_by(lambda seen: network.policy(seen)[0], algorithm.spec) == every - hidden
    assert read_by(value, algorithm.spec) == every | {"whole"}


@pytest.mark.parametrize(("keys", "is_shared"), [([], True), (["critic"], False)])
def test_a_shared_critic_reads_the_policys_features_unless_it_must_see_more(keys, is_shared):
    mappo, _ = learner_for(walkers(MAPPO, keys=keys, model=dict(shared=True)))
    mappo.model(example_observation(mappo.spec, 2)).value.sum().backward()
    assert {weight.grad is not None for weight in mappo.model.trunk.parameters()} == {is_shared}
    assert (mappo.model.critic_encoder is None) == is_shared


def knowing(observations):
    return {agent: int(seen["critic"][0] < 0) for agent, seen in observations.items()}


def test_a_script_sees_privileged_keys_and_its_clone_needs_none():
    env = dict(factory=f"{__name__}:Walkers", kwargs=dict(keys=["critic"]))
    algo = dict(expert=f"{__name__}:knowing", learning_rate=0.01)
    serial(ALGORITHMS["team_bc"], env=env, algo=algo, stop=dict(updates=4))
    assert library.load_policy("run")(Walkers().reset()[0]) == dict(first=1, brief=1, last=1)


HINDSIGHT = dict(hindsight="future", hindsight_share=1.0, hindsight_steps=4, unroll_steps=4)


def relabelled(config, on_device):
    """Yields each drawn step's number, the agents' new goals, its reward and discount, and who goes on."""
    envs = collector_for(config).envs
    trainer = Trainer(config, Collective(), torch.device("cpu"), envs=envs if on_device else None)
    trainer.prepare(qmix := make_algorithm(config, envs.spec))
    qmix.replay.add(collected(config, 4))
    batch = qmix.replay.read(qmix.replay.draw(size=256))
    before, after = Goals.of(batch.observation), Goals.of(batch.next_observation)
    assert before.desired[before.active & after.active].equal(after.desired[before.active & after.active])
    for row in range(256):
        goals = before.desired[row, before.active[row], 0].tolist()
        reward, discount = (round(values[row].item(), 2) for values in (batch.reward, batch.discount))
        yield (
            before.achieved[row, 0, 0].item() + 1,
            tuple(goals),
            reward,
            discount,
            after.active[row].sum().item(),
        )


@pytest.mark.parametrize("on_device", [False, True])
def test_each_agent_aims_at_what_it_achieved_at_one_later_step(on_device):
    """The agents' order is first, last, brief."""
    assert set(relabelled(walkers(QMIX, algo=HINDSIGHT), on_device)) == {
        (1, (1, 21, 11), 0, 0.99, 3),
        *((1, (later, 20 + later, -1), -1, 0.99, 3) for later in (2, 3, 4)),  # `brief` has left by then
        (2, (-1, -1, -1), -1, 0.99, 2),  # what `brief` achieved as it left is not known
        (3, (3, 23), 0, 0.99, 2),
        (3, (4, 24), -0.67, 0.99, 2),
        (4, (4, 24), 0, 0.99, 2),
    }


@pytest.mark.parametrize("on_device", [False, True])
def test_a_new_goal_makes_an_agent_leave_and_the_last_ends_the_episode(on_device):
    reached = {
        step for step in relabelled(walkers(QMIX, "Leavers", algo=HINDSIGHT), on_device) if not step[2]
    }
    assert reached == {(1, (1, 21, 11), 0, 0.99, 2), (3, (3, 23), 0, 0.99, 1), (4, (4, 24), 0, 0, 0)}


def test_qmix_learns_from_the_relabelled_steps():
    algo = HINDSIGHT | dict(hindsight="final", mixer="vdn", discount=0.5, loss="squared")
    config = walkers(QMIX, algo=algo)
    vdn, trainer = learner_for(config)
    for network, value in (vdn.model, 1), (vdn.target, 10):
        for head in network.heads:
            head[-1].weight.data.zero_()
            head[-1].bias.data.fill_(value)
    trainer.draw, trainer.updates_due, trainer.updates = lambda: Draw(np.arange(4), None), lambda: 1, 1
    errors = np.array([-1 + 15 - 3, -1 + 10 - 3, -2 / 3 + 10 - 2, 0 + 10 - 2])
    assert next(vdn.learn(collected(config, 4), trainer))["loss"].item() == pytest.approx((errors**2).mean())


@pytest.mark.parametrize("name", ["dqn", "qmix"])
def test_a_leagues_last_step_aims_at_the_side_that_the_player_chose(name):
    config = configured(
        ALGORITHMS[name] | dict(env=dict(factory="toy_sides:TwoSides")), algo=HINDSIGHT, league={}
    )
    algorithm, _ = learner_for(config)
    algorithm.replay.add(collected(config, 8))
    batch = algorithm.replay.read(algorithm.replay.draw(size=32))
    is_last = batch.discount == 0
    goals = Goals.of(batch.observation).desired.flatten()[is_last]
    assert goals.tolist() == (2 * batch.action.flatten()[is_last] - 1).tolist()
    assert batch.reward[is_last].tolist() == [1] * 16


def test_the_check_measures_a_teams_episodes_and_compares_its_rewards():
    assert measure_horizon(walkers(QMIX, algo=dict(hindsight="final"))) == 4
    assert try_env(walkers(QMIX, algo=HINDSIGHT), 16, forgiving=False).goal_problems == []
    with pytest.raises(InputError, match="-3 against -1"):
        try_env(walkers(QMIX, "Misjudged", algo=HINDSIGHT), 16, forgiving=False)


@pytest.mark.parametrize(
    ("base", "sections", "message"),
    [
        (QMIX, dict(algo=HINDSIGHT), "of one shape for all agents"),
        (QMIX, dict(algo=HINDSIGHT | dict(global_state=True)), r"state\(\) would keep the goals"),
        (QMIX, dict(algo=HINDSIGHT, model=dict(recurrent=True)), "a memory holds the goal"),
        (QMIX, dict(algo=dict(mixer="vdn"), model=dict(critic_only=["radar"])), "VDN only adds up"),
        (QMIX, dict(model=dict(shared=True)), "takes no model.shared"),
        (QMIX, dict(model=dict(critic_hidden=[8])), "takes no model.critic_hidden"),
        (MAPPO, dict(model=dict(critic_only=["sonar"])), "has only: observation, radar"),
        (MAPPO, dict(model=dict(critic_only=["radar"])), "nothing to see"),
    ],
)
def test_what_a_teams_training_cannot_use_is_refused(base, sections, message):
    with pytest.raises(InputError, match=message):
        learner_for(configured(base, **sections))
