"""Games whose every step can be checked: a seat sees [match, seat, time], and earns seat + 1 for each tick.

A match's number decides all of it: its length, who moves when, and whether a limit ends it.
"""

from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces

from hpcrl.games.base import Game
from hpcrl.rollout.actors import Bot
from hpcrl.spaces.spec import Spec

SEEN = spaces.Box(0, np.inf, (3,))
ACTIONS = spaces.Discrete(3)


def length(match):
    return match % 7


def is_cut(match):
    return match % 3 == 0 and length(match) > 0


def movers(match, time, seats, in_turns):
    """The seats that are to move, or would be but for the end. Any may move twice in a row, or never."""
    first = (match * match + time * (time + 1) // 2) % seats
    return [first] if in_turns or (match + time) % 3 == 0 else sorted({first, (first + 1) % seats})


class Ticks:
    """The tensor game. It keeps each move in `played`, as {(match, seat, time): action}."""

    single_observation_space = SEEN
    single_action_space = ACTIONS

    def __init__(self, num_envs, device, seats=2, in_turns=True):
        self.num_envs, self.device, self.is_turn_based = num_envs, device, in_turns
        self.seats = [f"seat_{seat}" for seat in range(seats)]
        self.teams = [self.seats[::2], self.seats[1::2]]
        self.match, self.time = [0] * num_envs, [0] * num_envs
        self.started, self.played = 0, {}
        self._seen = torch.zeros(num_envs, seats, 3)  # written over at each call, as a simulator's is

    def _movers(self, row):
        return movers(self.match[row], self.time[row], len(self.seats), self.is_turn_based)

    def reset(self, rows, seed=None):
        for row in rows.nonzero()[:, 0].tolist():
            self.started += 1
            self.match[row], self.time[row] = self.started, 0
        return *self._view(), {}

    def step(self, actions, rows):
        for row in rows.nonzero()[:, 0].tolist():
            assert self.time[row] < length(self.match[row])
            for seat in self._movers(row):
                action = actions if self.is_turn_based else actions[self.seats[seat]]
                self.played[self.match[row], seat, self.time[row]] = int(action[row])
            self.time[row] += 1
        reward = torch.arange(1.0, len(self.seats) + 1).expand(self.num_envs, -1)
        cut = [
            is_cut(match) and time == length(match) for match, time in zip(self.match, self.time, strict=True)
        ]
        extras = {"success": torch.tensor(self.match) % 2, "time": torch.tensor(self.time)}
        return *self._view(), reward, torch.tensor(cut), extras

    def _view(self):
        to_move = torch.zeros(self.num_envs, len(self.seats), dtype=torch.bool)
        for row, (match, time) in enumerate(zip(self.match, self.time, strict=True)):
            to_move[row, self._movers(row)] = time < length(match) or is_cut(match)
            self._seen[row] = torch.tensor([[match, seat, time] for seat in range(len(self.seats))])
        if self.is_turn_based:
            return self._seen[torch.arange(self.num_envs), to_move.int().argmax(1)], to_move
        return dict(zip(self.seats, self._seen.unbind(1), strict=True)), to_move


class HostTicks(Game):
    """The same in Python. `env_index` keeps the numbers of different copies' matches apart."""

    bots: ClassVar = ("two",)

    def __init__(self, env_index, seats=2, in_turns=True):
        self.seats, self.is_turn_based = [f"seat_{seat}" for seat in range(seats)], in_turns
        self.teams = [self.seats[::2], self.seats[1::2]]
        self.spec = Spec.of(SEEN, ACTIONS)
        self.match, self.played = 1000 * env_index, {}

    def reset(self, seed):
        self.match, self.time = self.match + 1, 0
        self._start_returns()
        self._settle()

    def _settle(self):
        self.truncated = is_cut(self.match) and self.time == length(self.match)
        self._next = movers(self.match, self.time, len(self.seats), self.is_turn_based)
        self.to_move = self._next if self.time < length(self.match) else []

    def observe(self, seat):
        return [self.match, seat, self.time], None

    def interrupted(self, acted):
        return self._next if self.truncated else []

    def bot_move(self, name, seat):
        return 2

    def play(self, moves):
        assert sorted(moves) == list(self.to_move)
        self.played |= {(self.match, seat, self.time): int(action) for seat, action in moves.items()}
        self.time += 1
        self.returns[:, 0] += np.arange(1, len(self.seats) + 1)
        self._settle()


always_two = Bot("two")


def always_zero(observation):
    return 0


class Unequal:
    """A hider is shown one of two doors, and a seeker a number. Each is paid for naming what it sees."""

    seats: ClassVar = ["hider", "seeker"]
    single_observation_space: ClassVar = dict(hider=spaces.Discrete(2), seeker=spaces.Box(-1, 1, (1,)))
    single_action_space: ClassVar = dict(hider=spaces.Discrete(2), seeker=spaces.Box(-1, 1, (1,)))

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.door, self.is_open = torch.zeros(num_envs).long(), torch.zeros(num_envs).bool()

    def reset(self, rows, seed=None):
        self.door = torch.where(rows, torch.randint(2, (self.num_envs,)), self.door)
        self.is_open |= rows
        return *self._view(), {}

    def step(self, actions, rows):
        self.is_open &= ~rows
        reward = torch.stack([actions["hider"] == self.door, (actions["seeker"][:, 0] < 0) == self.door], 1)
        return *self._view(), reward, torch.zeros_like(rows), {}

    def _view(self):
        return dict(hider=self.door, seeker=self.door[:, None] - 0.5), self.is_open[:, None].expand(-1, 2)
