"""`HostGames`, which plays several single `Game`s, one after another."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.core.errors import HpcrlError, SpaceError
from hpcrl.envs.attributes import Attributes
from hpcrl.envs.info import episode_numbers, step_numbers
from hpcrl.games.base import Game
from hpcrl.games.batch import Fields, Games, Move, Numbers, Rules
from hpcrl.spaces.spec import Spec
from hpcrl.spaces.teams import STATE, batch_agents


class HostGames(Games):
    """Games that run in Python, each of which holds one match."""

    def __init__(self, games: Sequence[Game], config: EnvConfig, *, global_state: bool = False) -> None:
        first = games[0]
        state_space = first.state_space() if global_state else None
        rules = Rules(
            first.seats,
            first.specs,
            first.teams,
            state_space,
            first.is_turn_based,
            first.shows_all_seats,
            first.bots,
        )
        super().__init__(len(games), rules)
        self.games = games
        self._config = config
        self._attributes = Attributes([game.configurable for game in games])

    def reset(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        for row in rows.tolist():
            self.keep_alive()
            self.games[row].reset(None if seeds is None else seeds[row])
        self._read_standing(dict.fromkeys(rows.tolist(), ()))

    def play(self, rows: np.ndarray, moves: Sequence[Move]) -> None:
        chosen: dict[int, dict[int, Any]] = {row: {} for row in rows.tolist()}
        for move in moves:
            places = list(zip(move.rows.tolist(), move.seats.tolist(), strict=True))
            if move.bot:
                actions = [self.games[row].bot_move(move.bot, seat) for row, seat in places]
            else:
                actions = self.rules.specs[places[0][1]].actions.each(move.action)
            for (row, seat), action in zip(places, actions, strict=True):
                chosen[row][seat] = action
        acted = {row: self.games[row].to_move for row in chosen}
        for row, actions_by_seat in chosen.items():
            self.keep_alive()
            self.games[row].play({seat: actions_by_seat[seat] for seat in acted[row]})
        self._read_standing(acted)

    def _read_standing(self, acted: Mapping[int, Sequence[int]]) -> None:
        """Takes in where some games stand, given the seats that made the last move of each."""
        standing, seats = self.standing, range(len(self.rules.seats))
        standing.to_move[list(acted)] = False
        for row, movers in acted.items():
            game = self.games[row]
            standing.returns[row] = game.returns
            for seat in game.to_move:
                standing.to_move[row, seat] = True
            if game.to_move:
                standing.truncated[row] = [not game.has_left(seat) for seat in seats]
            else:
                interrupted = game.interrupted(movers)
                standing.truncated[row] = [game.is_truncated(seat) for seat in seats]
                standing.interrupted[row] = [seat in interrupted for seat in seats]

    def observe(self, rows: np.ndarray, seats: np.ndarray) -> Fields:
        places = zip(rows.tolist(), seats.tolist(), strict=True)
        observations, masks = zip(*(self.games[row].observe(seat) for row, seat in places), strict=True)
        agents = (self.rules.seats[seat] for seat in seats)
        return batch_agents(self.rules.specs[seats[0]], agents, observations, masks)

    def state(self, rows: np.ndarray, seats: np.ndarray, spec: Spec) -> Fields:
        states = [{STATE: self.games[row].state()} for row in rows.tolist()]
        try:
            return spec.batch(states)
        except HpcrlError as error:
            raise SpaceError(
                f"{error} That is the env's state(), which must keep the shape of its state_space, or else "
                "of its first result. To do without it, set algo.global_state=False."
            ) from None

    def _infos(self, rows: np.ndarray, seats: np.ndarray) -> list[Mapping[str, Any]]:
        return [self.games[row].info(seat) for row, seat in zip(rows.tolist(), seats.tolist(), strict=True)]

    def step_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        keys = self._config.log_info
        return _columns([dict(step_numbers([info], keys)) for info in self._infos(rows, seats)])

    def episode_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        keys = self._config.log_episode
        return _columns([episode_numbers(info, keys) for info in self._infos(rows, seats)])

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self._attributes.set(values)

    def render(self) -> Any:
        return self.games[0].render()

    def describe(self, row: int, seat: int) -> str:
        return self.games[row].describe(seat)

    def action_name(self, row: int, seat: int, action: int) -> str:
        return self.games[row].action_name(seat, action)

    def close(self) -> None:
        for game in self.games:
            game.close()


def _columns(rows: Sequence[Mapping[str, float]]) -> Numbers:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: np.array([row.get(key, np.nan) for row in rows]) for key in keys}
