"""A tensor game: two players take one to three stones in turn, and whoever takes the last one wins."""

import torch
from gymnasium import spaces
from torch import Tensor

MOST = 15


class Nim:
    seats = ("first", "second")
    is_turn_based = True
    single_observation_space = spaces.Dict(
        stones=spaces.Discrete(MOST + 1), action_mask=spaces.MultiBinary(3)
    )
    single_action_space = spaces.Discrete(3, start=1)

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs = num_envs
        self.device = device
        self._generator = torch.Generator(device)
        self._stones = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._mover = torch.zeros_like(self._stones)
        self._takes = torch.arange(1, 4, device=device)

    def reset(self, rows: Tensor, seed: int | None = None) -> tuple:
        if seed is not None:
            self._generator.manual_seed(seed)
        fresh = torch.randint(5, MOST + 1, rows.shape, generator=self._generator, device=self.device)
        self._stones = torch.where(rows, fresh, self._stones)
        self._mover = torch.where(rows, 0, self._mover)
        return *self._view(), {}

    def step(self, actions: Tensor, rows: Tensor) -> tuple:
        self._stones = self._stones - actions * rows
        has_moved = torch.nn.functional.one_hot(self._mover, 2)
        reward = (2 * has_moved - 1) * (self._stones == 0)[:, None]
        self._mover = torch.where(rows, 1 - self._mover, self._mover)
        return *self._view(), reward, torch.zeros_like(rows), {}

    def _view(self) -> tuple:
        observation = dict(stones=self._stones, action_mask=self._takes <= self._stones[:, None])
        to_move = torch.nn.functional.one_hot(self._mover, 2).bool() & (self._stones > 0)[:, None]
        return observation, to_move
