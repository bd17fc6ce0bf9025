"""Envs with the slips and conventions that could train silently."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv


class Gate(gymnasium.Env):
    """It shows the time, and gives a mask at the times in `masked`. An episode has four steps."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def __init__(self, masked=(2,), mask=(1, 0)):
        self.masked, self.mask = masked, np.array(mask)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._tell()

    def _tell(self):
        return np.float32([self.time]), {"action_mask": self.mask} if self.time in self.masked else {}

    def step(self, action):
        self.time += 1
        observation, info = self._tell()
        return observation, float(action), self.time == 4, False, info


def gates(num_envs, mode="SameStep", **kwargs):
    return SyncVectorEnv([lambda: Gate(**kwargs)] * num_envs, autoreset_mode=AutoresetMode(mode))


def gates_in_tensors(num_envs, device):
    envs = gates(num_envs, "NextStep", masked=())
    envs.device = device
    return envs


def bytes_in_subprocesses(value):
    space = spaces.Box(0, 255, (1,), np.uint8)
    return AsyncVectorEnv(
        [lambda: gymnasium.wrappers.TransformObservation(Gate(), lambda x: x + value, space)]
    )


class TensorGate:
    """A Gate in tensors. It does not reset itself after the flag that `forgets` names."""

    single_observation_space, single_action_space = Gate.observation_space, Gate.action_space

    def __init__(self, num_envs, device, masked=(2,), mask=(1, 0), forgets=None):
        self.num_envs, self.device = num_envs, device
        self.masked, self.forgets = masked, forgets
        self.mask = torch.tensor(mask).expand(num_envs, 2)

    def reset(self, seed=None):
        self.time = 0
        return self._tell()

    def _tell(self):
        extras = {"action_mask": self.mask} if self.time in self.masked else {}
        return torch.full((self.num_envs, 1), self.time), extras

    def step(self, action):
        self.time += 1
        ends = self.time >= 4
        flags = [ends, False]
        if self.forgets:  # a lapse after termination still ends at a time limit
            flags = [ends, self.time == 20] if self.forgets == "terminated" else [False, ends]
        if ends and (not self.forgets or all(flags)):
            self.time = 0
        observation, extras = self._tell()
        return observation, action.float(), *(torch.full((self.num_envs,), flag) for flag in flags), extras


class TensorValues(TensorGate):
    def __init__(self, num_envs, device, space, value):
        super().__init__(num_envs, device, masked=())
        self.value = value
        self.single_observation_space = {
            "bytes": spaces.Box(0, 255, (1,), np.uint8),
            "image": spaces.Box(0, 255, (36, 36), np.uint8),
            "number": spaces.Discrete(3),
        }[space]

    def _tell(self):
        return torch.full((self.num_envs, *self.single_observation_space.shape), self.value), {}


class Groups(Gate):
    def __init__(self, keys):
        super().__init__(masked=())
        self.observation_space = spaces.Dict([(key, Gate.observation_space) for key in keys])

    def _tell(self):
        return dict.fromkeys(self.observation_space, super()._tell()[0]), {}


class TensorGroups(TensorGate):
    def __init__(self, num_envs, device, keys):
        super().__init__(num_envs, device, masked=())
        self.single_observation_space = Groups(keys).observation_space

    def _tell(self):
        return dict.fromkeys(self.single_observation_space, super()._tell()[0]), {}


class PairGroups(gymnasium.Env):
    action_space = spaces.Tuple([Gate.action_space] * 2)

    def __init__(self, keys):
        self.observation_space = spaces.Tuple([Groups(keys).observation_space] * 2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}
