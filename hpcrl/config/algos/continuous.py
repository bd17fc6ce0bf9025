"""This module holds the settings of SAC, TD3 and IQL."""

from typing import TYPE_CHECKING

from pydantic import Field

from hpcrl.config.algo_base import AlgoConfig, ReplayConfig, inherited
from hpcrl.config.algos.hindsight import HindsightConfig
from hpcrl.config.fields import Count, Fraction, Positive, Size, Weight

if TYPE_CHECKING:
    from hpcrl.spaces.spec import Spec


class QActorCriticConfig(HindsightConfig):
    """The settings that SAC, TD3 and IQL share."""

    learning_rate: Positive = Field(3e-4, description="The optimiser's step size for the critics.")
    max_grad_norm: Positive | None = inherited(AlgoConfig, "max_grad_norm", None)
    batch_size: Size = inherited(ReplayConfig, "batch_size", 256)
    steps_per_update: Positive = inherited(ReplayConfig, "steps_per_update", 1.0)
    n_step: Size = inherited(ReplayConfig, "n_step", 1)
    replay_capacity: Size = inherited(ReplayConfig, "replay_capacity", 1_000_000)
    warmup_steps: Count = Field(1_000, description="Env steps of random actions before the first update.")
    actor_learning_rate: Positive | None = Field(None, description="For the actor. Default: `learning_rate`.")
    target_step: Fraction = Field(0.005, description="Polyak step of the target critics after each update.")

    def unsupported(self, spec: "Spec") -> str | None:
        if not spec.actions.choices and spec.actions.is_bounded:
            return None
        other = "dqn" if spec.actions.is_discrete else "ppo"
        return (
            f"{self.name.upper()} needs actions in a Box with finite bounds, but the env's are "
            f'{spec.actions}. Use algo.name="{other}".'
        )


class SACConfig(QActorCriticConfig):
    startup_keys = QActorCriticConfig.startup_keys | {"temperature"}

    temperature_learning_rate: Positive | None = Field(None, description="Default: `learning_rate`.")
    temperature: Positive = Field(0.2, description="Initial weight of the entropy bonus.")
    learn_temperature: bool = Field(True, description="Tune `temperature` to reach `target_entropy`.")
    target_entropy: float | None = Field(None, description="Default: minus the dimensions of an action.")


class TD3Config(QActorCriticConfig):
    fixed_keys = QActorCriticConfig.fixed_keys | {"critics", "normalize_observations"}

    target_step: Fraction = Field(0.005, description="Polyak step of the targets after each actor update.")
    critics: Size = Field(2, description="Q-functions, of which the target takes the lowest. DDPG has 1.")
    actor_every_updates: Size = Field(2, description="The actor learns in one of so many updates. DDPG: 1.")
    exploration_noise: Weight = Field(
        0.1, description="Deviation of the collectors' noise, on actions that are scaled to [-1, 1]."
    )
    target_noise: Weight = Field(0.2, description="Deviation of the noise on the target's action. DDPG: 0.")
    target_noise_clip: Weight = Field(0.5, description="Limit on the size of that noise.")
    bc_alpha: Positive | None = Field(
        None, description="Makes it TD3+BC: the weight of Q against cloning. The paper has 2.5."
    )
    normalize_observations: bool = Field(
        False, description="Standardise vector observations by running statistics, or by a dataset's."
    )


class IQLConfig(QActorCriticConfig):
    fixed_keys = QActorCriticConfig.fixed_keys | {"normalize_observations"}

    warmup_steps: Count = inherited(QActorCriticConfig, "warmup_steps", 0)
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that the value function fits.")
    inverse_temperature: Weight = Field(
        3.0, description="An action is cloned with the weight exp(this * advantage)."
    )
    max_weight: Positive = Field(100.0, description="Limit on that weight.")
    normalize_observations: bool = inherited(TD3Config, "normalize_observations", True)
