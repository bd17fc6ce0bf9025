"""This module holds the built-in matchmakers, and builds the one that a config names."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import ValidationError, model_validator

from hpcrl.config.arguments import validated
from hpcrl.config.fields import Fraction, Positive, Size, is_reference
from hpcrl.config.league import LeagueConfig
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError
from hpcrl.league.matchmaker import Chances, Matchmaker, Review, blended, weighted
from hpcrl.league.state import FIXED, League, Player


class SelfPlay(Matchmaker):
    """A matchmaker that draws uniformly from the fixed opponents and the newest snapshots.

    The player meets itself before the first snapshot, and again once it and the snapshots fill `window`.
    """

    window: Size = 100

    def opponents(self, league: League, player: Player) -> Chances:
        fixed = [one for one in league.frozen if one.role == FIXED]
        line = [one for one in league.frozen if one.role != FIXED] + [player]
        recent = line[-self.window :] if len(line) >= self.window else line[:-1] or line
        return weighted(league, player, fixed + recent, "uniform")


class PFSP(Matchmaker):
    """Prioritized fictitious self-play, which by default favours the opponents that the player loses to."""

    weighting: Literal["squared", "variance", "linear", "linear_capped"] = "squared"
    plays_itself: bool = True

    def opponents(self, league: League, player: Player) -> Chances:
        candidates = league.frozen + [player] * (self.plays_itself or not league.frozen)
        return weighted(league, player, candidates, self.weighting)


class Exploiters(Matchmaker):
    """A matchmaker with a main agent, main exploiters and league exploiters (Vinyals et al., 2019).

    A main exploiter seeks the main agent's weaknesses, and a league exploiter those of all frozen players.
    """

    roles = ("main", "main_exploiter", "league_exploiter")

    pfsp_share: Fraction = 0.5
    forgotten_share: Fraction = 0.15
    forgotten_exploiter_below: Fraction = 0.5
    forgotten_main_below: Fraction = 0.7
    challenge_above: Fraction = 0.1
    challenge_share: Fraction = 0.15
    success_above: Fraction = 0.7
    main_exploiter_min_periods: Size = 3
    main_exploiter_max_periods: Size = 4
    league_exploiter_min_periods: Size = 6
    league_exploiter_max_periods: Size = 7
    league_exploiter_reset_chance: Fraction = 0.25

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.pfsp_share + self.forgotten_share > 1:
            raise ValueError("pfsp_share and forgotten_share must not sum to more than 1")
        return self

    def opponents(self, league: League, player: Player) -> Chances:
        main = _main(league)
        if player.role == "main":
            itself = {player.name: 1.0}
            return blended(
                (self.pfsp_share, weighted(league, player, league.frozen, "squared") or itself),
                (
                    self.forgotten_share,
                    weighted(league, player, self._forgotten(league, player), "squared") or itself,
                ),
                (max(0.0, 1 - self.pfsp_share - self.forgotten_share), itself),
            )
        if player.role == "league_exploiter":
            return weighted(league, player, league.frozen or [main], "linear_capped")
        earlier = [one for one in league.frozen if one.role == "main"]
        if league.win_rate(player, main) > self.challenge_above or not earlier:
            return {main.name: 1.0}
        easier = weighted(league, player, earlier, "variance")
        return blended((self.challenge_share, {main.name: 1.0}), (1 - self.challenge_share, easier))

    def _forgotten(self, league: League, player: Player) -> Sequence[Player]:
        """Returns the exploiters that beat the main agent, or else its snapshots that it has forgotten."""
        exploiters = [one for one in league.frozen if one.role.endswith("exploiter")]
        if beaten_by := [
            one for one in exploiters if league.win_rate(player, one) < self.forgotten_exploiter_below
        ]:
            return beaten_by
        # Win rates should fall from older snapshots to newer ones. Those up to the last rise are suspect.
        mains = [one for one in league.frozen if one.role == "main"]
        rates = [league.win_rate(player, one) for one in mains]
        last = max((place for place in range(1, len(mains)) if rates[place] > rates[place - 1]), default=-1)
        return [
            one
            for one, rate in zip(mains[: last + 1], rates, strict=False)
            if rate < self.forgotten_main_below
        ]

    def review(self, league: League, player: Player, rng: np.random.Generator) -> Review:
        if player.role == "main":
            return Review()
        is_main = player.role == "main_exploiter"
        least = self.main_exploiter_min_periods if is_main else self.league_exploiter_min_periods
        most = self.main_exploiter_max_periods if is_main else self.league_exploiter_max_periods
        targets = [_main(league)] if is_main else league.frozen or [_main(league)]
        has_won = min(league.win_rate(player, one) for one in targets) > self.success_above
        is_done = player.streak >= most or (player.streak >= least and has_won)
        return Review(
            is_done, restart=is_done and (is_main or rng.random() < self.league_exploiter_reset_chance)
        )


def _main(league: League) -> Player:
    return next(player for player in league.learners if player.role == "main")


class PSRO(Matchmaker):
    """A matchmaker that trains a best response to the frozen players' Nash mixture (Lanctot et al., 2017)."""

    uniform_share: Fraction = 0.05
    self_share: Fraction = 0.0
    restart: bool = True  # a converged policy hardly explores, so each response starts anew

    def opponents(self, league: League, player: Player) -> Chances:
        if not league.frozen:
            return {player.name: 1.0}
        return blended(
            (self.uniform_share, weighted(league, player, league.frozen, "uniform")),
            (self.self_share, {player.name: 1.0}),
            (max(0.0, 1 - self.uniform_share - self.self_share), self.mixture(league)),
        )

    def review(self, league: League, player: Player, rng: np.random.Generator) -> Review:
        return Review(restart=self.restart)

    def duels(self, league: League) -> list[tuple[Player, Player]]:
        frozen, unsettled = league.frozen, np.triu(~league.frozen_table().settled, 1)
        return [(frozen[row], frozen[column]) for row, column in np.argwhere(unsettled)]

    def mixture(self, league: League) -> Chances:
        if not (players := league.frozen):
            return super().mixture(league)
        chances = _latest_nash(league.frozen_table().margins.tobytes(), len(players))
        return {
            one.name: float(chance) for one, chance in zip(players, chances, strict=True) if chance > 1e-9
        }


