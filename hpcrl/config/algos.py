"""Settings of the built-in algorithms. They live apart from the algorithms so that reading needs no torch."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hpcrl.config.fields import Count, Fraction, Positive, Section, Size, Weight


@dataclass(frozen=True)
class Cadence:
    """All that the runtime knows of how an algorithm consumes data."""

    unroll_steps: int
    unrolls: int  # per iteration, over all ranks
    overlap: int = 0  # steps that an unroll repeats from the start of the next
    max_lag: int | None = None  # in iterations; None means that data of any age will do
    replay_capacity: int = 0

    @property
    def iteration_steps(self) -> int:
        return self.unrolls * self.unroll_steps


class AlgoConfig(Section):
    atari_defaults: ClassVar[dict[str, Any]] = {}
    # Keys that shape the model or the stored replay, and so cannot change in mid-run.
    fixed_keys: ClassVar[frozenset[str]] = frozenset()

    name: str
    learning_rate: Positive = Field(1e-3, description="Adam's step size.")
    learning_rate_schedule: Literal["constant", "linear"] = Field(
        "constant", description="`linear` falls to zero at `stop.env_steps`."
    )
    discount: Fraction = Field(0.99, description="Discount per step.")
    max_grad_norm: Positive | None = Field(0.5, description="Limit on the averaged gradient's norm.")

    def cadence(self, ranks: int) -> Cadence:
        """Raises ValueError if the settings cannot be divided among so many ranks."""
        raise NotImplementedError

    def unsupported(self, *, discrete_actions: bool) -> str | None:
        """Why this algorithm cannot learn such an env, if it cannot."""
        return None


class PPOConfig(AlgoConfig):
    atari_defaults = {  # noqa: RUF012
        "learning_rate": 2.5e-4,
        "epochs": 4,
        "clip": 0.1,
        "entropy_weight": 0.01,
        "normalize_returns": False,
    }
    fixed_keys = frozenset({"normalize_observations", "normalize_returns"})

    unroll_steps: Size = Field(128, description="Consecutive steps of one env in an unroll.")
    batch_steps: Size = Field(2048, description="Env steps per iteration, over all ranks.")
    minibatch_size: Size = Field(256, description="Steps per update, over all ranks.")
    epochs: Size = Field(10, description="Passes over each batch.")
    max_lag: Count = Field(
        1,
        description="Iterations by which the acting policy may trail. 0 makes collecting wait for learning.",
    )
    gae_lambda: Fraction = Field(0.95, description="GAE's trace decay.")
    clip: Positive = Field(0.2, description="Clipping range of the probability ratio.")
    value_weight: Weight = Field(0.5, description="Weight of the squared value error.")
    entropy_weight: Weight = Field(0.0, description="Weight of the entropy bonus.")
    normalize_observations: bool = Field(
        True, description="Standardise vector observations by running statistics."
    )
    normalize_returns: bool = Field(True, description="The critic predicts standardised returns.")

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        for key in ("unroll_steps", "minibatch_size"):
            size = getattr(self, key)
            if self.batch_steps % size:
                nearest = math.lcm(self.unroll_steps, self.minibatch_size)
                raise ValueError(
                    f"batch_steps ({self.batch_steps}) must be a multiple of {key} ({size}); "
                    f"try batch_steps={nearest * math.ceil(self.batch_steps / nearest)}"
                )
        return self

    def cadence(self, ranks: int) -> Cadence:
        unrolls = self.batch_steps // self.unroll_steps
        if unrolls < ranks:
            raise ValueError(
                f"algo.batch_steps holds {unrolls} unrolls, too few for {ranks} learner ranks; "
                f"raise it to {ranks * self.unroll_steps} or lower algo.unroll_steps"
            )
        return Cadence(self.unroll_steps, unrolls, max_lag=self.max_lag)


class EpsilonConfig(Section):
    schedule: Literal["linear", "exponential"] = Field("linear", description="How epsilon falls.")
    start: Fraction = Field(1.0, description="Chance of a random action at the first step.")
    end: Fraction = Field(0.05, description="The chance that it falls to.")
    steps: Size = Field(
        20_000, description="Env steps of the linear fall, or the exponential's time constant."
    )

    def at(self, env_steps: int) -> float:
        elapsed = env_steps / self.steps
        left = math.exp(-elapsed) if self.schedule == "exponential" else max(0.0, 1 - elapsed)
        return self.end + (self.start - self.end) * left


class DQNConfig(AlgoConfig):
    atari_defaults = {  # noqa: RUF012
        "learning_rate": 1e-4,
        "batch_size": 32,
        "replay_capacity": 1_000_000,
        "warmup_steps": 20_000,
        "target_every_updates": 2_000,
        "epsilon": {"end": 0.01, "steps": 250_000},
    }
    fixed_keys = frozenset({"dueling", "n_step", "unroll_steps"})

    max_grad_norm: Positive | None = Field(10.0, description="Limit on the averaged gradient's norm.")
    batch_size: Size = Field(128, description="Transitions per update, over all ranks.")
    steps_per_update: Positive = Field(4.0, description="Env steps per update: the replay ratio.")
    n_step: Size = Field(3, description="Rewards summed before bootstrapping.")
    replay_capacity: Size = Field(100_000, description="Transitions kept, over all ranks.")
    warmup_steps: Count = Field(1_000, description="Env steps before the first update.")
    target_every_updates: Size = Field(100, description="Updates between copies to the target network.")
    double: bool = Field(True, description="The online network picks the bootstrap action.")
    dueling: bool = Field(True, description="Separate value and advantage outputs.")
    loss: Literal["huber", "squared"] = Field("huber", description="Loss on the TD error.")
    prioritized: bool = Field(False, description="Draw transitions by their TD error.")
    priority_alpha: Fraction = Field(0.6, description="Exponent of the priorities.")
    priority_beta: Fraction = Field(0.4, description="Exponent of the importance weights at first.")
    priority_beta_updates: Count = Field(
        100_000, description="Updates over which that exponent rises to 1. 0 holds it."
    )
    epsilon: EpsilonConfig = EpsilonConfig()
    unroll_steps: Size = Field(32, description="Consecutive steps of one env in an unroll.")
    publish_every_steps: Size = Field(
        256, description="Env steps between new weights for collectors, rounded up to an unroll a rank."
    )

    def cadence(self, ranks: int) -> Cadence:
        if self.batch_size < ranks:
            raise ValueError(
                f"algo.batch_size ({self.batch_size}) must be at least the {ranks} learner ranks"
            )
        if self.replay_capacity < ranks * self.unroll_steps:
            raise ValueError(
                f"algo.replay_capacity must hold an unroll for each rank: {ranks * self.unroll_steps} or more"
            )
        unrolls = ranks * math.ceil(self.publish_every_steps / self.unroll_steps / ranks)
        return Cadence(self.unroll_steps, unrolls, self.n_step - 1, replay_capacity=self.replay_capacity)

    def unsupported(self, *, discrete_actions: bool) -> str | None:
        if discrete_actions:
            return None
        return 'DQN needs discrete actions, but the env\'s are continuous. Use algo.name="ppo".'


ALGO_CONFIGS: dict[str, type[AlgoConfig]] = {"dqn": DQNConfig, "ppo": PPOConfig}
