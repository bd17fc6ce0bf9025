"""This module holds the settings of hindsight replay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from hpcrl.config.algo_base import AlgoConfig, ReplayConfig
from hpcrl.config.fields import Fraction, Size
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.spaces.spec import Spec


ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"


class HindsightConfig(ReplayConfig):
    """The settings of algorithms that learn from single transitions, whose goals can be relabelled."""

    fixed_keys = ReplayConfig.fixed_keys | {"hindsight", "hindsight_steps"}
    startup_keys = ReplayConfig.startup_keys | {"hindsight_share"}
    dependent_keys = dict.fromkeys(["hindsight_share", "hindsight_steps"], ("hindsight", None))
    recurrence = (False,)

    hindsight: Literal["future", "final"] | None = Field(
        None, description="Relabel goals with one achieved later in the episode, or at its end."
    )
    hindsight_share: Fraction = Field(0.8, description="Share of each batch whose goals are relabelled.")
    hindsight_steps: Size = Field(50, description="How far ahead in its episode a step finds a new goal.")

    @model_validator(mode="before")
    @classmethod
    def _one_step_by_default(cls, data: Any) -> Any:
        return {"n_step": 1, **data} if isinstance(data, Mapping) and data.get("hindsight") else data

    @model_validator(mode="after")
    def _one_step(self) -> Self:
        if self.hindsight and self.n_step > 1:
            raise ValueError("the steps after a relabelled one aimed at another goal; set n_step=1")
        return self

    @property
    def overlap(self) -> int:
        return (self.hindsight_steps if self.hindsight else self.n_step) - 1

    def require_support(self, spec: "Spec") -> None:
        super().require_support(spec)
        shapes = {name: field.shape for name, field in spec.fields.items()}
        if self.hindsight and (ACHIEVED not in shapes or shapes[ACHIEVED] != shapes.get(DESIRED)):
            raise InputError(
                'algo.hindsight needs a goal env, whose observation is a Dict with "achieved_goal" and '
                f'"desired_goal", two arrays of one shape. This env has {spec}.'
            )


def with_hindsight(algo: AlgoConfig) -> HindsightConfig | None:
    """Returns the settings if they turn hindsight on."""
    return algo if isinstance(algo, HindsightConfig) and algo.hindsight else None
