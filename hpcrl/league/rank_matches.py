"""Plays a game's matches in a learner rank, where every seat that the learner holds yields data."""

import math

import numpy as np
import torch

from hpcrl.comm.messages import Settings, Stats
from hpcrl.config import Config
from hpcrl.core.processes import reclaim_signals
from hpcrl.core.seeds import child_seed, env_seeds
from hpcrl.envs.base import Match
from hpcrl.envs.state import EnvState
from hpcrl.games.batch import Move, Numbers
from hpcrl.games.match_env import MatchEnv
from hpcrl.games.matches import Seating
from hpcrl.games.seat_steps import SeatSteps
from hpcrl.league.fielding import Fielding
from hpcrl.learning.unrolls import Unrolls
from hpcrl.models import Tensors, to_device
from hpcrl.rollout.actors import Acting
from hpcrl.runtime.learner.device_source import RankActors

_FREE = -1


class RankMatches:
    """The `Stepping` for games. Each of learner.envs is one seat at a time, so a match may take up several.

    All matches move together, whoever's turn it is in each. A match waits once its envs have all their steps.
    """

    def __init__(
        self,
        config: Config,
        envs: MatchEnv,
        device: torch.device,
        rng: np.random.Generator,
        fielding: Fielding | None = None,
    ) -> None:
        self.envs = envs
        self.device = device
        self._config = config
        self._matches = envs.matches
        self._games = envs.games
        self._rng = rng
        self._fielding = fielding
        self._is_started = False

    def on_settings(self, settings: Settings, actors: RankActors) -> None:
        if self._fielding and self._fielding.on_settings(settings, actors.policy):
            self._is_started = False  # the matches under way are another player's

    def collect(self, actors: RankActors, acting: Acting, rounds: int, version: int) -> tuple[Unrolls, Stats]:
        self._stats = Stats()
        self._results: list[Match] = []
        self._share_out_envs()
        if not self._is_started:
            self._restart(actors, rounds)
        self._matches.acting = self._matches.acting._replace(env_steps=acting.env_steps)
        while len(rows := self._wanted_rows()):
            self.envs.keep_alive()
            self._move(rows, actors, acting)
        sees_reward = any(last_step.channels for last_step in actors.policy.last_steps)
        unrolls, dropped = self._steps.cut(version, with_task_reward=sees_reward)
        self._stats.add(
            "discarded_share", dropped, dropped + len(unrolls) * self._config.cadence.unroll_steps
        )
        if self._fielding:
            self._fielding.add_results(self._stats, self._results)
        return unrolls, self._stats

    def _restart(self, actors: RankActors, rounds: int) -> None:
        """Starts all matches anew. By now, the game has a checkpoint's state and a callback's attributes."""
        count, matches = self.envs.count, self._matches
        self._steps = SeatSteps(self.envs.spec, self._config.cadence, count, rounds, self.device)
        self._row = np.full(count, _FREE)  # of each env's match
        self._env_at = np.full(matches.moves.shape, _FREE)  # [rows, seats]
        self._state = torch.zeros(count, actors.decider.state_size, device=self.device)
        actions = self.envs.spec.actions
        self._action = to_device(
            actions.joined(np.zeros((count, len(actions.choices))), np.zeros((count, actions.numbers))),
            self.device,
        )
        matches.acting = Acting(np.random.default_rng(child_seed(self._rng)))
        self._games.reset(np.arange(count), env_seeds(self._rng, count))  # only to seed every row
        reclaim_signals()
        EnvState(self.envs).save()  # what no checkpoint can hold is refused before any training
        self._seat_free_envs()
        self._is_started = True

    def _wanted_rows(self) -> np.ndarray:
        is_wanted = np.zeros(self.envs.count, bool)
        is_wanted[self._row[self._steps.lacking]] = True
        return np.flatnonzero(is_wanted)

    def _share_out_envs(self) -> None:
        """Gives self-play its share of the envs, on average: the first ones, so that they stay together."""
        seats = len(self._games.rules.seats)
        matches = math.ceil(self.envs.count / seats)
        own_matches = int(self._matches.own_share * matches + self._rng.random())
        self._plays_itself = np.arange(self.envs.count) < seats * own_matches

    def _seat_free_envs(self) -> None:
        """Starts matches until every env has a seat. Envs that are about as far on share a match."""
        matches = self._matches
        while len(free := np.flatnonzero(self._row == _FREE)):
            free = free[self._steps.ended_steps[free].argsort(kind="stable")]
            is_own = self._plays_itself[free]
            envs = np.concatenate([free[is_own], free[~is_own]])
            counts = {True: int(is_own.sum()), False: int((~is_own).sum())}
            parts = [matches.draw_seats(count, against_itself=own) for own, count in counts.items() if count]
            seating = Seating._make(map(np.concatenate, zip(*parts, strict=True)))
            rows = np.flatnonzero((self._env_at == _FREE).all(1))[: len(seating.seat)]
            matches.start(rows, seating)
            at, seats = seating.held.nonzero()
            self._row[envs] = rows[at]
            self._env_at[rows[at], seats] = envs
            self._state.index_fill_(0, to_device(envs, self.device), 0)
            self._finish(rows[matches.are_over(rows)])

    def _move(self, wanted: np.ndarray, actors: RankActors, acting: Acting) -> None:
        """Ends the steps of the envs whose turn has come, and moves in the matches that need more."""
        at, seats = self._matches.waiting(wanted).nonzero()
        rows, given = wanted[at], None
        if len(rows):
            seen = self._observe(rows, seats)
            self._end_steps(rows, seats, seen, actors)
            wanted = self._wanted_rows()
            goes_on = np.isin(rows, wanted, kind="table")
            if not goes_on.all():
                rows, seats, seen = rows[goes_on], seats[goes_on], self._picked(seen, goes_on)
            if len(rows):
                given = Move(rows, seats, self._act(rows, seats, seen, actors, acting))
        if len(wanted):
            self._matches.play(wanted, given)
            self._finish(wanted[self._matches.are_over(wanted)])
            self._seat_free_envs()

    def _observe(self, rows: np.ndarray, seats: np.ndarray) -> Tensors:
        return {
            name: to_device(field, self.device) for name, field in self._games.observe(rows, seats).items()
        }

    def _picked(self, tensors: Tensors, flags: np.ndarray) -> Tensors:
        index = to_device(np.flatnonzero(flags), self.device)
        return {name: tensor.index_select(0, index) for name, tensor in tensors.items()}

    def _end_steps(self, rows: np.ndarray, seats: np.ndarray, seen: Tensors, actors: RankActors) -> None:
        """Ends the open steps of seats that are to move again."""
        envs = self._env_at[rows, seats]
        self._steps.show(envs, seen)
        is_open = self._steps.is_open[envs]
        rows, seats, envs = rows[is_open], seats[is_open], envs[is_open]
        reward = self._take_rewards(rows, seats)
        self._steps.end(envs, reward, terminated=False, truncated=False)
        if actors.decider.last_steps and len(envs):
            index = to_device(envs, self.device)
            state = self._state[index]
            for last_step in actors.decider.last_steps:
                last_step.write(state, self._action[index], to_device(reward, self.device))
            self._state[index] = state

    def _take_rewards(self, rows: np.ndarray, seats: np.ndarray) -> np.ndarray:
        reward = self._matches.take_rewards(rows, seats)
        if len(rows):
            self._stats.add("reward_per_step", float(reward.sum(0).dot(self.envs.return_weights)), len(rows))
            if self._config.env.log_info:
                self._add("info/", self._games.step_numbers(rows, seats))
        return reward.astype(np.float32)

    def _act(
        self, rows: np.ndarray, seats: np.ndarray, seen: Tensors, actors: RankActors, acting: Acting
    ) -> object:
        """Begins a step of each seat, and returns the actions in the games' own place."""
        envs = self._env_at[rows, seats]
        index = to_device(envs, self.device)
        state = self._state.index_select(0, index)
        if (starts := self._steps.starts_unroll(envs)).any():
            origin = {
                "state": state[:, : actors.policy.recorded_size],
                "first": to_device(self._matches.moves[rows, seats] == 0, self.device),
                "previous_action": self._action.index_select(0, index),
            }
            self._steps.set_origins(envs[starts], self._picked(origin, starts))
        assert acting.on_device and isinstance(acting.rung, np.ndarray)
        clock, rung = acting.on_device
        acting = acting._replace(rung=acting.rung[envs], on_device=(clock, rung.index_select(0, index)))
        decision, state = actors.decider.decide(seen, state, acting)
        self._steps.begin(envs, seen, decision)
        self._state.index_copy_(0, index, state.to(self._state.dtype))
        self._action.index_copy_(0, index, decision["action"].to(self._action.dtype))
        return self._games.place.from_tensor(decision["action"])

    def _finish(self, finished: np.ndarray) -> None:
        """Ends the last steps of matches that are over, scores those, and frees their envs."""
        if not len(finished):
            return
        matches, steps = self._matches, self._steps
        at, seats = (self._env_at[finished] != _FREE).nonzero()
        rows = finished[at]
        envs = self._env_at[rows, seats]
        self._row[envs] = self._env_at[finished] = _FREE
        is_open = steps.is_open[envs]  # the others have never moved
        rows, seats, envs = rows[is_open], seats[is_open], envs[is_open]
        truncated, is_visible = matches.endings(rows, seats)
        if is_visible.any():
            steps.show(envs[is_visible], self._observe(rows[is_visible], seats[is_visible]))
        steps.end(envs, self._take_rewards(rows, seats), ~truncated, truncated)
        self._score(finished)

    def _score(self, rows: np.ndarray) -> None:
        seats = self._matches.seat[rows]
        returns = self._games.standing.returns[rows, seats]
        found = {
            "return": returns.dot(self.envs.return_weights),
            "episode_steps": self._matches.moves[rows, seats],
        }
        if returns.shape[1] > 1:
            found |= {f"episode/return_{channel}": total for channel, total in enumerate(returns.T)}
        self._add("", found)
        self._add("episode/", self._games.episode_numbers(rows, seats))
        self._results += self._matches.results(rows)

    def _add(self, prefix: str, numbers: Numbers) -> None:
        for key, values in numbers.items():
            if count := int(np.isfinite(values).sum()):
                self._stats.add(prefix + key, float(np.nansum(values)), count)
