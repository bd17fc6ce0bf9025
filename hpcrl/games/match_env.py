"""`MatchEnv`, which presents matches as a vector env, to collectors, evaluations and checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.envs import Arrays, Envs, Episode, Step
from hpcrl.envs.base import render_frame
from hpcrl.games.batch import Games, Move
from hpcrl.games.lineup import Contestant
from hpcrl.games.matches import Matches
from hpcrl.rollout.actors import Acting, Actor


class MatchEnv(Envs):
    """A vector env in which the agent has one seat of each game. A step lasts until its next turn."""

    def __init__(self, games: Games, sides: Sequence[Sequence[int]], config: EnvConfig) -> None:
        if config.return_weights is None and sides[1:]:  # the first channel is the outcome, and others shape
            config = config.model_copy(update={"return_weights": "first"})
        super().__init__(games.count, config, unit=1)
        self.games = games
        self.matches = Matches(games, sides, config.max_episode_steps)
        self.spec = self.matches.spec
        self.device = games.place.device
        self.parts = games.parts
        self.layers = games.parts[-1:]
        # Called with the row of each finished match, before its game is reset.
        self.on_end: Callable[[int], None] = lambda _: None
        games.keep_alive = lambda: self.keep_alive()

    def set_players(self, teammate: Actor, lineup: Sequence[Contestant]) -> None:
        """Sets who plays the other seats. Matches that are under way keep their players."""
        self.matches.set_players(teammate, lineup)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self.before_reset()
        self._start_scores()
        self.matches.acting = Acting(np.random.default_rng(list(seeds)), self.env_steps)
        self._unplayed: list[Episode] = []  # matches that were over before the agent's first move
        rows = np.arange(self.count)
        self._start(rows, seeds)
        self._seen = self._observe(rows)
        return {name: array.copy() for name, array in self._seen.items()}

    def _start(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        """Starts new matches, and starts again any that ends before the agent's first move."""
        matches = self.matches
        while len(rows):
            matches.start(rows, matches.draw(len(rows)), seeds)
            self._await_turn(rows)
            rows, seeds = rows[matches.are_over(rows)], None
            scores = self.games.standing.returns[rows, matches.seat[rows]].dot(self.return_weights)
            self._unplayed += map(
                Episode, rows.tolist(), scores.tolist(), [0] * len(rows), matches.results(rows)
            )

    def _await_turn(self, rows: np.ndarray) -> None:
        """Plays the other seats, until each match is over or needs the agent's action."""
        to_move = self.games.standing.to_move
        while len(rows := rows[to_move[rows].any(1) & ~to_move[rows, self.matches.seat[rows]]]):
            self.matches.play(rows)

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        matches, games = self.matches, self.games
        stepped = np.arange(self.count) if rows is None else rows
        seats = matches.seat[stepped]
        matches.acting = matches.acting._replace(env_steps=self.env_steps)
        matches.play(stepped, Move(stepped, seats, games.place.put(actions)))
        self._await_turn(stepped)
        reward = matches.take_rewards(stepped, seats)
        logged = self._logged(stepped, seats)
        ended = matches.are_over(stepped)
        truncated, final = np.zeros_like(ended), {}
        episodes, self._unplayed = self._unplayed, []
        scored = self._score(reward, ended.nonzero()[0].tolist(), lambda _: {}, rows)
        if scored:
            finished = stepped[ended]
            truncated[ended], is_visible = matches.endings(finished, seats[ended])
            final = self._final(finished, is_visible)
            for place, result in enumerate(matches.results(finished)):
                scored[place] = scored[place]._replace(match=result)
            episodes += scored
            for row in finished.tolist():
                self.on_end(row)
                self.on_frame()
            self._start(finished)
        observation = self._observe(stepped)
        for name, array in observation.items():
            self._seen[name][stepped] = array
        return Step(observation, reward, ended & ~truncated, truncated, final, episodes, logged)

    def _logged(self, rows: np.ndarray, seats: np.ndarray) -> list[tuple[str, float]]:
        found = self.games.step_numbers(rows, seats) if self._config.log_info else {}
        return [(key, value) for key, values in found.items() for value in values[~np.isnan(values)].tolist()]

    def _final(self, rows: np.ndarray, is_visible: np.ndarray) -> Arrays:
        """Returns the last observations of finished matches. A game that shows none repeats one."""
        final = {name: array[rows] for name, array in self._seen.items()}
        if is_visible.any():
            for name, array in self._observe(rows[is_visible]).items():
                final[name][is_visible] = array
        return final

    def episode_so_far(self, env: int, info: Mapping[str, Any] | None = None) -> Episode:
        found = self.games.episode_numbers(np.array([env]), self.matches.seat[[env]])
        numbers = {key: float(value) for key, (value,) in found.items() if not math.isnan(value)}
        return super().episode_so_far(env, {})._replace(numbers=numbers)

    def _observe(self, rows: np.ndarray) -> Arrays:
        return self.games.place.read(self.games.observe(rows, self.matches.seat[rows]))

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self.games.set_attributes(values)

    def render(self) -> np.ndarray:
        return render_frame(self.games.render)

    def close(self) -> None:
        self.games.close()
