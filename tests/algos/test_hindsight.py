from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import hpcrl as library
from builders import collector_for, lease_of
from harness import DQN, configured, serial
from hpcrl import InputError
from hpcrl.algos import Trainer
from hpcrl.checks.env import try_env
from hpcrl.checks.goals import measure_horizon
from hpcrl.client.sweep_folders import Wanted, run_folders
from hpcrl.comm.collective import Collective
from hpcrl.config.fields import merged
from hpcrl.store.rundir import RunDir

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


class Timed(Walk):
    """Its episodes take turns to have each of these lengths, and end with the given flag."""

    def __init__(self, lengths, flag="truncated"):
        self.lengths, self.flag = lengths, flag

    def step(self, action):
        self.time += 1
        is_over = self.time == self.lengths[self.episode % len(self.lengths)]
        return (
            self.seen(),
            -1.0,
            is_over and self.flag == "terminated",
            is_over and self.flag == "truncated",
            {},
        )


class Track(Walk):
    """It walks on by 1, and has no compute_terminated. Its goal lies 2.25 or 20 from the start."""

    is_ended_by_goal = True

    def seen(self):
        goal = 2.25 if self.episode % 2 else 20
        return dict(achieved_goal=np.float32([0, self.time]), desired_goal=np.float32([0, goal]))

    def step(self, action):
        self.time += 1
        reward = self.compute_reward(*self.seen().values(), {})
        return self.seen(), reward, (reward >= 0 and self.is_ended_by_goal) or self.time == LENGTH, False, {}


class DenseTrack(Track):
    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = np.linalg.norm(achieved_goal - desired_goal)
        return 10 * (distance < 0.5) - distance


class OpenTrack(Track):
    is_ended_by_goal = False


class Grazing(Track):
    """Its first step misses the goal by less than float32 can tell, and its second reaches it."""

    def seen(self):
        return dict(achieved_goal=np.float64([0, self.time]), desired_goal=np.float64([0, 1.5 + 1e-9]))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if np.linalg.norm(achieved_goal - desired_goal) <= 0.5 else -1.0


class MovingOn(Walk):
    """It pays for reaching its goal, and shows the next one in the same step."""

    def seen(self):
        return dict(achieved_goal=np.float32([0, self.time]), desired_goal=np.float32([0, self.time + 1]))

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, 0.0, *rest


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


@pytest.mark.parametrize(
    ("env", "infers", "ends"),
    [(Track, True, True), (DenseTrack, True, True), (OpenTrack, True, False), (Track, False, False)],
)
def test_a_new_goal_ends_the_episode_if_the_real_one_does(env, infers, ends):
    batch = drawn(env, hindsight_share=1.0, hindsight_infers_ends=infers)
    reached = batch.next_observation[ACHIEVED]
    is_hit = (batch.observation[DESIRED] == reached).all(1)
    went_on = np.isin(reached[:, 1], [1, 3, 4, 5, 6])
    assert (is_hit & went_on).any()
    assert (batch.discount == 0.5 * ~(is_hit & ends))[went_on].all()


def test_a_goal_that_rounds_to_the_other_side_of_the_threshold_breaks_no_rule():
    assert not try_env(config_for(Grazing), 40, forgiving=False).goal_problems
    batch = drawn(Grazing, hindsight_share=1.0)
    is_first = batch.next_observation[ACHIEVED][:, 1] == 1
    assert set(zip(batch.reward[is_first, 0], batch.discount[is_first], strict=True)) == {(0, 0), (-1, 0.5)}


def unmeasured(strategy, limit=None, **kwargs):
    env = dict(id=None, factory=Timed, kwargs=kwargs, max_episode_steps=limit)
    return configured(DQN, env=env, algo=dict(hindsight=strategy))


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        (dict(strategy="final", lengths=[300]), 300),
        (dict(strategy="final", lengths=[3, 120, 40], flag="terminated"), 120),
        (dict(strategy="final", lengths=[5], limit=80), 80),
        (dict(strategy="future", lengths=list(range(10, 31)), flag="terminated"), 60),
    ],
)
def test_the_horizon_covers_the_episodes(config, steps):
    assert measure_horizon(unmeasured(**config)) == steps


@pytest.mark.parametrize(
    ("lengths", "limit", "text"),
    [
        ([0], None, "none ended within 5,000"),
        (list(range(10, 40)), None, "met no time limit"),
        ([5], 10**6, "limit is 1,000,000"),
    ],
)
def test_episodes_of_unknown_length_are_refused(lengths, limit, text):
    with pytest.raises(InputError, match=f"{text}.*algo.hindsight_steps"):
        measure_horizon(unmeasured("final", limit, lengths=lengths, flag="terminated"))


BITS = merged(
    DQN,
    dict(
        env=dict(id=None, factory="hpcrl.games.bit_flipping:BitFlipping", kwargs=dict(bits=6)),
        algo=dict(hindsight="final"),
    ),
)


def test_a_run_stores_its_measured_horizon_and_goes_on_with_it():
    for steps in 128, 256:
        assert serial(BITS, stop=dict(env_steps=steps)).replay_size == steps
        assert RunDir.open("run").config().algo.hindsight_steps == 6
    assert run_folders(Path(), [Wanted(configured(BITS), "seed=0")], ["seed"]) == [Path("run")]


@pytest.mark.slow
def test_all_trials_of_a_search_get_the_horizon():
    tune = dict(trials=2, parallel=1, metric="train/return", space={"algo.discount": [0.5, 0.9]})
    library.tune(BITS | dict(tune=tune, stop=dict(env_steps=128)), run_dir="search", serial=True, check=False)
    assert [run.config().algo.hindsight_steps for run in RunDir.within(Path("search"))] == [6, 6]


def test_a_run_that_has_begun_is_warned_of_other_rewards_and_of_longer_episodes():
    def warnings(env, **algo):
        return " ".join(try_env(config_for(env, **algo), 32, forgiving=False, is_new=False).warnings)

    for env in Walk, MovingOn, DenseTrack:
        assert "compute_reward" not in warnings(env) and "hindsight" not in warnings(env)
    assert "compute_reward differs" in warnings(Shaped)
    assert "use its argument" in warnings(OwnGoal)
    assert "hindsight_steps has no effect without algo.hindsight" in warnings(Walk, hindsight=None)
    assert "raise algo.hindsight_steps" in warnings(Walk, hindsight_steps=3)


@pytest.mark.parametrize(
    ("env", "text"),
    [
        (Unjudged, "needs the method compute_reward"),
        (Shaped, r"differs from the reward of step\(\): -5 against -1"),
        (OwnGoal, "use its argument"),
        (NeedsInfo, "an empty info"),
        ("toys:Counting", "a goal env"),
    ],
)
def test_an_env_that_cannot_be_relabelled_is_refused(env, text):
    with pytest.raises(InputError, match=text):
        try_env(config_for(env), 32, forgiving=True)
