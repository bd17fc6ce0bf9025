"""A tensor env in which a teacher is told what a student has to sense or remember."""

import torch
from gymnasium import spaces

STEPS = 4


class Recall:
    """Each step pays 1 less the distance from the action to a goal, which stays for an episode.

    The group `policy` shows the goal's negative, and with `forgets` only at an episode's first step. The
    groups in `told` show the goal itself.
    """

    single_action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs, device, told=("critic",), forgets=False):
        self.num_envs, self.device, self.told, self.forgets = num_envs, device, told, forgets
        self.single_observation_space = spaces.Dict(
            {key: spaces.Box(-1, 1, (1,)) for key in {"policy", *told}}
        )
        self.generator = torch.Generator()

    def reset(self, seed=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        goal = 2 * torch.rand(self.num_envs, 1, generator=self.generator) - 1
        self.age, self.goal = 0, goal.to(self.device, non_blocking=True)
        return self._observe(), {}

    def _observe(self):
        is_shown = self.age == 0 or not self.forgets
        return {"policy": -self.goal * is_shown} | dict.fromkeys(self.told, self.goal)

    def step(self, action):
        reward = 1 - (action - self.goal).abs()[:, 0]
        self.age += 1
        ended = torch.full_like(reward, self.age == STEPS, dtype=torch.bool)
        observation = self.reset()[0] if self.age == STEPS else self._observe()
        return observation, reward, ended, torch.zeros_like(ended), {}
