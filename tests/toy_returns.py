"""Envs and wrappers whose returns are known, and easy to report wrongly."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

_NOTHING = np.zeros(1, np.float32)


class _Toy(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return _NOTHING, {}


class Arcade(_Toy):
    """Three lives of four steps, and 10 points a step."""

    def step(self, action):
        self.age += 1
        return _NOTHING, 10.0, self.age == 12, False, {"lives": 3 - self.age // 4}


class EpisodicLifeEnv(gym.Wrapper):
    lives = 0

    def reset(self, **options):
        if self.lives:
            return _NOTHING, {}
        self.lives = 3
        return self.env.reset(**options)

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        has_died, self.lives = info["lives"] < self.lives, info["lives"]
        return seen, reward, terminated or has_died, truncated, info


class ClipRewardEnv(gym.RewardWrapper):
    def reward(self, reward):
        return np.sign(reward)


def arcade(recorded=True):
    game = gym.wrappers.RecordEpisodeStatistics(Arcade()) if recorded else Arcade()
    return ClipRewardEnv(EpisodicLifeEnv(game))


def arcades(num_envs, mode):
    return SyncVectorEnv([arcade] * num_envs, autoreset_mode=AutoresetMode(mode))


class Long(_Toy):
    def __init__(self, length=None):
        self.length = length

    def step(self, action):
        self.age += 1
        return _NOTHING, -1.0, self.age == self.length, False, {"is_success": self.age == self.length}


class Channels(_Toy):
    """Episodes of two steps, which pay 1 and 3 in two channels at each."""

    reward_space = gym.spaces.Box(0, 3, (2,))

    def step(self, action):
        self.age += 1
        return _NOTHING, np.array([1.0, 3.0]), self.age == 2, False, {}


class Summed(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward[0] + reward[1]


def clipped_then_summed(num_envs):
    return SyncVectorEnv([lambda: Summed(ClipRewardEnv(Channels()))] * num_envs)


class Listed(Channels):
    def step(self, action):
        seen, reward, *others = super().step(action)
        return seen, reward.tolist(), *others


class RewardSignal(gym.RewardWrapper):
    """Part of the task, and it knows only the rewards that Arcade gives."""

    def reward(self, reward):
        return {10: 20.0}[reward]


class BatteryLifeWrapper(RewardSignal):
    pass


class Brittle(Arcade):
    """Fails once it has been reset ten times."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        assert self.resets < 10
        return super().reset(**options)


class Staggered:
    """A tensor env whose episodes return 10, except that a reset sets its clocks at random."""

    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device

    def reset(self, seed=None):
        self.age = torch.randint(10, (self.num_envs,))
        return torch.zeros(self.num_envs, 1), {}

    def step(self, action):
        self.age = (self.age + 1) % 10
        late = self.age == 0
        return torch.zeros(self.num_envs, 1), torch.ones(self.num_envs), torch.zeros_like(late), late, {}


class ClipRewardTensors:
    def __init__(self, env):
        self.env = env
        self.reset = env.reset

    def step(self, action):
        result = self.env.step(action)
        result[1].clamp_(max=0.5)
        return result


class StaggeredVector(VectorEnv):
    """The same in NumPy, with Gymnasium's reset at the next step."""

    single_observation_space, single_action_space = _Toy.observation_space, _Toy.action_space

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        self.age = np.random.default_rng(seed).integers(10, size=self.num_envs)
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.age = (self.age + 1) % 11
        seen, never = np.zeros((self.num_envs, 1), np.float32), np.zeros(self.num_envs, bool)
        return seen, (self.age > 0) * 1.0, never, self.age == 10, {}


class Noise(_Toy):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        self.age += 1
        return np.float32([self.np_random.normal()]), self.np_random.normal(), self.age > 5, False, {}


class Levels(Noise):
    """Goes through its levels in turn, which shows in the reward, or beside seeded noise."""

    observation_space, level = gym.spaces.Box(-np.inf, np.inf, (2,)), 0

    def __init__(self, shown):
        self.shown = shown

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)

    def step(self, action):
        (noise,), *_ = super().step(action)
        seen = np.float32([noise, self.level * self.shown])
        return seen, float(self.level * (not self.shown)), self.age > 5, False, {}


class Centred(gym.ObservationWrapper):
    count, mean = 0, 0.0

    def observation(self, observation):
        self.count += 1
        self.mean = self.mean + (observation - self.mean) / self.count
        return observation - self.mean


class OverLargest(gym.RewardWrapper):
    largest = 1e-3

    def reward(self, reward):
        self.largest = max(self.largest, abs(reward))
        return reward / self.largest


class Smoothed(gym.ObservationWrapper):
    """Keeps state, but only within an episode."""

    def reset(self, **options):
        self.before = 0.0
        return super().reset(**options)

    def observation(self, observation):
        self.before = (self.before + observation) / 2
        return self.before


class Jitter(gym.ObservationWrapper):
    def __init__(self, env, seed=None):
        super().__init__(env)
        self.rng = np.random.default_rng(seed)

    def observation(self, observation):
        return observation + np.float32(self.rng.normal())


class Novelty(gym.Wrapper):
    """A bonus for exploring, which must remember earlier episodes."""

    visits = 0

    def step(self, action):
        seen, reward, *others = self.env.step(action)
        self.visits += 1
        return seen, reward + 1 / self.visits, *others