@functools.lru_cache(1)  # `opponents` is due every second, and the table changes once in a period
def _latest_nash(payoffs: bytes, count: int) -> np.ndarray:
    return nash(np.frombuffer(payoffs).reshape(count, count))


def nash(payoffs: np.ndarray) -> np.ndarray:
    """Returns the row player's maximin mixture for a zero-sum payoff matrix, by linear programming."""
    from scipy.optimize import linprog as solve  # which is slow to import

    count = len(payoffs)
    result = solve(
        c=[0.0] * count + [-1.0],  # the variables are the probabilities, then the game's value
        A_ub=np.hstack([-payoffs.T, np.ones((count, 1))]),
        b_ub=np.zeros(count),
        A_eq=[[1.0] * count + [0.0]],
        b_eq=[1.0],
        bounds=[(0, None)] * count + [(None, None)],
    )
    chances = result.x[:count].clip(0)
    return chances / chances.sum()


class Population(Matchmaker):
    """A matchmaker for population-based training, in which players mostly meet others of similar rating.

    A player that falls behind a random rival restarts from the rival's weights, with mutated settings.
    """

    sigma: Positive = 1 / 6
    replace_below: Fraction = 0.3
    min_periods: Size = 1
    mutate: list[str] = ["learning_rate", "entropy_weight"]  # noqa: RUF012
    mutation: Fraction = 0.2
    first_mutation: Fraction = 0.5

    def opponents(self, league: League, player: Player) -> Chances:
        distances = {one.name: league.expected_score(player, one) - 0.5 for one in league.players.values()}
        weights = {
            name: math.exp(-(distance**2) / (2 * self.sigma**2)) for name, distance in distances.items()
        }
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def first_settings(self, league: League, player: Player, rng: np.random.Generator) -> dict[str, Any]:
        return self._mutated(league, player, self.first_mutation, rng)

    def review(self, league: League, player: Player, rng: np.random.Generator) -> Review:
        others = [one for one in league.learners if one is not player and one.periods]
        if others and player.age >= self.min_periods:
            rival = others[rng.integers(len(others))]
            if league.expected_score(player, rival) < self.replace_below:
                return Review(
                    restart=True, source=rival, settings=self._mutated(league, rival, self.mutation, rng)
                )
        return Review()

    def _mutated(
        self, league: League, player: Player, spread: float, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Returns the player's settings, with each key in `mutate` scaled by a factor within 1 +- spread."""
        settings = dict(player.settings)
        for key in self.mutate:
            value = league.setting(player, key) if key in league.algo else None
            if not isinstance(value, float | list):
                raise InputError(
                    f"league.kwargs.mutate names {key}, but algo.{key} is {value!r}. It needs floats."
                )
            factor = rng.uniform(1 - spread, 1 + spread, np.shape(value))
            # These two set a horizon, so their distance from 1 is scaled.
            is_horizon = key in ("discount", "gae_lambda")
            settings[key] = (
                np.maximum(0, 1 - (1 - np.array(value)) * factor).tolist()
                if is_horizon
                else (value * factor).tolist()
            )
        return settings


BUILT_IN: dict[str, type[Matchmaker]] = {
    "self_play": SelfPlay,
    "pfsp": PFSP,
    "exploiters": Exploiters,
    "psro": PSRO,
    "population": Population,
}


def make_matchmaker(config: LeagueConfig) -> Matchmaker:
    """Builds the matchmaker that league.matchmaker names, and checks league.roles and league.kwargs."""
    name = config.matchmaker
    kind = resolve(name, "league.matchmaker") if is_reference(name) else BUILT_IN.get(name)
    if (
        not (isinstance(kind, type) and issubclass(kind, Matchmaker))
        or kind.opponents is Matchmaker.opponents
    ):
        raise InputError(
            f"league.matchmaker is {name!r}. Choose one of {', '.join(BUILT_IN)}, or name a subclass of "
            "hpcrl.league.Matchmaker that defines opponents()."
        )
    if unknown := [role for role in config.roles if role not in kind.roles]:
        raise InputError(f"league.roles has {unknown[0]!r}, but {name} knows only: {', '.join(kind.roles)}.")
    if issubclass(kind, Exploiters) and config.roles.count("main") != 1:
        raise InputError('The exploiters matchmaker needs "main" once in league.roles.')
    try:
        return validated(kind, config.kwargs, "league.kwargs")
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(["league.kwargs", *map(str, first["loc"][:1])])
        raise InputError(
            f"{key}: {first['msg']}. {name} takes: {', '.join(kind.model_fields) or 'none'}."
        ) from None
