"""Games as a vector env: one seat of each is the env's agent, and the arena plays the others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcrl.config import Config
from hpcrl.envs import Arrays, Envs, Episode, Step, make_envs
from hpcrl.envs.acting import Acting, Actor, RandomActor
from hpcrl.envs.base import Match, picture
from hpcrl.envs.making import IsAGame
from hpcrl.errors import InputError
from hpcrl.games.base import Game, sides
from hpcrl.games.making import make_game

Draw = Callable[[np.random.Generator], tuple[str, Actor]]  # an opponent, with its name

_MAX_IDLE_MATCHES = 1000


def envs_for(config: Config, count: int, **options: Any) -> Envs:
    """The run's envs. In a league that is an arena, where all others play at random until they are cast."""
    if not config.league:
        try:
            return make_envs(config.env, count, **options)
        except IsAGame:
            if (
                config.algo.name != "bc"
            ):  # a clone needs no league: it learns from an expert, whoever the others are
                raise
    return Arena(
        [make_game(config.env) for _ in range(count)], config.league.teams if config.league else None
    )


@dataclass(eq=False)
class Table:
    """A game, and who plays its present match."""

    game: Game
    seat: int = 0
    opponent: str = ""
    actors: list[Actor] = field(default_factory=list)  # by seat
    states: list[np.ndarray] = field(default_factory=list)
    moves: dict[int, Any] = field(default_factory=dict)  # chosen, and not yet played
    paid: np.ndarray | float = 0.0  # of the seat's returns


class Arena(Envs):
    """Each match has a random seat and one opponent, who plays all seats of the other teams."""

    def __init__(self, games: Sequence[Game], teams: Sequence[Sequence[str]] | None) -> None:
        super().__init__(len(games))
        self.spec, self.observation_space = games[0].spec, games[0].observation_space
        self.tables, self._sides = [Table(game) for game in games], sides(games[0], teams)
        self.seat: int | None = None  # fixes the agent's
        self.on_end: Callable[[Table], None] = lambda _: None  # sees a finished match before the next starts
        anyone = RandomActor(self.spec)
        self.cast(anyone, lambda _: ("random", anyone))

    def cast(self, teammate: Actor, draw: Draw) -> None:
        """For the matches that start from now on."""
        self._teammate, self._draw = teammate, draw

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        self._rng = np.random.default_rng(list(seeds))
        self._walkovers: list[Episode] = []  # matches that were over before the agent's first move
        self._start(self.tables, seeds)
        return self._observe()

    def _start(self, tables: Sequence[Table], seeds: Sequence[int | None]) -> None:
        for _ in range(_MAX_IDLE_MATCHES):
            for table, seed in zip(tables, seeds, strict=True):
                self.pulse()
                table.game.reset(seed)
                table.seat = int(self._rng.integers(len(self._sides))) if self.seat is None else self.seat
                table.opponent, opponent = self._draw(self._rng)
                team = self._sides[table.seat]
                table.actors = [
                    self._teammate if seat in team else opponent for seat in range(len(self._sides))
                ]
                table.states = [np.zeros(actor.state_size, np.float32) for actor in table.actors]
                table.moves, table.paid = {}, 0.0
            self._advance(tables)
            tables = [table for table in tables if not table.game.to_move]
            for table in tables:
                score = float(table.game.returns[table.seat, 0])
                self._walkovers.append(self._judged(Episode(self.tables.index(table), score, 0)))
            seeds = [None] * len(tables)
            if not tables:
                return
        raise InputError(
            f"{_MAX_IDLE_MATCHES} matches ended before the learner's seat could move. Check the env."
        )

    def _advance(self, tables: Sequence[Table]) -> None:
        """Until each match is over, or awaits the agent."""
        while tables := [t for t in tables if t.game.to_move and (t.moves or t.seat not in t.game.to_move)]:
            waiting: dict[Actor, list[tuple[Table, int]]] = defaultdict(list)
            for table in tables:
                for seat in table.game.to_move:
                    if seat != table.seat:
                        waiting[table.actors[seat]].append((table, seat))
            for actor, places in waiting.items():
                state = np.stack([table.states[seat] for table, seat in places])
                decision, state = actor.act(self._batch(places), state, Acting(self._rng))
                for row, action in enumerate(self.spec.actions.each(decision["action"])):
                    table, seat = places[row]
                    table.moves[seat], table.states[seat] = action, state[row]
            for table in tables:
                self.pulse()
                table.game.play(table.moves)
                table.moves = {}

    def step(self, actions: np.ndarray) -> Step:
        tables = self.tables
        for table, action in zip(tables, self.spec.actions.each(actions), strict=True):
            table.moves = {table.seat: action}
        self._advance(tables)
        returns = np.array([table.game.returns[table.seat] for table in tables])
        reward = self.spec.rewards([total - table.paid for total, table in zip(returns, tables, strict=True)])
        for table, total in zip(tables, returns, strict=True):
            table.paid = total
        ended = np.array([not table.game.to_move for table in tables])
        truncated, rows = (
            ended & [table.game.is_truncated(table.seat) for table in tables],
            ended.nonzero()[0].tolist(),
        )
        # Nothing bootstraps from the end of a finished match, which some games cannot even show.
        final = {name: array[ended] for name, array in self._seen.items()}
        if truncated.any():
            last = self._batch([(tables[row], tables[row].seat) for row in truncated.nonzero()[0]])
            for name, array in final.items():
                array[truncated[ended]] = last[name]
        episodes, self._walkovers = self._walkovers, []
        episodes += map(self._judged, self._score(reward, rows))
        for row in rows:
            self.on_end(tables[row])
        self._start([tables[row] for row in rows], [None] * len(rows))
        return Step(self._observe(), reward, ended & ~truncated, truncated, final, episodes)

    def _judged(self, episode: Episode) -> Episode:
        """The side whose seats have the higher mean return wins."""
        table = self.tables[episode.env]
        returns, team = table.game.returns[:, 0].tolist(), self._sides[table.seat]
        own = sum(returns[seat] for seat in team)
        margin = (own / len(team) - (sum(returns) - own) / (len(returns) - len(team))) / 2
        return episode._replace(
            match=Match(table.opponent, table.seat, (margin > 1e-9) - (margin < -1e-9), margin)
        )

    def _batch(self, places: Sequence[tuple[Table, int]]) -> Arrays:
        return self.spec.batch(*zip(*(table.game.observe(seat) for table, seat in places), strict=True))

    def _observe(self) -> Arrays:
        self._seen = self._batch([(table, table.seat) for table in self.tables])
        return self._seen

    def render(self) -> np.ndarray:
        return picture(self.tables[0].game.render)

    def close(self) -> None:
        for table in self.tables:
            table.game.close()
