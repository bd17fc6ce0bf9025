"""The slips of people who write a tensor game or a scripted opponent are refused before training."""

import io
import re
import sys
from typing import ClassVar

import pytest
import torch
from gymnasium import spaces

from harness import serial
from hpcrl.checks.env import try_env
from hpcrl.config import EnvConfig
from hpcrl.config.loading import load
from hpcrl.core.errors import InputError
from hpcrl.envs.factory import make_one
from hpcrl.results.matches import play_human
from hpcrl.store.rundir import RunDir


class Race:
    """Both seats add their action and 1 to their own count, and the match ends after three moves."""

    seats = ("a", "b")
    single_observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)))
    single_action_space = spaces.Discrete(2)
    beside: ClassVar = {}
    extras: ClassVar = {}

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.counts, self.moves = torch.zeros(num_envs, 2), torch.zeros(num_envs, 1)

    def reset(self, rows, seed=None):
        self.counts[rows] = self.moves[rows] = 0
        return *self._view(), self.extras

    def step(self, actions, rows):
        self.counts += (1 + torch.stack([actions["a"], actions["b"]], 1)) * rows[:, None]
        self.moves += rows[:, None]
        return *self._view(), self._reward(), torch.zeros_like(rows), self.extras

    def _reward(self):
        return self.counts - self.counts.flip(1)

    def _view(self):
        seen = {seat: dict(count=self.counts[:, [i]], **self.beside) for i, seat in enumerate(self.seats)}
        return seen, (self.moves < 3).expand(-1, 2)


class StepsAll(Race):
    def step(self, actions, rows):
        return super().step(actions, torch.ones_like(rows))


class ResetsAll(Race):
    def reset(self, rows, seed=None):
        return super().reset(torch.ones_like(rows))


class WithoutRows(Race):
    def reset(self, seed=None):
        raise NotImplementedError


class OneReward(Race):
    def _reward(self):
        return self.counts[:, 0]


class MaskOutsideSpace(Race):
    beside: ClassVar = dict(action_mask=torch.ones(1, 2))


class MaskInExtras(Race):
    extras: ClassVar = dict(action_mask=torch.ones(1, 2))


class StateWithoutSpace(Race):
    extras: ClassVar = dict(state=torch.ones(1, 2))


class NumberedTeams(Race):
    teams = ((0,), (1,))


class WithoutSeats(Race):
    seats = None


class WithoutSpace(Race):
    single_action_space = None


class OneMatch:
    seats = Race.seats
    observe = step = None


def for_a_seat(observation):
    return int(observation["count"][0] > 1)


def for_a_team(observations):
    return {agent: for_a_seat(seen) for agent, seen in observations.items()}


def tried(game, algo="ppo", settings=None):
    config = dict(env=dict(factory=f"{__name__}:{game}"), algo=dict(name=algo), league={})
    return try_env(load(config, settings or {}), 6, forgiving=True)


@pytest.mark.parametrize(
    ("game", "algo", "settings"),
    [
        ("Race", "ppo", {"league.eval_opponent": f"{__name__}:for_a_seat"}),
        ("Race", "mappo", {"league.opponents.bot": f"{__name__}:for_a_team"}),
        ("StateWithoutSpace", "ppo", {}),
        ("StateWithoutSpace", "mappo", {"algo.global_state": False}),
        ("MaskInExtras", "ppo", {"env.masks": False}),
    ],
)
def test_a_sound_game_passes(game, algo, settings):
    assert tried(game, algo, settings).episodes == 2


@pytest.mark.parametrize(
    ("game", "algo", "settings", "message"),
    [
        ("StepsAll", "ppo", {}, "step() changed observation.count in a match outside `rows`"),
        ("ResetsAll", "mappo", {}, "reset() changed observation.agents_0.count in a match outside `rows`"),
        ("WithoutRows", "ppo", {}, "needs the method reset(rows, seed=None)"),
        ("OneReward", "ppo", {}, "reward must be a torch tensor of shape (1, 2), but"),
        ("MaskOutsideSpace", "ppo", {}, "action_mask that its single_observation_space lacks"),
        ("MaskInExtras", "ppo", {}, "Put the mask in the observation"),
        ("StateWithoutSpace", "mappo", {}, "has no state_space"),
        ("NumberedTeams", "ppo", {}, "Correct the env's `teams`"),
        ("WithoutSeats", "ppo", {}, "WithoutSeats lacks seats."),
        ("WithoutSpace", "ppo", {}, "WithoutSpace lacks single_action_space."),
        ("OneMatch", "ppo", {}, "returns JaxGames("),
        ("Race", "ppo", {"collector.workers": 2}, "Leave out collector.workers"),
        ("Race", "ppo", {"league.eval_opponent": f"{__name__}:for_a_team"}, "takes one observation"),
        ("Race", "mappo", {"league.opponents.bot": f"{__name__}:for_a_seat"}, "dicts by agent"),
    ],
)
def test_a_slip_is_refused_with_its_fix(game, algo, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tried(game, algo, settings)


class Dice(Race):
    """The first seat names a number from 1 to 3, and is paid it."""

    is_turn_based = True
    single_action_space = spaces.Discrete(3, start=1)

    def step(self, actions, rows):
        self.moves += rows[:, None]
        return *self._view(), actions[:, None] * torch.tensor([1, -1]), torch.zeros_like(rows), {}

    def _view(self):
        return dict(count=self.moves), (self.moves == 0) & torch.tensor([True, False])


def test_a_person_moves_in_the_games_own_numbers(monkeypatch, capsys):
    config = dict(
        env=dict(factory=f"{__name__}:Dice"),
        algo=dict(name="ppo", unroll_steps=2, batch_steps=8, minibatch_size=8, epochs=1),
        league=dict(period_steps=8),
        learner=dict(envs=4),
        eval=dict(every_steps=None),
        stop=dict(periods=1),
    )
    serial(config, "run")
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n3\n"))
    play_human(RunDir.open("run"), "random", 0, 0)
    shown = capsys.readouterr().out
    assert "Your move (1, 2, 3): '0' is not among them" in shown
    assert "You win, with a return of 3." in shown


def test_without_jax_a_game_names_its_own_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(InputError, match=r"\[pgx\]"):
        make_one(EnvConfig(id="pgx/connect_four"))
