"""Envs whose every observation says where it came from, and envs that go wrong on request."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from toy_spaces import AnySpaces  # noqa: F401


class Counting(gymnasium.Env):
    """Observes (episode, step) in one reused array. Even episodes terminate; odd ones are truncated."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length
        self.state = np.array([-1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.state[0] + 1 if seed is None else 0, 0
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        over, odd = self.state[1] == self.length, self.state[0] % 2 == 1
        return (
            self.state,
            float(self.state[1]),
            over and not odd,
            over and odd,
            {"at": {"step": self.state[1]}},
        )


class Chatty(Counting):
    def step(self, action):
        return *super().step(action)[:4], {"at": {"place": "home"}}


class Slow(gymnasium.Wrapper):
    """CartPole at under 1,000 steps a second, which leaves the cores to Slurm's daemons."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.001)
        return super().step(action)


class Paid(Counting):
    """Pays `reward` at each of four steps. After 100 steps it waits until the file `gate` exists.

    While it waits, it raises if there is a file of that name followed by the reward.
    """

    def __init__(self, reward=0, gate=None):
        super().__init__(length=4)
        is_in_check = Path(sys.argv[0]).stem == "preflight"  # which takes more than 100 steps
        self.reward, self.gate, self.steps = reward, None if is_in_check else gate, 0

    def step(self, action):
        self.steps += 1
        while self.gate and self.steps > 100 and not Path(self.gate).exists():
            assert not Path(f"{self.gate}{self.reward}").exists(), "the simulator fell over"
            time.sleep(0.1)
        observation, _, *rest = super().step(action)
        return observation, float(self.reward), *rest


class Simulated(gymnasium.Wrapper):
    """CartPole with a simulator in a session of its own, whose command line has `label`."""

    def __init__(self, label):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.simulator = subprocess.Popen(["sh", "-c", "sleep 600; :", label], start_new_session=True)


class Huge(gymnasium.Env):
    """Observes 3 MB of noise, or of black."""

    observation_space, action_space = spaces.Box(0, 255, (1000, 1000, 3), np.uint8), spaces.Discrete(2)

    def __init__(self, noise):
        self.image = np.random.default_rng(0).integers(0, 256 if noise else 1, (1000, 1000, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.image, {}

    def step(self, action):
        return self.image, 0.0, False, False, {}


class Mixed(gymnasium.Env):
    """A tree of observations, and actions that do not start at zero. Repeating the hint pays."""

    observation_space = spaces.Dict(
        hint=spaces.Discrete(2, start=5),
        more=spaces.Tuple([spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Box(-1, 1, (2, 2))]),
    )
    action_space = spaces.Discrete(2, start=5)

    def _observe(self):
        self.hint = 5 + int(self.np_random.integers(2))
        return dict(hint=self.hint, more=(np.zeros((40, 40, 3), np.uint8), np.zeros((2, 2), np.float32)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action == self.hint)
        return self._observe(), reward, True, False, {}


class Faulty(gymnasium.Wrapper):
    """CartPole with a fault: always from its tenth step on, or once each time that a trigger file appears."""

    def __init__(self, fault, trigger=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault, self.trigger, self.steps = fault, trigger, 0

    def _is_due(self):
        self.steps += 1
        if self.trigger is None:
            return self.steps >= 10
        try:
            Path(self.trigger).unlink()
        except FileNotFoundError:
            return False
        return True

    def step(self, action):
        observation, reward, *rest = super().step(action)
        match self._is_due() and self.fault:
            case "raise":
                raise ValueError("the simulator fell over")
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "die":
                os._exit(3)
            case "hang":
                threading.Event().wait()
            case "jitter":
                time.sleep(random.random() * 0.002)
            case "breakpoint":
                self.fault = None
                breakpoint()
            case "nan reward":
                reward = np.nan
            case "huge reward":
                reward = 1e30
            case "inf observation":
                observation[0] = np.inf
        return observation, reward, *rest


class Liar(Counting):
    """Breaks its spaces from the second step on."""

    def __init__(self, lie):
        super().__init__()
        self.lie = lie

    def step(self, action):
        observation, reward, *rest = super().step(action)
        lies = {"shape": np.zeros(3), "bounds": np.array([0, -5]), "text": "hello"}
        if observation[1] < 2:
            return observation, reward, *rest
        if self.lie == "old step":
            return observation, reward, False, {}
        return lies.get(self.lie, observation), [1, 2] if self.lie == "vector reward" else reward, *rest


def counting_vector(num_envs, mode):
    """Envs whose episodes have 3, 4, 5... steps. Gymnasium needs them not to reuse their array."""
    envs = [gymnasium.wrappers.TransformObservation(Counting(3 + i), np.copy, None) for i in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)


def vector_of(num_envs, kind, mode="NextStep", **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda: globals()[kind](**kwargs)] * num_envs, autoreset_mode=mode)


def old_gym(api):
    """Counting, as gym 0.21 or 0.26 would have it."""
    import gym

    class Old(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, np.inf, (2,)), gym.spaces.Discrete(2)
        inner = Counting(3)

        def step(self, action):
            observation, reward, terminated, truncated, _ = result = self.inner.step(action)
            old = observation, reward, terminated or truncated, {"TimeLimit.truncated": truncated}
            return old if api == 21 else result

    if api == 26:
        Old.reset = lambda self, seed=None, options=None: self.inner.reset(seed=seed)
    else:
        Old.seed = lambda self, seed: self.inner.state.fill(-1)
        Old.reset = lambda self: self.inner.reset()[0]
    return Old()


class Recall(gymnasium.Env):
    """Shows -1 or 1, and then 0 twice. The third action must say which it was."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), float(self.steps == 3 and action == self.cue), self.steps == 3, False, {}


class Aiming(gymnasium.Env):
    """The first action should equal the target. The reward comes a step later, so it needs bootstrapping."""

    observation_space = spaces.Box(-2, 2, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.miss = self.np_random.uniform(-1, 1), None
        return np.float32([self.target, 0]), {}

    def step(self, action):
        is_over, self.miss = self.miss is not None, self.miss or float(action[0] - self.target)
        return np.float32([self.miss, 1]), -is_over * self.miss**2, is_over, False, {}


class Panel(gymnasium.Env):
    """One step, with a point for each part of the action. The mask forbids the middle of the second dial."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        dials=spaces.MultiDiscrete([2, 3], start=[5, 5]),
        lever=spaces.Box(0, 10, (1,)),
        switches=spaces.MultiBinary(2),
    )

    def action_masks(self):
        return [1, 1, 1, 0, 1, 1, 1, 1, 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hint = int(self.np_random.integers(2))
        return self.hint, {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["dials"][1] != 6
        dials, switches = (
            action["dials"].tolist() == [5 + self.hint, 7],
            action["switches"].tolist() == [self.hint, 0],
        )
        return 0, dials + switches + 1 - abs(action["lever"][0] - 7) / 5, True, False, {}


class Picky(gymnasium.Env):
    """Allows one action in five, and says which in `info`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = self.np_random.integers(5)
        return 0, {"action_mask": np.arange(5) == self.allowed}

    def step(self, action):
        assert action == self.allowed
        observation, info = self.reset()
        return observation, 1.0, self.allowed == 0, False, info


class TwoRewards(gymnasium.Env):
    """Each action pays in its own channel."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)
    reward_space = spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, np.eye(2)[action], True, False, {}


class Relay(ParallelEnv):
    """Two teams pick numbers three times, and each seat is paid its team's lead. `b2` leaves early."""

    possible_agents = ["a1", "b1", "a2", "b2"]  # noqa: RUF012
    teams = [["a1", "a2"], ["b1", "b2"]]  # noqa: RUF012
    metadata = {}  # noqa: RUF012

    def __init__(self, odd_seat=False):
        self.odd_seat = odd_seat

    def observation_space(self, agent):
        return spaces.Discrete(5 if self.odd_seat and agent == "b1" else 4)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.round = self.possible_agents[:], 0
        return dict.fromkeys(self.agents, 0), {agent: {"action_mask": [1, 1, 0]} for agent in self.agents}

    def step(self, actions):
        assert list(actions.values()).count(2) == 0
        assert sorted(actions) == sorted(self.agents)
        self.round += 1
        lead = sum(action if agent[0] == "a" else -action for agent, action in actions.items())
        rewards = {agent: lead if agent[0] == "a" else -lead for agent in actions}
        left, late = {agent: agent == "b2" for agent in actions}, dict.fromkeys(actions, self.round == 3)
        self.agents = [agent for agent in self.agents if agent != "b2" and self.round < 3]
        return (
            dict.fromkeys(actions, self.round),
            rewards,
            left,
            late,
            {agent: {"action_mask": [1, 1, 0], "round": self.round} for agent in actions},
        )


def always_bet(observation):
    return 1


def always_one(observation, action_mask):
    return 1


def balance(observation):
    """An expert at CartPole."""
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def repeat_hint(observation):
    return observation["hint"]


class Echo(gymnasium.Env):
    """Pays `pay` for repeating the bit that it shows. The last step says whether all bits were repeated."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, length=4, pay=1.0, loudness=1.0):
        self.length, self.pay, self.loudness = length, pay, loudness

    def _observe(self):
        self.bit = self.np_random.integers(2)
        return np.float32([self.bit * self.loudness])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.hits = 0
        return self._observe(), {}

    def step(self, action):
        hit = bool(action == self.bit)
        self.steps, self.hits = self.steps + 1, self.hits + hit
        info = {"is_success": self.hits == self.length, "steps": self.steps}
        return self._observe(), self.pay * hit, self.steps == self.length, False, info


def scaled(env, by):
    return gymnasium.wrappers.TransformReward(env, lambda reward: by * reward)


def normalised(kind, num_envs):
    """Counting with episodes of three steps, under a reward normaliser at one of the places it can be."""

    def one():
        return gymnasium.wrappers.TransformObservation(Counting(3), np.copy, None)

    def each():
        return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.RecordEpisodeStatistics(one()))

    if kind == "around a vector env":
        return gymnasium.wrappers.vector.NormalizeReward(gymnasium.vector.SyncVectorEnv([one] * num_envs))
    vectors = {
        "in a vector env": gymnasium.vector.SyncVectorEnv,
        "in a subprocess": gymnasium.vector.AsyncVectorEnv,
    }
    return vectors[kind]([each] * num_envs) if kind in vectors else each()


class Levels(Echo):
    """Counts through its levels whatever the seed, and draws its step as a shade of grey."""

    level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)[0] * 0 + 1 / self.level, {}

    def render(self):
        return np.full((8, 8, 3), 40 * self.steps, np.uint8)


class Unseeded(Echo):
    """Its episodes are random, by a generator that no seed reaches."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] * 0 + np.random.default_rng().random(), {}


def balance_until_killed(observation):
    if Path("data.h5").exists() and Path("data.h5").stat().st_size > 200_000:
        os.kill(os.getpid(), signal.SIGKILL)
    return balance(observation)
