"""`TeamGames`, the layer that makes each side of a game one seat, whose observation has an agent axis."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.envs.info import SUCCESS_KEYS
from hpcrl.games.batch import Fields, Games, Move, Numbers, Rules
from hpcrl.spaces.teams import ACTIVE, blank_observation, by_group, own_columns, state_spec, team_spec

_ABSENT = -1  # in place of the seat of an agent that a side does not have


class TeamGames(Games):
    """Games in which one move is that of all of a side's active agents. Its reward is their mean.

    If all sides have the same spaces, in the same order, a player has the agents of the first side, and takes
    the seats of any. Otherwise it has an agent for every seat, and only those of its side are ever active.
    """

    def __init__(self, games: Games, sides: Sequence[Sequence[int]], max_entities: int) -> None:
        inner = games.rules
        kinds = [[inner.specs[seat] for seat in side] for side in sides]
        are_alike = all(kind == kinds[0] for kind in kinds)
        roster = list(sides[0] if are_alike else range(len(inner.seats)))
        specs = {inner.seats[seat]: inner.specs[seat] for seat in roster}
        self._spec = spec = team_spec(specs, inner.state_space, max_entities)
        own = [inner.seats.index(agent) for agent in spec.agents]
        # [sides, agents]: the seat that each of the player's agents has.
        self._seats = np.array(
            [
                [side[roster.index(seat)] if are_alike else seat if seat in side else _ABSENT for seat in own]
                for side in sides
            ]
        )
        # [sides, seats]
        self._is_member = np.array([np.isin(range(len(inner.seats)), side) for side in sides])
        names = ["+".join(inner.seats[seat] for seat in side) for side in sides]
        rules = Rules(
            names, [spec] * len(sides), None, None, inner.is_turn_based, inner.shows_all_seats, inner.bots
        )
        super().__init__(games.count, rules)
        self.games = games
        self.place = games.place
        self.parts = games.parts
        games.keep_alive = lambda: self.keep_alive()
        self._state_spec = state_spec(spec)
        self._blank = {name: self.place.put(array[None]) for name, array in blank_observation(spec).items()}
        bounds = np.cumsum([0, *(len(group.agents) for group in spec.groups)])
        self._groups = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        self._columns = [
            np.array([own_columns(spec, agent) for agent in group.agents]) for group in spec.groups
        ]
        self._acted = np.zeros((games.count, len(inner.seats)), bool)  # in their side's latest move
        self._took_part = np.zeros_like(self._acted)  # in the match

    def _of_agents(self, flags: np.ndarray, rows: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """Returns the flags, [E, seats], of the agents of N sides, [N, agents]."""
        seats = self._seats[sides]
        return flags[rows[:, None], seats] & (seats != _ABSENT)

    def _read_standing(self, rows: np.ndarray) -> None:
        inner, own, members = self.games.standing, self.standing, self._is_member
        own.to_move[rows] = inner.to_move[rows] @ members.T
        own.returns[rows] = members @ inner.returns[rows] / members.sum(1, keepdims=True)
        own.interrupted[rows] = inner.interrupted[rows] @ members.T
        # In a game of turns, a side that waits is cut short too.
        own.truncated[rows] = (inner.truncated if self.rules.is_turn_based else inner.interrupted)[
            rows
        ] @ members.T

    def reset(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        self.games.reset(rows, seeds)
        self._acted[rows] = self._took_part[rows] = False
        self._read_standing(rows)

    def play(self, rows: np.ndarray, moves: Sequence[Move]) -> None:
        to_move = self.games.standing.to_move
        members_moves = []
        for move in moves:
            active = self._of_agents(to_move, move.rows, move.seats)
            for agents, columns in zip(self._groups, self._columns, strict=True):
                at, agent = active[:, agents].nonzero()
                if len(at):
                    action = (
                        None
                        if move.bot
                        else move.action.reshape(len(active), -1)[at[:, None], columns[agent]]
                    )
                    seats = self._seats[move.seats[at], agents.start + agent]
                    members_moves.append(Move(move.rows[at], seats, action, move.bot))
        side_moves = self.standing.to_move[rows] @ self._is_member
        self._acted[rows] = np.where(side_moves, to_move[rows], self._acted[rows])
        self._took_part[rows] |= to_move[rows]
        self.games.play(rows, members_moves)
        self._read_standing(rows)

    def observe(self, rows: np.ndarray, seats: np.ndarray) -> Fields:
        """A finished match shows the agents that would have gone on, or else those that moved last."""
        inner = self.games.standing
        is_over = ~inner.to_move[rows].any(1, keepdims=True)
        active = self._of_agents(inner.to_move, rows, seats)
        if not active.any(1).all():
            active |= self._of_agents(inner.interrupted, rows, seats) & is_over
            active |= self._of_agents(self._acted, rows, seats) & ~active.any(1, keepdims=True)
        first = np.zeros(len(rows), np.int64)
        batch = {name: self.place.take(blank, first) for name, blank in self._blank.items()}
        batch[ACTIVE] = self.place.put(active.astype(np.float32))
        for agents, fields in zip(self._groups, by_group(self._spec, batch), strict=True):
            at, agent = active[:, agents].nonzero()
            if len(at):
                seen = self.games.observe(rows[at], self._seats[seats[at], agents.start + agent])
                for name, values in seen.items():
                    fields[name][at, agent] = values  # a view of the batch
        if self._state_spec:
            batch |= self.games.state(rows, self._is_member.argmax(1)[seats], self._state_spec)
        return batch

    def step_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        at, agent = self._of_agents(self._acted, rows, seats).nonzero()
        return self.games.step_numbers(rows[at], self._seats[seats[at], agent])

    def episode_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        """Each is a mean over the last infos of the agents that took part."""
        took_part, last = (self._of_agents(flags, rows, seats) for flags in (self._took_part, self._acted))
        at, agent = took_part.nonzero()
        means = {}
        for key, values in self.games.episode_numbers(rows[at], self._seats[seats[at], agent]).items():
            table = np.full(took_part.shape, np.nan)
            table[at, agent] = values
            counted = given = ~np.isnan(table)
            if key in SUCCESS_KEYS:
                # An agent without it has failed, but what only the last agents are told is the team's result.
                counted = np.where((given & ~last).any(1, keepdims=True), took_part, last)
            means[key] = np.where(given.any(1), np.nansum(table, 1) / counted.sum(1).clip(1), np.nan)
        return means

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self.games.set_attributes(values)

    def render(self) -> Any:
        return self.games.render()

    def close(self) -> None:
        self.games.close()
