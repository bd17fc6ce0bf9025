"""The settings of SAC, FlashSAC, TD3 and IQL."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from hpcrl.config.algo_base import NormalizeObservations
from hpcrl.config.algos.transitions import TransitionConfig
from hpcrl.config.fields import Count, Fixed, Fraction, Positive, Size, Startup, Weight
from hpcrl.config.many_envs import is_number

if TYPE_CHECKING:
    from hpcrl.config.model import ModelConfig
    from hpcrl.spaces.spec import Spec

# What a recurrent actor learns from, by default.
_SEQUENCES = {"unroll_steps": 16, "burn_in_steps": 8}


class ContinuousConfig(TransitionConfig):
    """The settings of algorithms with an actor for bounded continuous actions, and critics of those."""

    learning_rate: Positive = Field(3e-4, description="The optimiser's step size for the critics.")
    max_grad_norm: Positive | None = None
    batch_size: Size = 256
    steps_per_update: Positive = 1.0
    n_step: Size = 1
    replay_capacity: Size = 1_000_000
    warmup_steps: Count = Field(1_000, description="Env steps of random actions before the first update.")
    actor_learning_rate: Positive | None = Field(None, description="For the actor. Default: `learning_rate`.")
    target_step: Fraction = Field(0.005, description="Polyak step of the target critics after each update.")
    critics: Fixed[Annotated[Size, Field(le=256)]] = Field(
        2, description="Q-functions, of which the target takes the lowest."
    )
    normalize_observations: NormalizeObservations = False

    def unsupported(self, spec: "Spec") -> str | None:
        if not spec.actions.choices and spec.actions.is_bounded:
            return None
        other = "dqn" if spec.actions.is_discrete else "ppo"
        return (
            f"{self.name.upper()} needs actions in a Box with finite bounds, but the env's are "
            f'{spec.actions}. Use algo.name="{other}".'
        )

    def _set_default(self, key: str, value: object) -> None:
        if key not in self.model_fields_set:
            # Assigning would mark the key as given, and a stored run could then not keep its own default.
            vars(self)[key] = value


class OnlineConfig(ContinuousConfig):
    """The parts that SAC, FlashSAC and TD3 can all be made of."""

    dependent_keys = TransitionConfig.dependent_keys | dict.fromkeys(
        ["min_value", "clip_returns"], ("atoms", None)
    )
    recurrence: ClassVar[tuple[bool, ...]] = (False, True)

    unroll_steps: Size = 8
    burn_in_steps: Fixed[Count] = Field(
        0, description="Steps before an unroll that only warm up the memories. Default with a memory: 8."
    )
    actor_every_updates: Size = Field(1, description="The actor learns in one of so many updates.")
    atoms: Fixed[Annotated[int, Field(ge=2, le=4096)] | None] = Field(
        None,
        description="Makes the critics categorical, with so many values from `min_value` to `max_value`.",
    )
    min_value: Fixed[float] = Field(-5.0, description="The lowest discounted return that they can predict.")
    max_value: Fixed[float] = Field(
        5.0, description="The highest one, which scaled returns also stay within."
    )
    clip_returns: bool = Field(
        False, description="Clip unscaled returns that lie outside those values. Otherwise they fail the run."
    )
    scale_rewards: Fixed[bool] = Field(
        False, description="Divide rewards by a running measure of the discounted returns."
    )
    unit_weights: Fixed[bool] = Field(
        False, description="After each step, scale the weights of each dense unit to length 1."
    )
    noise_steps: Startup[Annotated[Size, Field(le=1024)]] = Field(
        1, description="Exploration holds its noise for k steps, up to this many, with a chance as 1 / k^2."
    )

    @classmethod
    def defaults_beside(cls, sections: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        model = sections["model"]
        return {"algo": dict(_SEQUENCES)} if model.get("memory") or model.get("recurrent") else {}

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.atoms and self.min_value >= self.max_value:
            raise ValueError("min_value must be below max_value")
        if self.scale_rewards and (self.max_value <= 0 or (self.atoms and self.min_value != -self.max_value)):
            raise ValueError(
                "scaled returns lie between -max_value and max_value, so give min_value and max_value the "
                "same size, such as -5 and 5"
            )
        return self

    @property
    def overlap(self) -> int:
        return super().overlap + self.burn_in_steps

    def idle_keys(self) -> dict[str, str]:
        is_idle = not (self.atoms or self.scale_rewards) and self.max_value != 5
        return super().idle_keys() | ({"max_value": "algo.atoms"} if is_idle else {})

    def require_model(self, model: "ModelConfig", ranks: int) -> None:
        super().require_model(model, ranks)
        if not model.recurrent:
            if self.burn_in_steps:
                raise ValueError("algo.burn_in_steps warms up a memory; set model.memory, or leave it out")
        elif self.batch_size % self.unroll_steps or self.batch_size < ranks * self.unroll_steps:
            unrolls = max(ranks, math.ceil(self.batch_size / self.unroll_steps))
            raise ValueError(
                f"a recurrent model learns from whole unrolls of {self.unroll_steps} steps, and each rank "
                f"needs one; set algo.batch_size={unrolls * self.unroll_steps}"
            )


class SACConfig(OnlineConfig):
    temperature_learning_rate: Positive | None = Field(None, description="Default: `learning_rate`.")
    temperature: Startup[Positive] = Field(
        0.2,
        description="Weight of the entropy bonus. If that is learned, its first value, which is fixed. With "
        "`scale_rewards`, the default is 0.01.",
    )
    learn_temperature: bool = Field(True, description="Tune `temperature` to reach `target_entropy`.")
    target_entropy: float | None = Field(None, description="Default: minus the dimensions of an action.")

    @model_validator(mode="after")
    def _scaled_rewards_are_small(self) -> Self:
        if self.scale_rewards:
            self._set_default("temperature", 0.01)
        return self

    def unchangeable_keys(self) -> frozenset[str]:
        return self.fixed_keys | {"temperature"} if self.learn_temperature else self.fixed_keys


class FlashSACConfig(SACConfig):
    batch_size: Size = 512
    warmup_steps: Count = 10_000
    target_step: Fraction = 0.01
    actor_every_updates: Size = 2
    atoms: Annotated[int, Field(ge=2, le=4096)] | None = 101
    scale_rewards: bool = True
    unit_weights: bool = True
    noise_steps: Annotated[Size, Field(le=1024)] = 16
    temperature: Positive = Field(0.01, description="The entropy bonus's first weight.")
    target_entropy: float | None = Field(
        None, description="Default: that of normals with a deviation of 0.15, or -0.478 for each dimension."
    )

    @classmethod
    def defaults_beside(cls, sections: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        algo, model = super().defaults_beside(sections).get("algo", {}), sections["model"]
        if sections["stop"].get("env_steps") and not isinstance(
            sections["algo"].get("learning_rate"), Mapping
        ):
            algo["learning_rate_schedule"] = "cosine_to_half"
        layers: dict[str, Any] = {"hidden": [128], "norm": "batch", "blocks": 2}
        hidden = model.get("hidden") or layers["hidden"]
        if (
            isinstance(hidden, list | tuple)
            and all(map(is_number, hidden))
            and not model.get("critic_factory")
        ):
            layers["critic_hidden"] = [2 * width for width in hidden]
        return {"algo": algo, "model": layers}

    @classmethod
    def defaults_for_rank_envs(cls, algo: Mapping[str, Any], envs: int, run_steps: float) -> dict[str, Any]:
        """Gives 1,024 envs the published batches of 2,048, 3-step returns, and an unchanged target step."""
        scaled = super().defaults_for_rank_envs(algo, envs, run_steps)
        if "batch_size" in scaled:
            scaled["batch_size"] = max(cls.model_fields["batch_size"].default, scaled["batch_size"] // 2)
            scaled["n_step"] = 1 if algo.get("hindsight") else 3
            scaled.pop("target_step", None)
        return scaled


class TD3Config(OnlineConfig):
    factory_defaults = {"normalize_observations": False}  # noqa: RUF012

    target_step: Fraction = Field(0.005, description="Polyak step of the targets after each actor update.")
    actor_every_updates: Size = Field(2, description="The actor learns in one of so many updates. DDPG: 1.")
    exploration_noise: Weight = Field(
        0.1, description="Deviation of the collectors' noise, on actions that are scaled to [-1, 1]."
    )
    min_exploration_noise: Startup[Weight | None] = Field(
        None, description="Each episode draws its deviation from between this and `exploration_noise`."
    )
    target_noise: Weight = Field(0.2, description="Deviation of the noise on the target's action. DDPG: 0.")
    target_noise_clip: Weight = Field(0.5, description="Limit on the size of that noise.")
    bc_alpha: Positive | None = Field(
        None, description="Makes it TD3+BC: the weight of Q against cloning. The paper has 2.5."
    )
    normalize_observations: Fixed[bool] = Field(
        False,
        description="Standardise vector observations by running statistics, or by a dataset's. With "
        "`bc_alpha`, the default is True.",
    )

    @model_validator(mode="after")
    def _td3_bc_normalizes(self) -> Self:
        if self.bc_alpha is not None:
            self._set_default("normalize_observations", True)
        return self


class IQLConfig(ContinuousConfig):
    factory_defaults = {"normalize_observations": False}  # noqa: RUF012

    warmup_steps: Count = 0
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that the value function fits.")
    inverse_temperature: Weight = Field(
        3.0, description="An action is cloned with the weight exp(this * advantage)."
    )
    max_weight: Positive = Field(100.0, description="Limit on that weight.")
    actor_decay_updates: Count = Field(
        1_000_000,
        description="Offline, the actor's rate follows a cosine that reaches 0 after so many updates, "
        "and stays there. 0 turns that off.",
    )
    normalize_observations: bool = True
