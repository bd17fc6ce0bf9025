"""The base classes of the config's `algo` section. It does not import torch."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    Union,
    get_args,
    get_origin,
)

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationError,
    model_serializer,
    model_validator,
)

from hpcrl.config.arguments import stored
from hpcrl.config.fields import (
    Count,
    Fixed,
    Fraction,
    Mutability,
    Positive,
    Section,
    Size,
    Startup,
    Weight,
    as_list,
    is_reference,
)
from hpcrl.config.many_envs import scaled_defaults
from hpcrl.config.schedule import Schedule
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.config.model import ModelConfig
    from hpcrl.spaces.spec import Spec

NormalizeObservations = Annotated[
    Fixed[bool], Field(description="Standardise vector observations by running statistics, or a dataset's.")
]


@dataclass(frozen=True)
class Cadence:
    """A description of how an algorithm consumes data. The runtime knows nothing else about that."""

    unroll_steps: int
    unrolls: int  # per iteration, over all ranks
    overlap: int = 0  # steps that an unroll repeats from the start of the next
    max_lag: int = 0  # the iterations that are collected in advance, and so with older weights
    replay_capacity: int = 0

    @property
    def iteration_steps(self) -> int:
        return self.unrolls * self.unroll_steps

    @property
    def usable_envs(self) -> int:
        """Returns how many envs can be stepped at once. Any others take turns with them."""
        return self.unrolls * max(1, self.max_lag)

    def lease_sizes(self, rank: int, ranks: int, envs: int) -> list[int]:
        """Returns the unrolls in each of a rank's leases for one iteration. A collector has `envs` envs."""
        total = len(range(rank, self.unrolls, ranks))
        return [min(envs, total - start) for start in range(0, total, envs)]


