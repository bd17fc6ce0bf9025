"""This module holds the config's `tune` section, which describes a search."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator

from hpcrl.config.fields import Count, Section, Size

MAX_RUNS = 1000  # of a sweep or a search; Slurm's default limit on an array
_PARALLEL = 4


class Range(Section):
    """The numbers from `low` to `high`, both included. A search stores the ends of whole numbers as ints."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if not self.low < self.high:
            raise ValueError("low must be less than high")
        if self.log and self.low <= 0:
            raise ValueError("with log=True, low must be above 0")
        return self

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Dimension = Range | list[JsonValue]


class TuneConfig(Section):
    space: dict[str, Dimension] = Field(
        min_length=1,
        max_length=50,
        description="For each dotted key, a list of choices or `dict(low=..., high=..., log=False)`.",
    )
    trials: Size = Field(20, description="Configs to try. For `pbt`, the size of the population.")
    parallel: Size | None = Field(None, description="Trials at a time. Default: 4, and all for `pbt`.")
    seeds: Size = Field(1, description="Runs in each trial, whose seeds count up from `seed`.")
    metric: str | None = Field(
        None,
        description="What scores a run. Default: `eval/return`, or `train/return` without evaluations.",
    )
    direction: Literal["maximize", "minimize"] = Field("maximize", description="Which scores are better.")
    sampler: Literal["tpe", "random"] = Field("tpe", description="The Optuna sampler that draws the configs.")
    scheduler: Literal["asha", "pbt"] | None = Field(
        None, description="`asha` prunes lagging trials, and `pbt` gives them a leader's weights."
    )
    every_steps: Size | None = Field(
        None,
        description="Env steps between a scheduler's comparisons. Default: `stop.env_steps` over the "
        "square of `reduction_factor` for `asha`, and over 10 for `pbt`.",
    )
    reduction_factor: Size = Field(3, ge=2, description="`asha` keeps one in this many trials at each rung.")
    trial: Count | None = Field(None, description="A trial's number, which `hpcrl tune` sets in its runs.")

    @field_validator("space", mode="before")
    @classmethod
    def _explain_dimensions(cls, space: Any) -> Any:
        """Names the key that is wrong, which pydantic's errors for a union would bury."""
        for key, value in space.items() if isinstance(space, Mapping) else ():
            form = (
                f'{key} must be a list of choices, or dict(low=..., high=...) for a key such as "algo.clip"'
            )
            if isinstance(value, Mapping):
                try:
                    Range.model_validate(value)
                except ValidationError as error:
                    first = error.errors()[0]
                    cause = [*first["loc"][:1], first["msg"].removeprefix("Value error, ")]
                    raise ValueError(f"{form} ({': '.join(map(str, cause))})") from None
            elif not (isinstance(value, list) and value):
                raise ValueError(f"{form}, and not {value!r:.60}")
        return space

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.runs > MAX_RUNS:
            raise ValueError(f"that is {self.runs:,} runs, and a search may have {MAX_RUNS:,}; lower trials")
        if self.metric and not self.metric.startswith(("train/", "eval/")):
            raise ValueError(f'metric needs its kind, as in "eval/{self.metric}" or "train/{self.metric}"')
        if self.scheduler == "pbt" and (self.seeds > 1 or self.trials < 2):
            raise ValueError('scheduler="pbt" needs two or more trials, and seeds=1')
        return self

    @property
    def runs(self) -> int:
        return self.trials * self.seeds

    @property
    def runs_at_once(self) -> int:
        trials = self.parallel or (self.trials if self.scheduler == "pbt" else _PARALLEL)
        return min(trials, self.trials) * self.seeds

    @property
    def sign(self) -> int:
        """Returns the factor with which a higher score is always the better one."""
        return 1 if self.direction == "maximize" else -1
