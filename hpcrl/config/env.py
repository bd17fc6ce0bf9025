"""This module holds the config's `env` and `eval` sections."""

import re
from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from hpcrl.config.entities import ActionPartConfig, SpaceKey
from hpcrl.config.fields import Call, Count, Reference, Section, Size
from hpcrl.config.simulators import needs_gpu, suite_of
from hpcrl.spaces.structure import MAX_ENTITIES, MAX_SLOTS, PartRule, Structure


def is_atari(env_id: str | None) -> bool:
    """Returns whether the id gets ale-py's native vector env and the standard Atari preprocessing."""
    return bool(env_id and re.fullmatch(r"(ale_py:)?(ALE/\w+-v5|\w+NoFrameskip-v[04])", env_id))


class EnvConfig(Section):
    id: str | None = Field(
        None,
        description="A Gymnasium id, where `module:Id` imports the module first; `OpenSpiel/NAME`; "
        "`PettingZoo/ID`; or a simulator's `SUITE/TASK`, where the suite is EnvPool, gymnax, IsaacLab, "
        "JaxMARL, ManiSkill, mjlab, pgx or Playground.",
    )
    factory: Reference | None = Field(
        None, description="`module:function`, or the function itself, that returns an env."
    )
    kwargs: dict[str, JsonValue] = Field({}, description="Arguments of the env.")
    gets_seed: bool = Field(
        True, description="A factory with a parameter `seed` gets one. `False` leaves it its own default."
    )
    wrappers: list[Call] = Field(
        [], description="Wrappers, innermost first, each as `module:name` or `dict(name=..., kwargs=...)`."
    )
    train_wrappers: list[Call] = Field(
        [], description="Further wrappers, which evaluation and all reported returns leave out."
    )
    max_episode_steps: Size | None = Field(
        None, description="Truncates episodes after this many steps, in place of an id's registered limit."
    )
    masks: bool | None = Field(
        None,
        description="Obey action masks from the env's `info` or `action_masks()`. Default: if there is one "
        "after `reset`; one that first comes later is refused.",
    )
    max_entities: Size = Field(
        MAX_ENTITIES,
        le=MAX_SLOTS,
        description="The most entities in a `Sequence` of the observation, unless an action points at it.",
    )
    entities: dict[SpaceKey, SpaceKey] = Field(
        {}, description="Padded tables of entities in the observation: each one's key, and that of its mask."
    )
    action_parts: dict[SpaceKey, ActionPartConfig] = Field(
        {},
        description="By the key of a part of the action: `points_at`, `plain_options`, `after` and "
        "`used_for`. See [entities](../how-to/entities.md).",
    )
    log_episode: list[str] = Field(
        [], description="Keys of the env's `info` that are logged at the last step of each episode."
    )
    return_weights: list[float] | Literal["first"] | None = Field(
        None,
        description="Weights of a vector reward's channels in reported returns, or `first` for that channel "
        "alone. Default: `algo.reward_weights`; in a league, `first`.",
    )
    log_info: list[str] = Field(
        [], description="Keys of the env's `info` whose means over all steps are logged."
    )
    error_budget: Count = Field(
        0, description="Exceptions in collectors and the evaluator that the whole run survives by restarts."
    )
    needs_gpu: bool | None = Field(
        None,
        description="The tensor env runs only on a GPU, so checks and evaluations get one too. Default: what "
        "the suite of `id` needs.",
    )
    allows_one_env: bool | None = Field(
        None,
        description="A process may make the tensor env only once, so each further one gets its own process. "
        "Default: what the suite of `id` needs.",
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.id is None) == (self.factory is None):
            raise ValueError('give either id="CartPole-v1" or factory="my_module:make_env", and not both')
        return self

    @property
    def label(self) -> str:
        return str(self.id or self.factory)

    @property
    def structure(self) -> Structure:
        rules = {key: PartRule(**dict(part)) for key, part in self.action_parts.items()}
        return Structure(self.max_entities, self.entities, rules)

    @property
    def is_on_gpu(self) -> bool:
        return needs_gpu(self.id, self.needs_gpu)

    @property
    def is_alone(self) -> bool:
        """Returns whether the env must be the only one that its process ever makes."""
        suite = suite_of(self.id)
        return bool(suite and suite.allows_one_env) if self.allows_one_env is None else self.allows_one_env

    @property
    def references(self) -> list[str]:
        own = self.label.partition("/")[2] if suite_of(self.id) else self.label
        return [own, *(wrapper.name for wrapper in self.wrappers + self.train_wrappers)]


class EvalConfig(Section):
    every_steps: Size | None = Field(
        10_000, description="Env steps between evaluations. None turns them off."
    )
    episodes: Size = Field(10, le=100_000, description="Episodes in each evaluation.")
    max_episode_steps: Size | None = Field(
        None, description="Scores only this many steps of an evaluation episode. Default: the whole episode."
    )
    epsilon: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of random actions in evaluation. Default: 0.001 on Atari, else 0.",
    )
    envs: dict[str, dict[str, JsonValue]] = Field(
        {}, max_length=64, description="Further evaluation envs by name, each as its changes to `env`."
    )
    video_every_steps: Size | None = Field(
        None,
        description="Env steps between [videos](../how-to/evaluating.md#videos-during-training) of the "
        "evaluated weights, in the run's `videos/`.",
    )

    @model_validator(mode="after")
    def _videos_have_evaluations(self) -> Self:
        if self.video_every_steps and not self.every_steps:
            raise ValueError(
                "video_every_steps films the weights that are evaluated; set eval.every_steps, or "
                "eval.video_every_steps=None"
            )
        return self

    @model_validator(mode="after")
    def _names_fit_in_metrics(self) -> Self:
        for name in self.envs:
            if not re.fullmatch(r"[\w-]+", name) or name in ("episode", "info", "train", "eval"):
                raise ValueError(
                    f"{name!r} cannot name one of envs. Use letters, digits, _ and -, and none of the words "
                    "episode, info, train and eval"
                )
        return self
