"""This module holds the config's `league` section. A config that has the section trains a league."""

from collections import Counter
from typing import Annotated, Self

from pydantic import Field, JsonValue, model_validator

from hpcrl.config.fields import Fraction, Section, Size

RANDOM = "random"  # the policy that picks any allowed action
PlayerName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$")]


class LeagueConfig(Section):
    matchmaker: str = Field(
        "self_play", description="`self_play`, `pfsp`, `exploiters`, `psro`, `population`, or `module:Class`."
    )
    kwargs: dict[str, JsonValue] = Field({}, description="The matchmaker's settings.")
    roles: list[PlayerName] = Field(
        ["main"], min_length=1, max_length=256, description="Each learning player's role in the league."
    )
    period_steps: Size = Field(100_000, description="Env steps of a learning period.")
    groups: Size = Field(
        1,
        le=99,
        description="Learner groups, each sized by `learner` and `collector`. Players take turns on them.",
    )
    groups_per_node: Size | None = Field(
        None, description="Learner groups that share the same Slurm nodes. Default: all of them."
    )
    opponents: dict[PlayerName, str] = Field(
        {}, description="Fixed players by name: `random`, `module:function`, a run, or a weights file."
    )
    eval_opponent: str = Field(RANDOM, description="The opponent in evaluations, given as in `opponents`.")
    teams: list[list[str]] | None = Field(
        None, description="The seats of each team. Default: the env's `teams`, or each seat alone."
    )
    decay: Fraction = Field(
        0.99, description="In the payoff table, each match scales the weight of the pair's past ones by this."
    )
    duel_matches: Size = Field(1000, description="Matches to estimate two frozen players' payoff (PSRO).")
    cache_size: Size = Field(
        16, description="The most opponents in a lineup, which a collector or a rank keeps in memory."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.groups > len(self.roles):
            raise ValueError(
                f"{self.groups} groups need as many learning players; add roles, or lower groups"
            )
        names = Counter([*self.learners, *self.opponents])
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two players would be called {twice[0]}; rename one")
        return self

    @property
    def replaces_weights_each_period(self) -> bool:
        """Returns whether a group's weights are replaced between periods, by turns or by PSRO."""
        restarts = self.matchmaker == "psro" and bool(self.kwargs.get("restart", True))
        return restarts or len(self.roles) > self.groups

    @property
    def learners(self) -> list[str]:
        """Returns the learning players' names. Players with one role are named role, role_2, role_3, ..."""
        counts = [self.roles[: index + 1].count(role) for index, role in enumerate(self.roles)]
        return [
            role if count == 1 else f"{role}_{count}" for role, count in zip(self.roles, counts, strict=True)
        ]
