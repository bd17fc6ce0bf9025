"""A tensor env with goals."""

import torch
from gymnasium import spaces


class Bits:
    """An action flips a bit. Matching the goal pays 0 and ends the episode, and any other step pays -1."""

    made = 0

    def __init__(self, num_envs, device, bits=4, shows_final=True):
        Bits.made += 1
        self.num_envs, self.device, self.bits, self.shows_final = num_envs, device, bits, shows_final
        box = spaces.Box(0, 1, (bits,))
        self.single_observation_space = spaces.Dict(achieved_goal=box, desired_goal=box)
        self.single_action_space = spaces.Discrete(bits)

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).float()

    def _random(self):
        return (torch.rand(2, self.num_envs, self.bits, device=self.device) < 0.5).float()

    def _shown(self):
        return dict(achieved_goal=self.state[0], desired_goal=self.state[1])

    def reset(self, seed=None):
        torch.manual_seed(seed)
        self.state, self.age = self._random(), torch.zeros(self.num_envs, device=self.device)
        return self._shown(), {}

    def step(self, action):
        flip = action[:, None] == torch.arange(self.bits, device=self.device)
        self.state = torch.stack([(self.state[0] - flip.float()).abs(), self.state[1]])
        reward = self.compute_reward(*self.state, {})
        terminated, truncated = reward == 0, (self.age + 1 >= self.bits) & (reward < 0)
        extras = {"success": terminated} | ({"final_obs": self._shown()} if self.shows_final else {})
        ended = terminated | truncated
        self.state, self.age = (
            torch.where(ended[:, None], self._random(), self.state),
            (self.age + 1) * ~ended,
        )
        return self._shown(), reward, terminated, truncated, extras
