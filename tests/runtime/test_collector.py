"""What a collector simulates, and what it says about it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toys
from builders import as_tensors, collector_for, lease_of
from harness import DQN, PPO, configured, serial, toy
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.comm.messages import Weights
from hpcrl.models import to_arrays
from hpcrl.roles.envs import first_env_index
from hpcrl.store import weights


@pytest.mark.parametrize("collector", [dict(envs=100), dict(envs=5), dict(envs=6, count=3)], ids=str)
def test_every_simulated_step_is_learned_from(collector, monkeypatch):
    calls, step = [], toys.Echo.step
    monkeypatch.setattr(toys.Echo, "step", lambda *given: calls.append(1) or step(*given))
    collectors = collector_for(configured(PPO, env=toy("Echo"), collector=collector))
    for version, size in enumerate(collectors._config.cadence.lease_sizes(0, 1, collector["envs"]) * 3):
        calls.clear()
        collectors.version = version
        unrolls, stats = collectors.fill(lease_of(size, oldest=version, version=version))
        assert (len(calls), stats.means()["discarded_share"]) == (len(unrolls) * 16, 0)


def test_envs_that_take_turns_go_on_where_they_waited():
    collector = collector_for(configured(PPO, env=toy("Counting", length=99), collector=dict(envs=24)))
    firsts = [collector.fill(lease_of(8))[0].steps["reward"][:, 0, 0] for _ in range(6)]
    assert np.array(firsts).tolist() == [[1] * 8] * 3 + [[17] * 8] * 3


class Numbered(toys.Counting):
    """It shows its number and all its steps so far, and pays the last action. Episodes have five steps."""

    observation_space = toys.gymnasium.spaces.Box(0, np.inf, (2,))

    def __init__(self, env_index):
        self.index, self.steps = env_index, 0

    def reset(self, *, seed=None, options=None):
        return np.float32([self.index, self.steps]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.index, self.steps]), float(action), False, self.steps % 5 == 0, {}


@settings(max_examples=20)
@given(n_step=st.integers(1, 7), sizes=st.lists(st.integers(1, 5), min_size=8, max_size=8))
def test_unrolls_that_overlap_lose_and_repeat_no_step_when_their_envs_take_turns(n_step, sizes):
    algo = dict(n_step=n_step, unroll_steps=3, publish_every_steps=3)
    collector = collector_for(
        configured(DQN, env=dict(id=None, factory=Numbered), algo=algo, collector=dict(envs=5))
    )
    actions, begun = {}, {}
    for version, size in enumerate(sizes):
        collector.version = version
        unrolls = as_tensors(collector.fill(lease_of(size, oldest=version, version=version))[0])
        assert unrolls.origin["version"].tolist() == [version] * size
        seen, following = (
            unrolls.observations.every(after=after)["observation"].view(size, -1, 2)
            for after in (False, True)
        )
        assert (following[..., 1] == seen[..., 1] + 1).all()
        assert (unrolls.first == (seen[..., 1] % 5 == 0)).all()
        assert (unrolls.steps["reward"][..., 0] == unrolls.steps["action"]).all()
        for row, env in enumerate(seen[:, 0, 0].tolist()):
            start = begun[env] = begun.get(env, -3) + 3
            assert seen[row].tolist() == [[env, start + t] for t in range(3 + n_step - 1)]
            for t, action in enumerate(unrolls.steps["action"][row].tolist(), start):
                assert actions.setdefault((env, t), action) == action
                assert unrolls.previous_action[row, t - start] == (actions[env, t - 1] if t % 5 else 0)


def test_a_vector_env_that_would_waste_steps_is_refused_or_shown():
    sections = dict(env=toy("vector_of", kind="Echo", mode="SameStep"), collector=dict(envs=32))
    with pytest.raises(InputError, match=r"Lower collector\.envs .* algo\.batch_steps=512"):
        try_env(configured(PPO, **sections), 8, forgiving=False)
    assert "discarded_share" in serial(PPO, stop=dict(env_steps=1024), **sections).warnings[0]


def test_no_two_roles_share_an_env_index():
    config = configured(PPO, inference=dict(count=2), eval=dict(episodes=3, envs=dict(a={}, b={})))
    roles = dict(learner=(1, 1), inference=(2, 1), evaluator=(3, 3), collector=(5, 4))
    indices = [
        first_env_index(config, kind, number) + env
        for kind, (count, envs) in roles.items()
        for number in range(count)
        for env in range(envs)
    ]
    assert indices == list(range(16, 16 + 32))


@pytest.mark.parametrize("base", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_collector_acts_with_the_weights_that_its_lease_names(base):
    collector = collector_for(configured(base))
    collector.load(Weights(1, weights.encode(to_arrays(collector._network.algorithm.model.state_dict()))))
    assert [collector.needs_weights(lease_of(1, version=version)) for version in (1, 2)] == [False, True]
