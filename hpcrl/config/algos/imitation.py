"""The settings of behaviour cloning."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from hpcrl.config.algo_base import AlgoConfig, Cadence, unrolls_for
from hpcrl.config.algos.on_policy import RAW_FOR_A_FACTORY, NormalizeObservations
from hpcrl.config.fields import Count, Fixed, Fraction, Positive, Size, Startup, as_list, is_script
from hpcrl.config.schedule import Schedule


class BCConfig(AlgoConfig):
    """The settings of behaviour cloning, from a dataset or from an expert that acts in the env."""

    factory_defaults = RAW_FOR_A_FACTORY
    takes_any_game = True  # it learns from its expert, whoever else plays

    max_grad_norm: Positive | None = 10.0
    dataset: Startup[str | list[str] | None] = Field(
        None, description="HDF5 or .npz files, globs of them, or Minari folders or local ids."
    )
    expert: Fixed[str | None] = Field(
        None,
        description="A policy that labels the env's steps, in place of a dataset: a run, a weights file or "
        "`module:function`.",
    )
    fit: Literal["actions", "logits"] = Field(
        "actions", description="Fit the expert's `actions`, or its `logits` by squared error."
    )
    batch_size: Size = Field(256, description="Steps per update, over all ranks.")
    batch_steps: Size = Field(
        4096, description="New steps per iteration, over all ranks. They are shuffled together."
    )
    epochs: Size = Field(1, description="Steps trained on for each new step: passes over a batch.")
    unroll_steps: Fixed[Size] = Field(32, description="Consecutive steps that are read or sent together.")
    burn_in_steps: Startup[Count] = Field(
        8, description="Dataset steps that only warm up the LSTM, before an unroll in mid-episode."
    )
    validation_share: Startup[float] = Field(
        0.0, ge=0, lt=1, description="Share of dataset episodes held out."
    )
    normalize_observations: NormalizeObservations = True
    replay_capacity: Size = Field(100_000, description="Expert steps kept in replay, over all ranks.")
    max_reuse: Size = Field(10, description="The most times that one step in replay is trained on.")
    student_share: Startup[Fraction] = Field(
        0.0, description="Share of actions that the student takes (DAgger)."
    )
    student_ramp_steps: Startup[Count] = Field(
        0, description="Env steps over which `student_share` ramps up."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.dataset) == bool(self.expert):
            raise ValueError(
                'cloning needs either dataset="FILE.h5", or an expert as expert="RUN" or '
                '"module:function", and not both'
            )
        if self.fit == "logits" and (not self.expert or is_script(self.expert)):
            raise ValueError('only an expert that is a network has logits; set fit="actions"')
        if self.batch_steps % math.lcm(self.batch_size, self.unroll_steps):
            raise ValueError(
                f"batch_steps must be a multiple of batch_size ({self.batch_size}) and unroll_steps "
                f"({self.unroll_steps})"
            )
        if self.expert and (self.epochs > self.max_reuse or self.replay_capacity < self.batch_steps):
            raise ValueError(
                "epochs must not exceed max_reuse, and batch_steps must not exceed replay_capacity"
            )
        return self

    def cadence(self, ranks: int) -> Cadence:
        unrolls = unrolls_for(self.batch_steps, self.unroll_steps, ranks)
        capacity = self.replay_capacity if self.expert else 0
        # The expert's labels are right whatever weights the student acted with.
        return Cadence(self.unroll_steps, unrolls, max_lag=1, replay_capacity=capacity)

    def datasets(self) -> list[str]:
        return as_list(self.dataset)

    def guide(self) -> tuple[str, str] | None:
        return ("algo.expert", self.expert) if self.expert else None

    def guide_share(self, env_steps: int) -> float:
        if not self.student_ramp_steps:
            return 1 - self.student_share
        return Schedule(start=1.0, end=1 - self.student_share, steps=self.student_ramp_steps).at(env_steps)
