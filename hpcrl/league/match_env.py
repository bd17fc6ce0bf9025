"""This module holds `MatchEnv`, which presents multi-player games as a single-agent vector env."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs import Arrays, Envs, Episode, Step
from hpcrl.envs.attributes import Attributes
from hpcrl.envs.base import Match, render_frame
from hpcrl.envs.info import step_numbers
from hpcrl.games.base import Game, require_same_spaces, sides
from hpcrl.games.lineup import Contestant, Lineup
from hpcrl.rollout.actors import Acting, Actor, RandomActor

_MAX_IDLE_MATCHES = 1000  # matches in a row that may end before the agent's first move


@dataclass(eq=False)
class MatchState:
    """One game instance, with the players and the progress of its current match."""

    game: Game
    seat: int = 0  # the agent's
    opponent: str = ""
    actors: list[Actor] = field(default_factory=list)  # by seat
    states: list[np.ndarray] = field(default_factory=list)  # recurrent states, by seat
    # By seat: its latest action, as its actor gave it, and its return until then.
    latest: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    moves: dict[int, Any] = field(default_factory=dict)  # chosen, and not yet played
    paid: np.ndarray | float = 0.0  # the part of the agent's return that earlier steps gave as rewards

    def state_of(self, seat: int) -> np.ndarray:
        """Returns the state with which another seat moves, with its last action and its reward since then."""
        state = self.states[seat]
        if seat in self.latest:
            action, earlier = self.latest[seat]
            for last_step in self.actors[seat].last_steps:
                last_step.write(state[None], action, self.game.returns[seat] - earlier)
        return state


class MatchEnv(Envs):
    """A vector env in which the agent has one seat of each game, and the env plays the other seats.

    Each match draws a random seat for the agent, and one opponent that plays all seats of the other teams.
    """

    def __init__(
        self, games: Sequence[Game], teams: Sequence[Sequence[str]] | None, config: EnvConfig
    ) -> None:
        if config.return_weights is None:  # a game's first channel is its outcome, and the others shape
            config = config.model_copy(update={"return_weights": "first"})
        super().__init__(len(games), config, unit=1)
        require_same_spaces(games[0])
        self.games, self.spec = games, games[0].spec
        self.matches, self._sides = [MatchState(game) for game in games], sides(games[0], teams)
        self._attributes = Attributes([game.configurable for game in games])
        self.seat: int | None = None  # if set, the agent always has this seat
        # Called with each finished match, before its game is reset.
        self.on_end: Callable[[MatchState], None] = lambda _: None
        anyone = RandomActor(self.spec)
        self.set_players(anyone, [Contestant("random", anyone, 1.0)])

    def set_players(self, teammate: Actor, lineup: Lineup) -> None:
        """Sets who plays the other seats. Matches that are under way keep their players."""
        self._teammate, self._lineup = teammate, lineup
        self._bounds = np.cumsum([contestant.share for contestant in lineup])

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        self._rng = np.random.default_rng(list(seeds))
        self._unplayed: list[Episode] = []  # matches that were over before the agent's first move
        self._start(self.matches, seeds)
        self._seen = self._observe(self.matches)
        return {name: array.copy() for name, array in self._seen.items()}

    def _start(self, matches: Sequence[MatchState], seeds: Sequence[int | None]) -> None:
        """Starts new matches, and starts again any that ends before the agent's first move."""
        for _ in range(_MAX_IDLE_MATCHES):
            for match, seed in zip(matches, seeds, strict=True):
                self.keep_alive()
                match.game.reset(seed)
                match.seat = int(self._rng.integers(len(self._sides))) if self.seat is None else self.seat
                drawn = self._bounds.searchsorted(self._rng.random() * self._bounds[-1])
                match.opponent, opponent, _ = self._lineup[drawn]
                team = self._sides[match.seat]
                match.actors = [
                    self._teammate if seat in team else opponent for seat in range(len(self._sides))
                ]
                match.states = [np.zeros(actor.state_size, np.float32) for actor in match.actors]
                match.moves, match.paid = {}, 0.0
                match.latest = {}
            self._advance(matches)
            matches = [match for match in matches if not match.game.to_move]
            for match in matches:
                score = float(match.game.returns[match.seat].dot(self.return_weights))
                self._unplayed.append(self._with_result(Episode(self.matches.index(match), score, 0)))
            seeds = [None] * len(matches)
            if not matches:
                return
        raise InputError(
            f"{_MAX_IDLE_MATCHES} matches ended before the learner's seat could move. Check the env."
        )

    def _advance(self, matches: Sequence[MatchState]) -> None:
        """Plays the other seats, batched by actor, until each match is over or needs the agent's action."""
        while matches := [m for m in matches if m.game.to_move and (m.moves or m.seat not in m.game.to_move)]:
            waiting: dict[Actor, list[tuple[MatchState, int]]] = defaultdict(list)
            for match in matches:
                for seat in match.game.to_move:
                    if seat != match.seat:
                        waiting[match.actors[seat]].append((match, seat))
            for actor, places in waiting.items():
                state = np.stack([match.state_of(seat) for match, seat in places])
                decision, state = actor.act(self._batch(places), state, Acting(self._rng))
                for row, action in enumerate(self.spec.actions.each(decision["action"])):
                    match, seat = places[row]
                    match.moves[seat], match.states[seat] = action, state[row]
                    if actor.last_steps:
                        # As for the agent, the first reward includes what was earned before the first move.
                        earned = match.game.returns[seat] * (seat in match.latest)
                        match.latest[seat] = decision["action"][row], earned
            for match in matches:
                self.keep_alive()
                match.game.play(match.moves)
                match.moves = {}

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        stepped = np.arange(self.count) if rows is None else rows
        matches = [self.matches[row] for row in stepped.tolist()]
        for match, action in zip(matches, self.spec.actions.each(actions), strict=True):
            match.moves = {match.seat: action}
        self._advance(matches)
        returns = np.array([match.game.returns[match.seat] for match in matches])
        reward = self.spec.rewards(
            [total - match.paid for total, match in zip(returns, matches, strict=True)]
        )
        for match, total in zip(matches, returns, strict=True):
            match.paid = total
        over = np.array([not match.game.to_move for match in matches])
        late = ~over & (self._steps[stepped] + 1 >= (self._config.max_episode_steps or np.inf))
        ended = over | late
        truncated = late | (over & [match.game.is_truncated(match.seat) for match in matches])
        finished = [matches[i] for i in ended.nonzero()[0]]
        # Only truncated matches bootstrap, and some games have no observation of a terminal state.
        final = {name: array[stepped[ended]] for name, array in self._seen.items()}
        if truncated.any():
            for name, array in self._observe([matches[i] for i in truncated.nonzero()[0]]).items():
                final[name][truncated[ended]] = array

        def info_of(i: int) -> Mapping[str, Any]:
            return matches[i].game.info(matches[i].seat)

        keys = self._config.log_info
        logged = step_numbers([info_of(i) for i in range(len(matches))], keys) if keys else ()
        episodes, self._unplayed = self._unplayed, []
        episodes += map(self._with_result, self._score(reward, ended.nonzero()[0].tolist(), info_of, rows))
        for match in finished:
            self.on_end(match)
            self.on_frame()
        self._start(finished, [None] * len(finished))
        observation = self._observe(matches)
        for name, array in observation.items():
            self._seen[name][stepped] = array
        return Step(observation, reward, ended & ~truncated, truncated, final, episodes, logged)

    def _with_result(self, episode: Episode) -> Episode:
        """Returns the episode with its match result. The side with the higher mean return per seat wins."""
        match = self.matches[episode.env]
        returns, team = match.game.returns[:, 0].tolist(), self._sides[match.seat]
        own = sum(returns[seat] for seat in team)
        margin = (own / len(team) - (sum(returns) - own) / (len(returns) - len(team))) / 2
        return episode._replace(
            match=Match(match.opponent, match.seat, (margin > 1e-9) - (margin < -1e-9), margin)
        )

    def _batch(self, places: Sequence[tuple[MatchState, int]]) -> Arrays:
        observations, masks = zip(*(match.game.observe(seat) for match, seat in places), strict=True)
        self.spec.require_expected(masks)
        return self.spec.batch(observations, masks)

    def _observe(self, matches: Sequence[MatchState]) -> Arrays:
        return self._batch([(match, match.seat) for match in matches])

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self._attributes.set(values)

    def render(self) -> np.ndarray:
        return render_frame(self.matches[0].game.render)

    def close(self) -> None:
        for match in self.matches:
            match.game.close()