def unrolls_for(batch_steps: int, unroll_steps: int, ranks: int) -> int:
    """Returns the number of unrolls in a batch. Raises ValueError if there is not one for each rank."""
    if (unrolls := batch_steps // unroll_steps) < ranks:
        raise ValueError(
            f"algo.batch_steps holds {unrolls} unrolls, too few for {ranks} learner ranks; "
            f"raise it to {ranks * unroll_steps} or lower algo.unroll_steps"
        )
    return unrolls


class OptimizerSettings(NamedTuple):
    """The keys of `algo` that `Trainer.make_optimizer` reads."""

    optimizer: str = "adam"
    optimizer_kwargs: Mapping[str, Any] = {}
    # If one of these follows a schedule, this is its largest value.
    weight_decay: float | None = None
    learning_rate: float = 1e-3


def is_optimizer_name(name: object) -> bool:
    return isinstance(name, str) and (name in ("adam", "adamw", "rmsprop") or is_reference(name))


def _known_optimizer(name: str) -> str:
    if not is_optimizer_name(name):
        raise ValueError(
            f'must be "adam", "adamw", "rmsprop" or a class, such as "torch.optim:SGD", not {name!r}'
        )
    return name


Optimizer = Annotated[str, AfterValidator(_known_optimizer)]


class AlgoConfig(Section):
    """The settings that all algorithms share, with the methods through which the runtime reads them.

    A config may give a `Schedule` for a float. The attribute is a float all the same, which `at` advances.
    """

    # Other defaults for Atari, and for a model.factory.
    atari_defaults: ClassVar[dict[str, Any]] = {}
    factory_defaults: ClassVar[dict[str, Any]] = {}
    # The keys that are marked `Fixed` and `Startup`, here or in a base class. A class may list more.
    fixed_keys: ClassVar[frozenset[str]] = frozenset()
    startup_keys: ClassVar[frozenset[str]] = frozenset()
    takes_any_game: ClassVar[bool] = False  # whether it can learn in one seat of a game, without a league
    has_critic: ClassVar[bool] = True  # whether model.critic_only has a network to give its fields to
    # Keys that apply only while another key is set, or is set to the given value.
    dependent_keys: ClassVar[dict[str, tuple[str, str | None]]] = {}
    # The values of model.recurrent that the algorithm works with. The first is the default.
    recurrence: ClassVar[tuple[bool, ...]] = (False, True)

    name: Fixed[str] = Field(description="A built-in algorithm, or `module:Class`.")
    learning_rate: Positive = Field(1e-3, description="The optimiser's step size.")
    learning_rate_schedule: Literal["constant", "linear", "cosine_to_half"] = Field(
        "constant", description="By `stop.env_steps`, `linear` falls to zero, and `cosine_to_half` to half."
    )
    optimizer: Fixed[Optimizer] = Field(
        "adam", description="`adam`, `adamw`, `rmsprop`, or a torch optimiser as `module:Class`."
    )
    optimizer_kwargs: Fixed[dict[str, Any]] = Field(
        {}, description="Further arguments of the optimiser's class, such as `eps` or `momentum`."
    )
    weight_decay: Weight | None = Field(
        None, description="Default: the optimiser's own, which is 0.01 for `adamw` and else 0."
    )
    discount: Fraction = Field(0.99, description="Discount per step.")
    max_grad_norm: Positive | None = Field(0.5, description="Limit on the averaged gradient's norm.")
    reward_weights: list[float] | None = Field(
        None, description="A weight for each channel of a vector reward. Default: 1 for each."
    )

    _schedules: dict[str, Schedule] = PrivateAttr({})

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        classes = [base for base in cls.__mro__ if issubclass(base, AlgoConfig)]
        for name, mark in ("fixed_keys", Mutability.FIXED), ("startup_keys", Mutability.STARTUP):
            keys = {key for base in classes for key in getattr(base, name)}
            keys |= {
                key for base in classes for key, field in base.model_fields.items() if mark in field.metadata
            }
            setattr(cls, name, frozenset(keys))

    @classmethod
    def special_defaults(cls, kind: Literal["atari_defaults", "factory_defaults"]) -> dict[str, Any]:
        """Returns those defaults, less the keys to which a subclass has given defaults of its own since."""
        redeclared: set[str] = set()
        for base in cls.__mro__:
            if kind in vars(base):
                break
            redeclared |= inspect.get_annotations(base).keys()
        return {key: value for key, value in getattr(cls, kind).items() if key not in redeclared}

    @classmethod
    def defaults_beside(cls, sections: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Returns other defaults for `algo` and `model`, given those sections and `stop`, all unchecked."""
        return {}

    @classmethod
    def defaults_for_rank_envs(cls, algo: Mapping[str, Any], envs: int, run_steps: float) -> dict[str, Any]:
        """Returns other defaults for the settings `algo`, if the ranks' `envs` make `run_steps` in all."""
        return {}

    @model_validator(mode="wrap")
    @classmethod
    def _take_schedules(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(data, Mapping):
            return validate(data)
        floats = [key for key, field in cls.model_fields.items() if _is_float(field.annotation)]
        if functions := [key for key in floats if callable(data.get(key))]:
            raise ValueError(
                f"{functions[0]} cannot be a function. A schedule is dict(start=..., end=..., steps=...)"
            )
        schedules = {
            key: cls._schedule(key, data[key]) for key in floats if isinstance(data.get(key), Mapping)
        }
        if not schedules:
            return validate(data)
        # Both ends must be valid values, except that a schedule may touch 0, as a learning rate's often does.
        for side in "end", "start":
            ends = {key: getattr(one, side) or sys.float_info.min for key, one in schedules.items()}
            config = validate({**data, **ends})
        if "learning_rate" in schedules and config.learning_rate_schedule != "constant":
            raise ValueError("learning_rate is a schedule already; leave out learning_rate_schedule")
        config._schedules = schedules
        return config.at(0)

    @classmethod
    def _schedule(cls, key: str, data: Mapping[str, Any]) -> Schedule:
        if key in cls.fixed_keys | cls.startup_keys:
            raise ValueError(f"{key} is read only at the start, so it takes no schedule; give a number")
        try:
            return Schedule.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(
                f'{key} must be a number or dict(start=..., end=..., steps=..., shape="linear"). '
                + ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            ) from None

    @model_serializer(mode="wrap")
    def _with_schedules(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return self._stored(serialize) | {key: one.model_dump() for key, one in self._schedules.items()}

    def _stored(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Returns the settings as JSON. Those of a user's algorithm may have any type."""
        values = {key: value for key, value in self if not isinstance(value, BaseModel)}
        return {key: stored(values.get(key, one), f"algo.{key}") for key, one in serialize(self).items()}

    def at(self, env_steps: int) -> Self:
        """Returns the settings with each scheduled float at its value after `env_steps` steps."""
        values = {key: one.at(env_steps) for key, one in self._schedules.items()}
        return self.model_copy(update=values) if values else self

    def optimizer_settings(self) -> OptimizerSettings:
        return OptimizerSettings(
            self.optimizer, self.optimizer_kwargs, self._peak("weight_decay"), self._peak("learning_rate")
        )

    def _peak(self, key: str) -> Any:
        schedule = self._schedules.get(key)
        return max(schedule.start, schedule.end) if schedule else getattr(self, key)

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys that differ from their defaults to no effect, with the setting that each needs."""
        return {
            key: f'algo.{switch}="{value}"' if value else f"algo.{switch}"
            for key, (switch, value) in self.dependent_keys.items()
            if getattr(self, key) != type(self).model_fields[key].default
            and (getattr(self, switch) != value if value else getattr(self, switch) is None)
        }

    def cadence(self, ranks: int) -> Cadence:
        """Returns how the algorithm consumes data. Raises ValueError if its sizes do not suit `ranks`."""
        raise NotImplementedError

    def require_model(self, model: "ModelConfig", ranks: int) -> None:
        """Raises ValueError if these settings do not suit the `model` section."""

    def unchangeable_keys(self) -> frozenset[str]:
        """Returns the keys that `resume --set` cannot change, given these settings."""
        return self.fixed_keys

    def setting_for(self, unrolls: int) -> str:
        """Returns the setting with which an iteration has that many unrolls, and so uses that many envs."""
        return f"algo.batch_steps={unrolls * self.cadence(1).unroll_steps}"

    def unsupported(self, spec: "Spec") -> str | None:
        """Returns why the algorithm cannot learn an env with these spaces, or None if it can."""
        return None

    def atari_kwargs(self) -> dict[str, Any]:
        """Returns the defaults of env.kwargs with which this algorithm trains on Atari."""
        return {}

    def datasets(self) -> list[str]:
        """Returns the paths of the datasets to learn from."""
        return []

    @property
    def is_mixing(self) -> bool:
        """Returns whether the run keeps its datasets beside live data."""
        return False

    @property
    def is_offline(self) -> bool:
        """Returns whether the run learns from datasets alone, and so steps no training env."""
        return bool(self.datasets()) and not self.is_mixing

    def guide(self) -> tuple[str, str] | None:
        """Returns the config key and value of a teacher or expert that collectors also run, if any."""
        return None

    def guide_share(self, env_steps: int) -> float:
        """Returns the probability that the env gets the guide's action rather than the learner's."""
        return 0.0

    def require_support(self, spec: "Spec") -> None:
        """Raises InputError if the algorithm or algo.reward_weights does not suit the env."""
        if self.reward_weights and len(self.reward_weights) != spec.reward_channels:
            raise InputError(
                f"algo.reward_weights has {len(self.reward_weights)} weights, but the env's reward has "
                f"{spec.reward_channels} channel(s). Give one for each."
            )
        if problem := self.unsupported(spec):
            raise InputError(problem)


def _is_float(annotation: Any) -> bool:
    """Returns whether the type is float, which may be constrained or optional."""
    if get_origin(annotation) is Annotated:
        return _is_float(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return all(one is NoneType or _is_float(one) for one in get_args(annotation))
    return annotation is float


class ClassFacts(Section):
    """What a user's algorithm class answered when its run was started."""

    given: dict[str, JsonValue]  # the `algo` section, before the class filled in its defaults
    filled: list[str]  # the dotted keys of other sections that it filled in
    datasets: list[str]
    guide: list[str] | None
    unchangeable_keys: list[str]
    cadence: dict[str, int] | None = None  # the fields of `Cadence`, by which its jobs are sized


class UnresolvedAlgoConfig(AlgoConfig):
    """The settings of a user's algorithm, in a process that has not imported its class, and so not torch.

    `validation.resolved` imports it, and checks them.
    """

    model_config = ConfigDict(extra="allow")

    class_facts: ClassFacts | None = None  # None until the class has been asked
    # The algorithm's class may declare these with other types.
    optimizer: Any = "adam"
    optimizer_kwargs: Any = None
    weight_decay: Any = None

    def datasets(self) -> list[str]:
        return self.class_facts.datasets if self.class_facts else []

    @property
    def is_mixing(self) -> bool:
        return getattr(self, "dataset_share", None) is not None

    def guide(self) -> tuple[str, str] | None:
        guide = self.class_facts and self.class_facts.guide
        return (guide[0], guide[1]) if guide else None

    def unchangeable_keys(self) -> frozenset[str]:
        return self.fixed_keys | frozenset(self.class_facts.unchangeable_keys if self.class_facts else ())

    def _stored(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        given = {key: value for key, value in self if key in self.model_fields_set}
        return given | ({"class_facts": self.class_facts.model_dump()} if self.class_facts else {})


class OnPolicyConfig(AlgoConfig):
    """The settings of algorithms that learn from each fresh batch and then drop it.

    `ReplayConfig` and `SequenceConfig` also have these attributes, and `unsupported`.

    Attributes:
        fixed_keys: The keys of the type `Fixed`. A class may list more.
        startup_keys: The keys of the type `Startup`. A class may list more.
        recurrence: The values of `model.recurrent` that the algorithm works with. The first is the default.
    """

    unroll_steps: Size = Field(128, description="Consecutive steps of one env in an unroll.")
    batch_steps: Size = Field(2048, description="Env steps per iteration, over all ranks.")
    max_lag: Count = Field(
        0,
        description="Largest policy lag, in iterations. Above 0, collectors go on while the ranks learn.",
    )

    def _divisors(self) -> dict[str, int]:
        """Returns the keys, with their values, of which `batch_steps` must be a multiple."""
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
    """The settings of algorithms that learn from replay."""

    max_grad_norm: Positive | None = 10.0
    dataset: Fixed[str | list[str] | None] = Field(
        None,
        description="Files, globs or Minari datasets to learn from: offline, unless `dataset_share` is set.",
    )
    dataset_share: Fraction | None = Field(
        None, description="The share of each batch that comes from `dataset`. The rest is live data."
    )
    batch_size: Size = Field(128, description="Transitions per update, over all ranks.")
    steps_per_update: Startup[Positive] = Field(
        4.0, description="Env steps per update. Sets the replay ratio."
    )
    n_step: Fixed[Size] = Field(3, description="Rewards summed before bootstrapping.")
    replay_capacity: Size = Field(100_000, description="Transitions kept, over all ranks.")
    warmup_steps: Startup[Count] = Field(1_000, description="Env steps before the first update.")
    prioritized: Startup[bool] = Field(False, description="Use prioritized replay, which draws by TD error.")
    priority_alpha: Startup[Weight] = Field(0.6, description="Exponent of the priorities.")
    priority_beta: Fraction = Field(0.4, description="Initial exponent of the importance weights.")
    priority_beta_updates: Count = Field(
        100_000, description="Updates over which `priority_beta` rises to 1. With 0, it stays constant."
    )
    unroll_steps: Fixed[Size] = Field(32, description="Consecutive steps of one env in an unroll.")
    max_weights_age: Startup[Count] = Field(
        64, description="Largest policy lag, in updates. Raise it to step more envs at once."
    )
    publish_every_steps: Startup[Size | None] = Field(
        None,
        description="Env steps per iteration, rounded up to whole unrolls per rank. Default: as many as earn "
        "`max_weights_age` updates.",
    )

    @model_validator(mode="after")
    def _share_has_dataset(self) -> Self:
        if self.is_mixing and not self.datasets():
            raise ValueError('dataset_share needs dataset="FILE.h5"; set both, or set dataset_share=None')
        return self

    @classmethod
    def defaults_for_rank_envs(cls, algo: Mapping[str, Any], envs: int, run_steps: float) -> dict[str, Any]:
        usual = {key: field.default for key, field in cls.model_fields.items()}
        return scaled_defaults(usual, algo, envs, run_steps)

    @property
    def overlap(self) -> int:
        return self.n_step - 1

    def describe_updates(self, envs: int) -> str:
        """Returns the settings that depend on the number of envs in all ranks, in words."""
        return (
            f"{envs / self.steps_per_update:,.4g} updates for each step of all {envs:,} envs "
            f"(algo.steps_per_update={self.steps_per_update:g}), with batch_size={self.batch_size}, "
            f"warmup_steps={self.warmup_steps} and replay_capacity={self.replay_capacity}"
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
        # The env steps that may be learned from between the making of an unroll and its arrival.
        allowed = int(min(self.max_weights_age * self.steps_per_update, self.replay_capacity))
        if self.publish_every_steps:
            unrolls = ranks * math.ceil(self.publish_every_steps / self.unroll_steps / ranks)
        else:
            unrolls = ranks * max(1, allowed // self.unroll_steps // ranks)
        max_lag = allowed // (unrolls * self.unroll_steps)
        return Cadence(self.unroll_steps, unrolls, self.overlap, max_lag, self.replay_capacity)

    def setting_for(self, unrolls: int) -> str:
        steps = unrolls * self.unroll_steps
        settings = [f"algo.max_weights_age={math.ceil(steps / self.steps_per_update)}"]
        if self.publish_every_steps:
            settings.append("algo.publish_every_steps=None")
        if steps > self.replay_capacity:
            settings.append(f"algo.replay_capacity={steps} or more")
        return " and ".join(settings)

    def datasets(self) -> list[str]:
        return as_list(self.dataset)

    @property
    def is_mixing(self) -> bool:
        return self.dataset_share is not None

    def updates_earned(self, env_steps: int) -> int:
        """Returns the total number of updates that the replay ratio allows after `env_steps` steps."""
        return int(max(0, env_steps - self.warmup_steps) / self.steps_per_update)

    def priority_beta_at(self, updates: int) -> float:
        """Returns the importance weights' exponent, which rises linearly from `priority_beta` to 1."""
        if not self.priority_beta_updates:
            return self.priority_beta
        return Schedule(start=self.priority_beta, end=1.0, steps=self.priority_beta_updates).at(updates)


class SequenceConfig(ReplayConfig):
    """The settings of algorithms that draw sequences, which may begin at any step, from replay."""

    sequence_steps: Fixed[Size] = Field(16, description="The most steps in a sequence that replay draws.")

    @property
    def overlap(self) -> int:
        return max(self.sequence_steps, self.n_step) - 1
