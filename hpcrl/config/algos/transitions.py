"""The base of the settings of algorithms that learn from single transitions, with or without hindsight."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hpcrl.config.algo_base import AlgoConfig, ReplayConfig
from hpcrl.config.fields import Fixed, Fraction, Size, Startup
from hpcrl.config.many_envs import is_number
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.config.model import ModelConfig
    from hpcrl.spaces.spec import Spec


ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"
FIRST_HINDSIGHT_STEPS = 50
_HINDSIGHT_UNROLLS = (8, 32)  # the fewest steps by default, and the most


class HindsightConfig(ReplayConfig):
    """The settings of algorithms that can learn from single transitions, whose goals can be relabelled."""

    dependent_keys = dict.fromkeys(
        ["hindsight_share", "hindsight_steps", "hindsight_infers_ends"], ("hindsight", None)
    )

    hindsight: Fixed[Literal["future", "final"] | None] = Field(
        None, description="Relabel goals with one achieved later in the episode, or at its end."
    )
    hindsight_share: Startup[Fraction] = Field(
        0.8, description="Share of each batch whose goals are relabelled."
    )
    hindsight_steps: Fixed[Size | None] = Field(
        None,
        description="How far ahead in its episode a step finds a new goal. Default: the length of the env's "
        "episodes, which is measured when the run starts.",
    )
    hindsight_infers_ends: Startup[bool] = Field(
        True,
        description="Without the env's `compute_terminated`, a new goal ends an episode if real ones do.",
    )

    @model_validator(mode="before")
    @classmethod
    def _hindsight_defaults(cls, data: Any) -> Any:
        """Each unroll repeats the steps that hindsight looks ahead, so short ones would waste memory."""
        has_hindsight = isinstance(data, Mapping) and data.get("hindsight")
        return {"n_step": 1, "unroll_steps": _HINDSIGHT_UNROLLS[1], **data} if has_hindsight else data

    @model_validator(mode="after")
    def _one_step(self) -> Self:
        if self.hindsight and self.n_step > 1:
            raise ValueError("the steps after a relabelled one aimed at another goal; set n_step=1")
        return self

    @property
    def overlap(self) -> int:
        return ((self.hindsight and self.hindsight_steps) or self.n_step) - 1

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.hindsight_steps == FIRST_HINDSIGHT_STEPS:  # which all of the first releases' runs store
            idle.pop("hindsight_steps", None)
        return idle

    def require_model(self, model: "ModelConfig", ranks: int) -> None:
        if self.hindsight and model.recurrent:
            raise ValueError(
                "a memory holds the goal that its episode had, so algo.hindsight cannot give a step "
                "another; leave out one of them"
            )

    def require_support(self, spec: "Spec") -> None:
        super().require_support(spec)
        agents = [group.spec for group in spec.groups] or [spec]
        goals = [agent.fields.get(name) for agent in agents for name in (ACHIEVED, DESIRED)]
        shapes = {goal and goal.shape for goal in goals}
        if self.hindsight and (None in shapes or len(shapes) > 1):
            raise InputError(
                'algo.hindsight needs a goal env, whose observation is a Dict with "achieved_goal" and '
                f'"desired_goal", two arrays of one shape{" for all agents" * bool(spec.groups)}. This env '
                f"has {spec}."
            )


class TransitionConfig(HindsightConfig):
    """The settings of algorithms that learn from single transitions."""

    recurrence: ClassVar[tuple[bool, ...]] = (False,)

    @classmethod
    def defaults_for_rank_envs(cls, algo: Mapping[str, Any], envs: int, run_steps: float) -> dict[str, Any]:
        """Shortens unrolls too: stepping all envs for one should earn at most `max_weights_age` updates."""
        scaled = super().defaults_for_rank_envs(algo, envs, run_steps)
        age, ratio, longest = (
            {**scaled, **algo}.get(key, cls.model_fields[key].default)
            for key in ("max_weights_age", "steps_per_update", "unroll_steps")
        )
        if not all(map(is_number, (age, ratio, longest))):
            return scaled
        shortest = 1
        if algo.get("hindsight"):
            shortest, longest = _HINDSIGHT_UNROLLS
        return scaled | {"unroll_steps": max(shortest, int(min(longest, age * ratio // envs)))}


def with_hindsight(algo: AlgoConfig) -> HindsightConfig | None:
    """Returns the settings if they turn hindsight on."""
    return algo if isinstance(algo, HindsightConfig) and algo.hindsight else None


def lacks_horizon(algo: AlgoConfig) -> bool:
    """Returns whether `hindsight_steps` has yet to be measured. The algorithm may be a user's."""
    values = dict(algo)
    return bool(values.get("hindsight")) and values.get("hindsight_steps", 0) is None
