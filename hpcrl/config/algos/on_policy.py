"""This module holds the settings of PPO, RND, A2C and IMPALA."""

from pydantic import Field, field_validator

from hpcrl.config.algo_base import AlgoConfig, OnPolicyConfig, inherited
from hpcrl.config.fields import Count, Fraction, Positive, Size, Weight, is_script


class ActorCriticConfig(OnPolicyConfig):
    """The settings that PPO, A2C and IMPALA share."""

    fixed_keys = frozenset({"normalize_observations"})

    value_weight: Weight = Field(0.5, description="Weight of the squared value error.")
    entropy_weight: Weight = Field(0.0, description="Weight of the entropy bonus.")
    normalize_observations: bool = Field(
        True, description="Standardise vector observations by running statistics."
    )


class PolicyGradientConfig(ActorCriticConfig):
    """The settings that PPO and A2C share."""

    fixed_keys = ActorCriticConfig.fixed_keys | {"normalize_returns", "value_per_channel"}

    gae_lambda: Fraction = Field(0.95, description="GAE's trace decay.")
    normalize_returns: bool = Field(True, description="The critic predicts standardised returns.")
    value_per_channel: bool = Field(
        True, description="Give each channel of a vector reward a value head, not one for the weighted sum."
    )


class A2CConfig(PolicyGradientConfig):
    atari_defaults = {  # noqa: RUF012
        "learning_rate": 7e-4,
        "entropy_weight": 0.01,
        "normalize_returns": False,
        "standardize_advantages": False,
    }

    unroll_steps: Size = inherited(OnPolicyConfig, "unroll_steps", 16)
    batch_steps: Size = inherited(OnPolicyConfig, "batch_steps", 128)
    minibatch_size: Size | None = Field(
        None, description="Steps per update, over all ranks. Default: the whole batch."
    )
    standardize_advantages: bool = Field(True, description="Standardise the advantages of each batch.")

    def _divisors(self) -> dict[str, int]:
        return {"unroll_steps": self.unroll_steps, "minibatch_size": self.minibatch_size or 1}


class PPOConfig(PolicyGradientConfig):
    atari_defaults = {  # noqa: RUF012
        "learning_rate": 2.5e-4,
        "epochs": 4,
        "clip": 0.1,
        "entropy_weight": 0.01,
        "normalize_returns": False,
    }
    fixed_keys = PolicyGradientConfig.fixed_keys | {"teacher"}

    minibatch_size: Size = Field(
        256, description="Steps per update, over all ranks. A recurrent model takes whole unrolls."
    )
    epochs: Size = Field(10, description="Passes over each batch.")
    clip: Positive = Field(0.2, description="Clipping range of the probability ratio.")
    target_kl: Positive | None = Field(
        None, description="An epoch whose mean `approx_kl` exceeds this is the iteration's last."
    )
    value_warmup_steps: Count = Field(
        0, description="Env steps in which only the critic learns, at the start and when a player is loaded."
    )
    teacher: str | None = Field(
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
                'a teacher must have logits, which a script has not; clone it first with algo.name="bc"'
            )
        return teacher

    def guide(self) -> tuple[str, str] | None:
        return ("algo.teacher", self.teacher) if self.teacher else None

    def _divisors(self) -> dict[str, int]:
        return {"unroll_steps": self.unroll_steps, "minibatch_size": self.minibatch_size}


class RNDConfig(PPOConfig):
    fixed_keys = PPOConfig.fixed_keys | {"rnd_hidden", "rnd_outputs"}

    rnd_weight: Weight = Field(
        0.1, description="Weight of the bonus, which is the prediction error over its running deviation."
    )
    rnd_hidden: list[Size] = Field([128, 128], description="Dense widths of the predictor and its target.")
    rnd_outputs: Size = Field(64, description="Number of random features to predict.")
    rnd_learning_rate: Positive = Field(1e-4, description="The predictor's step size.")
    rnd_updates: Size = Field(4, description="The predictor's updates on a batch, each on a part of it.")


class IMPALAConfig(ActorCriticConfig):
    atari_defaults = {"learning_rate": 6e-4, "batch_steps": 640, "unroll_steps": 20}  # noqa: RUF012

    unroll_steps: Size = inherited(OnPolicyConfig, "unroll_steps", 32)
    batch_steps: Size = inherited(OnPolicyConfig, "batch_steps", 512)
    max_lag: Count = inherited(OnPolicyConfig, "max_lag", 2)
    max_grad_norm: Positive | None = inherited(AlgoConfig, "max_grad_norm", 40.0)
    entropy_weight: Weight = inherited(ActorCriticConfig, "entropy_weight", 0.01)
    epochs: Size = Field(1, description="Updates on each batch. V-trace corrects the later ones.")
    trace_decay: Fraction = Field(1.0, description="V-trace's lambda.")
    rho_clip: Positive = Field(1.0, description="Limit on the importance ratio in value targets.")
    trace_clip: Positive = Field(1.0, description="Limit on the ratio in the trace.")
    policy_rho_clip: Positive = Field(1.0, description="Limit on the ratio in the policy gradient.")
