"""What the settings of every algorithm share, and what they tell the runtime. Reading them needs no torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_serializer, model_validator

from hpcrl.config.fields import Count, Fraction, Positive, Section, Size, Weight
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.spaces.spec import Spec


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


def unrolls_for(batch_steps: int, unroll_steps: int, ranks: int) -> int:
    if (unrolls := batch_steps // unroll_steps) < ranks:
        raise ValueError(
            f"algo.batch_steps holds {unrolls} unrolls, too few for {ranks} learner ranks; "
            f"raise it to {ranks * unroll_steps} or lower algo.unroll_steps"
        )
    return unrolls


class AlgoConfig(Section):
    atari_defaults: ClassVar[dict[str, Any]] = {}
    # Keys that shape the model or the stored replay, and so cannot change in mid-run.
    fixed_keys: ClassVar[frozenset[str]] = frozenset()
    # The values of model.recurrent that the algorithm works with. The first is the default.
    recurrence: ClassVar[tuple[bool, ...]] = (False, True)

    name: str = Field(description="A built-in algorithm, or `module:Class`.")
    learning_rate: Positive = Field(1e-3, description="Adam's step size.")
    learning_rate_schedule: Literal["constant", "linear"] = Field(
        "constant", description="`linear` falls to zero at `stop.env_steps`."
    )
    discount: Fraction = Field(0.99, description="Discount per step.")
    max_grad_norm: Positive | None = Field(0.5, description="Limit on the averaged gradient's norm.")
    reward_weights: list[float] | None = Field(
        None, description="A weight for each channel of a vector reward. Default: 1 for each."
    )

    def cadence(self, ranks: int) -> Cadence:
        """Raises ValueError if the settings cannot be divided among so many ranks."""
        raise NotImplementedError

    def unsupported(self, spec: "Spec") -> str | None:
        """Why this algorithm cannot learn such an env, if it cannot."""
        return None

    def atari_kwargs(self) -> dict[str, Any]:
        """Returns the defaults of env.kwargs with which this algorithm trains on Atari."""
        return {}

    def datasets(self) -> list[str]:
        """Files that take the place of collectors."""
        return []

    def guide(self) -> tuple[str, str] | None:
        """A second policy that collectors run beside the learner's: the key that names it, and its value."""
        return None

    def guide_share(self, env_steps: int) -> float:
        """The chance that its action is the one taken."""
        return 0.0

    def require_support(self, spec: "Spec") -> None:
        if self.reward_weights and len(self.reward_weights) != spec.reward_channels:
            raise InputError(
                f"algo.reward_weights has {len(self.reward_weights)} weights, but the env's reward has "
                f"{spec.reward_channels} channel(s). Give one for each."
            )
        if problem := self.unsupported(spec):
            raise InputError(problem)


class UnresolvedAlgoConfig(AlgoConfig):
    """The settings of a user's algorithm, as given. Its class imports torch, so only roles look at it."""

    model_config = ConfigDict(extra="allow")

    @model_serializer
    def _as_given(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


class OnPolicyConfig(AlgoConfig):
    """For algorithms that learn from each fresh batch, and then drop it."""

    unroll_steps: Size = Field(128, description="Consecutive steps of one env in an unroll.")
    batch_steps: Size = Field(2048, description="Env steps per iteration, over all ranks.")
    max_lag: Count = Field(
        1,
        description="Iterations by which the acting policy may trail. 0 makes collecting wait for learning.",
    )

    def _divisors(self) -> dict[str, int]:
        return {"unroll_steps": self.unroll_steps}

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        for key, size in self._divisors().items():
            if self.batch_steps % size:
                nearest = math.lcm(*self._divisors().values())
                raise ValueError(
                    f"batch_steps ({self.batch_steps}) must be a multiple of {key} ({size}); "
                    f"try batch_steps={nearest * math.ceil(self.batch_steps / nearest)}"
                )
        return self

    def cadence(self, ranks: int) -> Cadence:
        return Cadence(
            self.unroll_steps, unrolls_for(self.batch_steps, self.unroll_steps, ranks), max_lag=self.max_lag
        )


class ReplayConfig(AlgoConfig):
    """For algorithms that learn from replay."""

    fixed_keys = frozenset({"n_step", "unroll_steps"})

    max_grad_norm: Positive | None = Field(10.0, description="Limit on the averaged gradient's norm.")
    batch_size: Size = Field(128, description="Transitions per update, over all ranks.")
    steps_per_update: Positive = Field(4.0, description="Env steps per update: the replay ratio.")
    n_step: Size = Field(3, description="Rewards summed before bootstrapping.")
    replay_capacity: Size = Field(100_000, description="Transitions kept, over all ranks.")
    warmup_steps: Count = Field(1_000, description="Env steps before the first update.")
    prioritized: bool = Field(False, description="Draw by the TD error.")
    priority_alpha: Weight = Field(0.6, description="Exponent of the priorities.")
    priority_beta: Fraction = Field(0.4, description="Exponent of the importance weights at first.")
    priority_beta_updates: Count = Field(
        100_000, description="Updates over which that exponent rises to 1. 0 holds it."
    )
    unroll_steps: Size = Field(32, description="Consecutive steps of one env in an unroll.")
    publish_every_steps: Size = Field(
        256, description="Env steps between new weights for collectors, rounded up to an unroll a rank."
    )

    @property
    def overlap(self) -> int:
        return self.n_step - 1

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
        return Cadence(self.unroll_steps, unrolls, self.overlap, replay_capacity=self.replay_capacity)

    def updates_earned(self, env_steps: int) -> int:
        return int(max(0, env_steps - self.warmup_steps) / self.steps_per_update)

    def priority_beta_at(self, updates: int) -> float:
        start, span = self.priority_beta, self.priority_beta_updates
        return start + (1 - start) * min(1.0, updates / span) if span else start
