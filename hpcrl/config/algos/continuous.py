"""The settings of SAC, TD3 and IQL."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from hpcrl.config.algos.transitions import TransitionConfig
from hpcrl.config.fields import Count, Fixed, Fraction, Positive, Size, Startup, Weight

if TYPE_CHECKING:
    from hpcrl.spaces.spec import Spec

CriticRate = Annotated[Positive, Field(description="The optimiser's step size for the critics.")]
ActorRate = Annotated[Positive | None, Field(description="For the actor. Default: `learning_rate`.")]
RandomSteps = Annotated[Count, Field(description="Env steps of random actions before the first update.")]
TargetStep = Annotated[Fraction, Field(description="Polyak step of the target critics after each update.")]
Normalize = Annotated[
    Fixed[bool],
    Field(description="Standardise vector observations by running statistics, or by a dataset's."),
]


def _unless_bounded(name: str, spec: "Spec") -> str | None:
    if not spec.actions.choices and spec.actions.is_bounded:
        return None
    other = "dqn" if spec.actions.is_discrete else "ppo"
    return (
        f"{name.upper()} needs actions in a Box with finite bounds, but the env's are {spec.actions}. Use "
        f'algo.name="{other}".'
    )


class SACConfig(TransitionConfig):
    learning_rate: CriticRate = 3e-4
    max_grad_norm: Positive | None = None
    batch_size: Size = 256
    steps_per_update: Positive = 1.0
    n_step: Size = 1
    replay_capacity: Size = 1_000_000
    warmup_steps: RandomSteps = 1_000
    unroll_steps: Size = 8
    actor_learning_rate: ActorRate = None
    target_step: TargetStep = 0.005
    temperature_learning_rate: Positive | None = Field(None, description="Default: `learning_rate`.")
    temperature: Startup[Positive] = Field(
        0.2, description="Weight of the entropy bonus. If that is learned, its first value, which is fixed."
    )
    learn_temperature: bool = Field(True, description="Tune `temperature` to reach `target_entropy`.")
    target_entropy: float | None = Field(None, description="Default: minus the dimensions of an action.")

    def unchangeable_keys(self) -> frozenset[str]:
        return self.fixed_keys | {"temperature"} if self.learn_temperature else self.fixed_keys

    def unsupported(self, spec: "Spec") -> str | None:
        return _unless_bounded(self.name, spec)


class TD3Config(TransitionConfig):
    factory_defaults = {"normalize_observations": False}  # noqa: RUF012

    learning_rate: CriticRate = 3e-4
    max_grad_norm: Positive | None = None
    batch_size: Size = 256
    steps_per_update: Positive = 1.0
    n_step: Size = 1
    replay_capacity: Size = 1_000_000
    warmup_steps: RandomSteps = 1_000
    unroll_steps: Size = 8
    actor_learning_rate: ActorRate = None
    target_step: Fraction = Field(0.005, description="Polyak step of the targets after each actor update.")
    critics: Fixed[Size] = Field(
        2, description="Q-functions, of which the target takes the lowest. DDPG has 1."
    )
    actor_every_updates: Size = Field(2, description="The actor learns in one of so many updates. DDPG: 1.")
    exploration_noise: Weight = Field(
        0.1, description="Deviation of the collectors' noise, on actions that are scaled to [-1, 1]."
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
        if self.bc_alpha is not None and "normalize_observations" not in self.model_fields_set:
            # Assigning would mark the key as given, and a stored run could then not keep its own default.
            vars(self)["normalize_observations"] = True
        return self

    def unsupported(self, spec: "Spec") -> str | None:
        return _unless_bounded(self.name, spec)


class IQLConfig(TransitionConfig):
    factory_defaults = {"normalize_observations": False}  # noqa: RUF012

    learning_rate: CriticRate = 3e-4
    max_grad_norm: Positive | None = None
    batch_size: Size = 256
    steps_per_update: Positive = 1.0
    n_step: Size = 1
    replay_capacity: Size = 1_000_000
    warmup_steps: RandomSteps = 0
    actor_learning_rate: ActorRate = None
    target_step: TargetStep = 0.005
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that the value function fits.")
    inverse_temperature: Weight = Field(
        3.0, description="An action is cloned with the weight exp(this * advantage)."
    )
    max_weight: Positive = Field(100.0, description="Limit on that weight.")
    actor_decay_updates: Count = Field(
        1_000_000,
        description="On a dataset, the actor's rate follows a cosine that reaches 0 after so many updates, "
        "and stays there. 0 turns that off.",
    )
    normalize_observations: Normalize = True

    def unsupported(self, spec: "Spec") -> str | None:
        return _unless_bounded(self.name, spec)
