import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from builders import collector_for, lease_of
from harness import DQN, configured
from hpcrl import InputError
from hpcrl.algos import Trainer
from hpcrl.client.checks.env import try_env
from hpcrl.comm.collective import Collective

ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"
LENGTH = 7


class Walk(gymnasium.Env):
    """It achieves [episode, step], and never its own goal. Its rules take one goal, as users write them."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(-1, np.inf, (2,)) for key in ("achieved_goal", "desired_goal")}
    )
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        return self.seen(), -1.0, False, self.time == LENGTH, {}

    def seen(self):
        return dict(achieved_goal=np.float32([self.episode, self.time]), desired_goal=np.float32([-1, -1]))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if np.linalg.norm(achieved_goal - desired_goal) < 0.5 else -1.0


class Batched(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=1) - 1.0


class Unpacking(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal[0] == desired_goal[0]) * (achieved_goal[1] == desired_goal[1]) - 1.0


class Ending(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())


class Shaped(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 5 * super().compute_reward(achieved_goal, desired_goal, info)


class OwnGoal(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, np.float32([-1, -1]), info)


class NeedsInfo(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["distance"]


class Unjudged(Walk):
    compute_reward = None


def config_for(env, **algo):
    settings = dict(hindsight="future", hindsight_steps=LENGTH, unroll_steps=4, discount=0.5) | algo
    return configured(DQN, env=dict(id=None, factory=env), algo=settings, collector=dict(envs=1))


def drawn(env, count=4000, **algo):
    """Transitions from unrolls that are shorter than an episode."""
    config = config_for(env, **algo)
    replay, collector = (
        Trainer(config, Collective(), torch.device("cpu")).make_replay().storage,
        collector_for(config),
    )
    for _ in range(LENGTH):
        replay.add(collector.fill(lease_of(1))[0])
    before = replay.ring.take(slice(LENGTH)).to_arrays()
    before = {name: array.copy() for name, array in before.items()}
    batch = replay.transitions(replay.sample(count, np.random.default_rng(0))[0], 1, 0.5)
    np.testing.assert_equal(replay.ring.take(slice(LENGTH)).to_arrays(), before)
    return batch


@pytest.mark.parametrize("env", [Walk, Batched, Unpacking, Ending])
def test_future_goals_come_evenly_from_the_rest_of_the_episode_with_their_rewards(env):
    batch = drawn(env)
    goal, reached = batch.observation[DESIRED], batch.next_observation[ACHIEVED]
    assert (goal == batch.next_observation[DESIRED]).all()
    changed, is_hit = goal[:, 0] > 0, (goal == reached).all(1)
    assert changed.mean() == pytest.approx(0.8, abs=0.03)
    assert (goal[changed, 0] == reached[changed, 0]).all()
    for time in range(1, LENGTH + 1):
        counts = np.bincount(goal[changed & (reached[:, 1] == time), 1].astype(int), minlength=LENGTH + 1)
        np.testing.assert_allclose(
            counts / counts.sum(), [0] * time + [1 / (8 - time)] * (8 - time), rtol=0.4
        )
    assert (batch.reward[:, 0] == is_hit - 1).all()
    assert (batch.discount == 0.5 * ~(is_hit & (env is Ending))).all()


@pytest.mark.parametrize("count", [1, 2, 500])
@pytest.mark.parametrize("steps", [3, LENGTH])
def test_the_final_goal_is_the_last_within_reach(steps, count):
    batch = drawn(Unpacking, count, hindsight="final", hindsight_share=1.0, hindsight_steps=steps)
    time = batch.observation[ACHIEVED][:, 1]
    assert (batch.observation[DESIRED][:, 1] == np.minimum(time + steps, LENGTH)).all()
    assert (batch.reward[:, 0] == (time == LENGTH - 1) - 1).all()


def test_a_check_warns_of_other_rewards_and_of_longer_episodes():
    def warnings(env, **algo):
        return " ".join(try_env(config_for(env, **algo), 32, forgiving=False).warnings)

    assert "compute_reward" not in warnings(Walk) and "hindsight" not in warnings(Walk)
    assert "compute_reward differs" in warnings(Shaped)
    assert "use its argument" in warnings(OwnGoal)
    assert "hindsight_steps has no effect without algo.hindsight" in warnings(Walk, hindsight=None)
    assert "raise algo.hindsight_steps" in warnings(Walk, hindsight_steps=3)


@pytest.mark.parametrize(
    ("env", "text"),
    [
        (Unjudged, "needs the method compute_reward"),
        (NeedsInfo, "an empty info"),
        ("toys:Counting", "a goal env"),
    ],
)
def test_an_env_that_cannot_be_relabelled_is_refused(env, text):
    with pytest.raises(InputError, match=text):
        try_env(config_for(env), 32, forgiving=True)
