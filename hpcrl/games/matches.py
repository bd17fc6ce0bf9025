"""`Matches`, the layer that seats players in games, and plays every seat that its caller does not hold."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcrl.core.errors import InputError, SpaceError
from hpcrl.envs.base import Match
from hpcrl.games.batch import Games, Move, Rules
from hpcrl.games.lineup import Contestant
from hpcrl.rollout.actors import Acting, Actor, Bot, RandomActor
from hpcrl.spaces.spec import require_finite

_CALLER = -1  # in place of an actor's number
_MAX_IDLE_MATCHES = 1000  # in a row in one game, that may end before the caller's first move
_MAX_MOVES_OF_OTHERS = 100_000  # in a row, without a turn for the caller


class Seating(NamedTuple):
    """Who is to play in N new matches."""

    seat: np.ndarray  # [N]: the caller's, from whose side the match is scored
    opponent: np.ndarray  # [N]: an index into the lineup
    held: np.ndarray  # [N, seats]: the seats for which the caller chooses actions


class Matches:
    """In each match, the caller has a random seat, and one opponent plays all seats of the other sides.

    Games of one side are a team's, and have no opponents and no results.
    """

    def __init__(self, games: Games, sides: Sequence[Sequence[int]], max_steps: int | None = None) -> None:
        """A match is cut short when one of the caller's seats is to move after `max_steps` moves."""
        _require_same_spaces(games.rules)
        self.games = games
        self.spec = games.rules.specs[0]
        self.side_count = len(sides)
        self.fixed_seat: int | None = None  # if set, the caller always has this seat
        self.acting = Acting(np.random.default_rng(0))  # of the other seats
        self._max_steps = max_steps or np.inf
        seats = len(games.rules.seats)
        self._are_mates = np.zeros((seats, seats), bool)
        for side in sides:
            self._are_mates[np.ix_(side, side)] = True
        self.seat = np.zeros(games.count, np.int64)
        self.moves = np.zeros((games.count, seats), np.int64)  # that each seat has made in its match
        self._opponent = np.full(games.count, "", object)
        self._player = np.full((games.count, seats), _CALLER)  # the number of each seat's actor
        self._paid = np.zeros_like(
            games.standing.returns
        )  # the part of the returns that was taken as rewards
        self._idle_matches = np.zeros(games.count, np.int64)
        self._moves_of_others = np.zeros(games.count, np.int64)
        self._actors: dict[int, Actor] = {}
        self._numbers = itertools.count()
        self._states: dict[int, Any] = {}  # by size: the other seats' recurrent states, [E * seats, size]
        anyone = RandomActor(self.spec)
        self.set_players(anyone, [Contestant("random", anyone, 1.0)])

    def set_players(self, teammate: Actor, lineup: Sequence[Contestant]) -> None:
        """Sets who plays the other seats. Matches that are under way keep their players."""
        wanted = [teammate, *(contestant.actor for contestant in lineup)]
        for actor in wanted:
            if isinstance(actor, Bot) and actor.name not in self.games.rules.bots:
                raise InputError(f"The bot {actor.name!r} belongs to another game. Choose another opponent.")
        numbers = {id(actor): number for number, actor in self._actors.items()}
        for actor in wanted:
            self._actors[numbers.setdefault(id(actor), next(self._numbers))] = actor
        self._teammate = numbers[id(teammate)]
        self._lineup = np.array([numbers[id(contestant.actor)] for contestant in lineup])
        self._names = np.array([contestant.name for contestant in lineup], object)
        self._shares = np.array([contestant.share for contestant in lineup])
        self._former = self._actors.keys() - {self._teammate, *self._lineup.tolist()}
        self._release_former()

    def _release_former(self) -> None:
        """Frees the actors that have left the lineup, once their last matches are over."""
        for number in [number for number in self._former if not (self._player == number).any()]:
            self._former.remove(number)
            del self._actors[number]

    @property
    def own_share(self) -> float:
        """Returns the share of the lineup that is the caller's own actor."""
        is_itself = self._lineup == self._teammate
        return 1.0 if is_itself.all() else float(self._shares[is_itself].sum())

    def draw(self, count: int) -> Seating:
        """Draws the players of new matches, in each of which the caller holds one seat."""
        seat = self._draw_seat(count)
        # A lone opponent takes no random numbers, so that a seed keeps giving an evaluation the same matches.
        opponent = self._draw_opponent(count, self._shares) if len(self._shares) > 1 else np.zeros(count, int)
        return Seating(seat, opponent, np.arange(len(self._are_mates)) == seat[:, None])

    def draw_seats(self, count: int, *, against_itself: bool) -> Seating:
        """Draws as few matches as give the caller `count` seats. It holds all that its own actor would play.

        If the last match has too many of those, the actor plays the rest as a teammate or an opponent.
        """
        seat = self._draw_seat(count)
        is_candidate = (self._lineup == self._teammate) == against_itself
        opponent = self._draw_opponent(count, self._shares * is_candidate)
        held = self._are_mates[seat] | against_itself
        matches = int(held.sum(1).cumsum().searchsorted(count)) + 1
        seat, opponent, held = seat[:matches], opponent[:matches], held[:matches]
        others = np.flatnonzero(held[-1] & (np.arange(held.shape[1]) != seat[-1]))
        held[-1, others[: held.sum() - count]] = False
        return Seating(seat, opponent, held)

    def _draw_seat(self, count: int) -> np.ndarray:
        if self.fixed_seat is not None:
            return np.full(count, self.fixed_seat)
        return self.acting.rng.integers(len(self._are_mates), size=count)

    def _draw_opponent(self, count: int, shares: np.ndarray) -> np.ndarray:
        bounds = shares.cumsum()
        return bounds.searchsorted(self.acting.rng.random(count) * bounds[-1], "right")

    def start(self, rows: np.ndarray, seating: Seating, seeds: Sequence[int] | None = None) -> None:
        has_moved = (self.moves[rows] * (self._player[rows] == _CALLER)).any(1) | (seeds is not None)
        self._idle_matches[rows] = np.where(has_moved, 0, self._idle_matches[rows] + 1)
        if self._idle_matches.max() > _MAX_IDLE_MATCHES:
            raise InputError(
                f"{_MAX_IDLE_MATCHES} matches ended before the learner's seat could move. Check the env."
            )
        self.games.reset(rows, seeds)
        if self.side_count == 1 and not self.games.standing.to_move[rows].any(1).all():
            raise SpaceError("The env has no agents after reset(). List the active ones in its `agents`.")
        others = np.where(self._are_mates[seating.seat], self._teammate, self._lineup[seating.opponent, None])
        self._player[rows] = np.where(seating.held, _CALLER, others)
        self._release_former()
        self.seat[rows] = seating.seat
        self._opponent[rows] = self._names[seating.opponent]
        self.moves[rows] = self._paid[rows] = self._moves_of_others[rows] = 0
        for size, states in self._states.items():
            states.reshape(self.games.count, -1, size)[rows] = 0

    def waiting(self, rows: np.ndarray) -> np.ndarray:
        """Returns which seats of the matches need the caller's action, [N, seats]."""
        return self.games.standing.to_move[rows] & (self._player[rows] == _CALLER)

    def play(self, rows: np.ndarray, given: Move | None = None) -> None:
        """Makes one move in each of the matches. `given` has the actions of all seats that are `waiting`."""
        to_move, players = self.games.standing.to_move[rows], self._player[rows]
        self._moves_of_others[rows] += 1
        if given:
            self._moves_of_others[given.rows] = 0
        if self._moves_of_others.max() > _MAX_MOVES_OF_OTHERS:
            raise SpaceError(
                f"A match went on for {_MAX_MOVES_OF_OTHERS:,} moves without a turn for the learner's seat. "
                "Give the game a time limit of its own."
            )
        moves = [given] if given else []
        for number in np.unique(players[to_move]).tolist():
            if number != _CALLER:
                at, seats = (to_move & (players == number)).nonzero()
                moves.append(self._move_of(self._actors[number], rows[at], seats))
        self.moves[rows] += to_move
        self.games.play(rows, moves)

    def _move_of(self, actor: Actor, rows: np.ndarray, seats: np.ndarray) -> Move:
        if isinstance(actor, Bot):
            return Move(rows, seats, bot=actor.name)
        place, size = self.games.place, actor.state_size
        observation = self.games.observe(rows, seats)
        if not size:
            no_state = place.put(np.zeros((len(rows), 0), np.float32))
            return Move(rows, seats, place.act(actor, observation, no_state, self.acting)[0])
        if size not in self._states:
            self._states[size] = place.put(np.zeros((self.moves.size, size), np.float32))
        index = rows * self.moves.shape[1] + seats
        state = place.take(self._states[size], index)
        reward = place.put(self.take_rewards(rows, seats).astype(np.float32))
        for last_step in actor.last_steps:
            state[:, last_step.reward_columns] = reward[:, : last_step.channels]
        action, state = place.act(actor, observation, state, self.acting)
        for last_step in actor.last_steps:  # the reward is known only at the seat's next turn
            last_step.write(state, action, 0 * reward)
        self._states[size][index] = state
        return Move(rows, seats, action)

    def take_rewards(self, rows: np.ndarray, seats: np.ndarray) -> np.ndarray:
        """Returns what the seats have earned since the last call, [N, channels].

        What a seat earns before its first move is part of that move's reward.
        """
        earned = self.games.standing.returns[rows, seats] * (self.moves[rows, seats, None] > 0)
        require_finite("reward", earned)
        reward = earned - self._paid[rows, seats]
        self._paid[rows, seats] = earned
        return reward

    def are_over(self, rows: np.ndarray) -> np.ndarray:
        is_late = (self.waiting(rows) & (self.moves[rows] >= self._max_steps)).any(1)
        return is_late | ~self.games.standing.to_move[rows].any(1)

    def endings(self, rows: np.ndarray, seats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for seats of matches that are over, which are truncated, and which can be observed."""
        standing = self.games.standing
        is_late = standing.to_move[rows].any(1)
        is_next = np.where(is_late, standing.to_move[rows, seats], standing.interrupted[rows, seats])
        return standing.truncated[rows, seats], is_next | self.games.rules.shows_all_seats

    def results(self, rows: np.ndarray) -> list[Match]:
        """Returns the results of finished matches. The side with the higher mean return per seat wins."""
        if self.side_count == 1:
            return []
        returns, own = self.games.standing.returns[rows, :, 0], self._are_mates[self.seat[rows]]
        margin = ((returns * own).sum(1) / own.sum(1) - (returns * ~own).sum(1) / (~own).sum(1)) / 2
        outcome = (margin > 1e-9).astype(int) - (margin < -1e-9)
        return list(
            map(Match, self._opponent[rows], self.seat[rows].tolist(), outcome.tolist(), margin.tolist())
        )


def _require_same_spaces(rules: Rules) -> None:
    for seat, spec in zip(rules.seats, rules.specs, strict=True):
        if spec != rules.specs[0]:
            raise InputError(
                f"One network can take any seat only if all have the same spaces. {rules.seats[0]} has "
                f'{rules.specs[0]}, but {seat} has {spec}. Use algo.name="mappo" or "qmix", whose players '
                "have a network for each kind of seat."
            )
