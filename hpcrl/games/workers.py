"""`GameWorkers`, which plays games in subprocesses, in parallel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.envs.workers import Workers
from hpcrl.games.batch import Fields, Games, Move, Numbers, Rules, Standing
from hpcrl.spaces.spec import Spec, concatenated


class _Share:
    """A worker's games. Each change answers with where they then stand, which saves asking."""

    def __init__(self, games: Games) -> None:
        self._games = games
        self.count = games.count
        self.keep_alive: Callable[[], None] = lambda: None
        games.keep_alive = lambda: self.keep_alive()

    def summary(self) -> tuple[int, Rules]:
        return self.count, self._games.rules

    def change(self, method: str, *arguments: Any) -> Standing:
        getattr(self._games, method)(*arguments)
        return self._games.standing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._games, name)


class GameWorkers(Workers, Games):
    """Games whose shares run in subprocesses. Each is built by `make(games, games before it)`."""

    def __init__(self, make: Callable[[int, int], Games], count: int, workers: int) -> None:
        summaries = self._start_workers(lambda size, before: _Share(make(size, before)), count, workers)
        counts, rules = zip(*summaries, strict=True)
        Games.__init__(self, count, rules[0])
        self._firsts = np.cumsum([0, *counts])

    def _shares(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Returns, for each worker that has any of the rows, their positions in `rows`."""
        owners = self._firsts.searchsorted(rows, "right") - 1
        return {worker: np.flatnonzero(owners == worker) for worker in np.unique(owners).tolist()}

    def _change(self, arguments: dict[int, tuple[Any, ...]]) -> None:
        for worker, standing in zip(arguments, self._call("change", arguments), strict=True):
            for whole, part in zip(self.standing, standing, strict=True):
                whole[self._firsts[worker] : self._firsts[worker + 1]] = part

    def reset(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        firsts = self._firsts
        self._change(
            {
                worker: (
                    "reset",
                    rows[at] - firsts[worker],
                    None if seeds is None else seeds[firsts[worker] :],
                )
                for worker, at in self._shares(rows).items()
            }
        )

    def play(self, rows: np.ndarray, moves: Sequence[Move]) -> None:
        shares = self._shares(rows)
        own: dict[int, list[Move]] = {worker: [] for worker in shares}
        for move in moves:
            for worker, at in self._shares(move.rows).items():
                action = None if move.bot else move.action[at]
                own[worker].append(
                    Move(move.rows[at] - self._firsts[worker], move.seats[at], action, move.bot)
                )
        self._change(
            {worker: ("play", rows[at] - self._firsts[worker], own[worker]) for worker, at in shares.items()}
        )

    def _ask(self, method: str, rows: np.ndarray, seats: np.ndarray, *more: Any) -> dict[str, np.ndarray]:
        """Returns the workers' answers about some seats, in the order in which those were given."""
        shares = self._shares(rows)
        arguments = {
            worker: (rows[at] - self._firsts[worker], seats[at], *more) for worker, at in shares.items()
        }
        answers = self._call(method, arguments)
        keys = dict.fromkeys(key for answer in answers for key in answer)
        parts = [
            {key: answer[key] if key in answer else np.full(len(at), np.nan) for key in keys}
            for answer, at in zip(answers, shares.values(), strict=True)
        ]
        order = np.concatenate([*shares.values(), np.zeros(0, int)]).argsort()
        return {key: array[order] for key, array in concatenated(parts).items()}

    def observe(self, rows: np.ndarray, seats: np.ndarray) -> Fields:
        return self._ask("observe", rows, seats)

    def state(self, rows: np.ndarray, seats: np.ndarray, spec: Spec) -> Fields:
        return self._ask("state", rows, seats, spec)

    def step_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        return self._ask("step_numbers", rows, seats)

    def episode_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        return self._ask("episode_numbers", rows, seats)

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self._call("set_attributes", dict.fromkeys(range(len(self._firsts) - 1), (values,)))
