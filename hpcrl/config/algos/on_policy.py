"""The settings of PPO, RND, A2C and IMPALA."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from hpcrl.config.algo_base import NormalizeObservations, OnPolicyConfig
from hpcrl.config.fields import Count, Fixed, Fraction, Positive, Size, Startup, Weight, is_script

ValueWeight = Annotated[Weight, Field(description="Weight of the squared value error.")]
EntropyWeight = Annotated[Weight, Field(description="Weight of the entropy bonus.")]
GaeLambda = Annotated[Fraction, Field(description="GAE's trace decay.")]
NormalizeReturns = Annotated[Fixed[bool], Field(description="The critic predicts standardised returns.")]
ValuePerChannel = Annotated[
    Fixed[bool],
    Field(description="Give each channel of a vector reward a value head, not one for the weighted sum."),
]
RAW_FOR_A_FACTORY = {"normalize_observations": False}


class A2CConfig(OnPolicyConfig):
    atari_defaults = {  # noqa: RUF012
        "learning_rate": 7e-4,
        "entropy_weight": 0.01,
        "normalize_returns": False,
        "standardize_advantages": False,
    }
    factory_defaults = RAW_FOR_A_FACTORY

    unroll_steps: Size = 16
    batch_steps: Size = 128
    value_weight: ValueWeight = 0.5
    entropy_weight: EntropyWeight = 0.0
    gae_lambda: GaeLambda = 0.95
    normalize_observations: NormalizeObservations = True
    normalize_returns: NormalizeReturns = True
    value_per_channel: ValuePerChannel = True
    minibatch_size: Size | None = Field(
        None, description="Steps per update, over all ranks. Default: the whole batch."
    )
    standardize_advantages: bool = Field(True, description="Standardise the advantages of each batch.")

    def _divisors(self) -> dict[str, int]:
        return {"unroll_steps": self.unroll_steps, "minibatch_size": self.minibatch_size or 1}


class PPOConfig(OnPolicyConfig):
    atari_defaults = {  # noqa: RUF012
        "learning_rate": 2.5e-4,
        "epochs": 4,
        "clip": 0.1,
        "entropy_weight": 0.01,
        "normalize_returns": False,
    }
    factory_defaults = RAW_FOR_A_FACTORY

    value_weight: ValueWeight = 0.5
    entropy_weight: EntropyWeight = 0.0
    gae_lambda: GaeLambda = 0.95
    normalize_observations: NormalizeObservations = True
    normalize_returns: NormalizeReturns = True
    value_per_channel: ValuePerChannel = True
    minibatch_size: Size = Field(
        256, description="Steps per update, over all ranks. A recurrent model takes whole unrolls."
    )
    epochs: Size = Field(10, description="Passes over each batch.")
    clip: Positive = Field(0.2, description="Clipping range of the probability ratio.")
    target_kl: Positive | None = Field(
        None, description="An epoch whose mean `approx_kl` exceeds this is the iteration's last."
    )
    desired_kl: Startup[Positive | None] = Field(
        None,
        description="The learning rate falls while an iteration's KL divergence is above twice this, and "
        "rises while it is below half.",
    )
    value_clip: Positive | None = Field(
        None, description="Clipping range of a value's change in an iteration, in the critic's own units."
    )
    clip_critic_apart: Startup[bool] = Field(
        False, description="`max_grad_norm` limits the critic's gradient and the policy's, each by itself."
    )
    optimizer_epsilon: Startup[Positive] = Field(1e-5, description="The `eps` of Adam, AdamW or RMSprop.")
    value_warmup_steps: Count = Field(
        0, description="Env steps in which only the critic learns, at the start and when a player is loaded."
    )
    teacher: Fixed[str | None] = Field(
        None, description="A run or a weights file. A KL penalty keeps the policy close to that policy."
    )
    teacher_weight: Weight = Field(
        0.01, description="Weight of the KL divergence from the learner to the teacher."
    )

    @field_validator("teacher")
    @classmethod
    def _has_logits(cls, teacher: str | None) -> str | None:
        if teacher and is_script(teacher):
            raise ValueError(
                'a teacher must have logits, which a script has not; clone it first with algo.name="bc", or '
                'a team with "team_bc"'
            )
        return teacher

    @model_validator(mode="wrap")
    @classmethod
    def _has_one_rule_for_the_rate(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(data)
        is_scheduled = "learning_rate" in config._schedules or config.learning_rate_schedule != "constant"
        if config.desired_kl and is_scheduled:
            raise ValueError(
                "desired_kl moves the learning rate, so that cannot follow a schedule too; leave out one of "
                "them, or set desired_kl=None"
            )
        return config

    def guide(self) -> tuple[str, str] | None:
        return ("algo.teacher", self.teacher) if self.teacher else None

    def _divisors(self) -> dict[str, int]:
        return {"unroll_steps": self.unroll_steps, "minibatch_size": self.minibatch_size}


class RNDConfig(PPOConfig):
    rnd_weight: Weight = Field(
        0.1, description="Weight of the bonus, which is the prediction error over its running deviation."
    )
    rnd_hidden: Fixed[list[Size]] = Field(
        [128, 128], description="Dense widths of the predictor and its target."
    )
    rnd_outputs: Fixed[Size] = Field(64, description="Number of random features to predict.")
    rnd_learning_rate: Positive = Field(1e-4, description="The predictor's step size.")
    rnd_updates: Size = Field(4, description="The predictor's updates on a batch, each on a part of it.")


class IMPALAConfig(OnPolicyConfig):
    atari_defaults = {"learning_rate": 6e-4, "batch_steps": 640, "unroll_steps": 20}  # noqa: RUF012
    factory_defaults = RAW_FOR_A_FACTORY

    unroll_steps: Size = 32
    batch_steps: Size = 512
    max_lag: Count = 2
    max_grad_norm: Positive | None = 40.0
    value_weight: ValueWeight = 0.5
    entropy_weight: EntropyWeight = 0.01
    normalize_observations: NormalizeObservations = True
    epochs: Size = Field(1, description="Updates on each batch. V-trace corrects the later ones.")
    trace_decay: Fraction = Field(1.0, description="V-trace's lambda.")
    rho_clip: Positive = Field(1.0, description="Limit on the importance ratio in value targets.")
    trace_clip: Positive = Field(1.0, description="Limit on the ratio in the trace.")
    policy_rho_clip: Positive = Field(1.0, description="Limit on the ratio in the policy gradient.")
