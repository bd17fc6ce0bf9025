"""This module holds the base classes of the config's `algo` section. It does not import torch."""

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
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationError,
    model_serializer,
    model_validator,
)

from hpcrl.config.fields import Count, Fraction, Positive, Section, Size, Weight, as_list, is_reference
from hpcrl.config.schedule import Schedule
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.spaces.spec import Spec


@dataclass(frozen=True)
class Cadence:
    """A description of how an algorithm consumes data. The runtime knows nothing else about that."""

    unroll_steps: int
    unrolls: int  # per iteration, over all ranks
    overlap: int = 0  # steps that an unroll repeats from the start of the next
    max_lag: int | None = None  # in iterations; None means that data of any age will do
    replay_capacity: int = 0
    max_weights_age: int = 0  # in updates; how long a collector may put off fetching newer weights

    @property
    def iteration_steps(self) -> int:
        return self.unrolls * self.unroll_steps

    @property
    def needs_fresh_unrolls(self) -> bool:
        """Returns whether an unroll that its iteration does not use is too old for the next."""
        return self.max_lag is not None and not self.overlap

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


class AlgoConfig(Section):
    """The settings that all algorithms share, with the methods through which the runtime reads them.

    A config may give a `Schedule` for a float. The attribute is a float all the same, which `at` advances.
    """

    atari_defaults: ClassVar[dict[str, Any]] = {}
    # Keys that shape the model or the stored replay, and so cannot change in mid-run.
    fixed_keys: ClassVar[frozenset[str]] = frozenset()
    # Keys that are read only when a process starts, so that no schedule or callback can change them.
    startup_keys: ClassVar[frozenset[str]] = frozenset()
    has_critic: ClassVar[bool] = True  # whether model.critic_only has a network to give its fields to
    # Keys that apply only while another key is set, or is set to the given value.
    dependent_keys: ClassVar[dict[str, tuple[str, str | None]]] = {}
    # The values of model.recurrent that the algorithm works with. The first is the default.
    recurrence: ClassVar[tuple[bool, ...]] = (False, True)

    name: str = Field(description="A built-in algorithm, or `module:Class`.")
    learning_rate: Positive = Field(1e-3, description="The optimiser's step size.")
    learning_rate_schedule: Literal["constant", "linear"] = Field(
        "constant", description="`linear` falls to zero at `stop.env_steps`."
    )
    optimizer: Annotated[str, AfterValidator(_known_optimizer)] = Field(
        "adam", description="`adam`, `adamw`, `rmsprop`, or a torch optimiser as `module:Class`."
    )
    optimizer_kwargs: dict[str, JsonValue] = Field(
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
        return serialize(self)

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

    def unsupported(self, spec: "Spec") -> str | None:
        """Returns why the algorithm cannot learn an env with these spaces, or None if it can."""
        return None

    def atari_kwargs(self) -> dict[str, Any]:
        """Returns the defaults of env.kwargs with which this algorithm trains on Atari."""
        return {}

    def datasets(self) -> list[str]:
        """Returns the paths of the datasets to learn from. A run that has any starts no collectors."""
        return []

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


def inherited(base: type[AlgoConfig], key: str, default: Any) -> Any:
    """Returns a field with the description of a base class's key and another default."""
    return Field(default, description=base.model_fields[key].description)


def _is_float(annotation: Any) -> bool:
    """Returns whether the type is float, which may be constrained or optional."""
    if get_origin(annotation) is Annotated:
        return _is_float(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return all(one is NoneType or _is_float(one) for one in get_args(annotation))
    return annotation is float


class UnresolvedAlgoConfig(AlgoConfig):
    """The unchecked settings of a user's algorithm.

    The algorithm's own class imports torch, so the check waits until `validation.resolved` is called.
    """

    model_config = ConfigDict(extra="allow")

    # The algorithm's class may declare these with other types.
    optimizer: Any = "adam"
    optimizer_kwargs: Any = None
    weight_decay: Any = None

    def guide(self) -> tuple[str, str] | None:
        """Returns what would be the guide if the class is a subclass of PPO or BC, so that it gets frozen."""
        given = [(f"algo.{key}", value) for key, value in self if key in ("teacher", "expert")]
        return next(((key, value) for key, value in given if value and isinstance(value, str)), None)

    def _stored(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


class OnPolicyConfig(AlgoConfig):
    """The settings of algorithms that learn from each fresh batch and then drop it."""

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

    fixed_keys = frozenset({"n_step", "unroll_steps", "dataset"})
    startup_keys = frozenset(
        {"steps_per_update", "warmup_steps", "prioritized", "priority_alpha", "max_weights_age"}
    )

    max_grad_norm: Positive | None = Field(10.0, description="Limit on the averaged gradient's norm.")
    dataset: str | list[str] | None = Field(
        None,
        description="HDF5 files or Minari folders to learn from offline. Resume with None to go online.",
    )
    batch_size: Size = Field(128, description="Transitions per update, over all ranks.")
    steps_per_update: Positive = Field(4.0, description="Env steps per update. Sets the replay ratio.")
    n_step: Size = Field(3, description="Rewards summed before bootstrapping.")
    replay_capacity: Size = Field(100_000, description="Transitions kept, over all ranks.")
    warmup_steps: Count = Field(1_000, description="Env steps before the first update.")
    prioritized: bool = Field(False, description="Use prioritized replay, which draws by TD error.")
    priority_alpha: Weight = Field(0.6, description="Exponent of the priorities.")
    priority_beta: Fraction = Field(0.4, description="Initial exponent of the importance weights.")
    priority_beta_updates: Count = Field(
        100_000, description="Updates over which `priority_beta` rises to 1. With 0, it stays constant."
    )
    unroll_steps: Size = Field(32, description="Consecutive steps of one env in an unroll.")
    publish_every_steps: Size = Field(
        256, description="Env steps between new weights for collectors, rounded up to whole unrolls per rank."
    )
    max_weights_age: Count = Field(
        1_000,
        description="Updates by which a collector's weights may lag, while fetching them would be costly.",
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
        return Cadence(
            self.unroll_steps,
            unrolls,
            self.overlap,
            replay_capacity=self.replay_capacity,
            max_weights_age=self.max_weights_age,
        )

    def datasets(self) -> list[str]:
        return as_list(self.dataset)

    def updates_earned(self, env_steps: int) -> int:
        """Returns the total number of updates that the replay ratio allows after `env_steps` steps."""
        return int(max(0, env_steps - self.warmup_steps) / self.steps_per_update)

    def priority_beta_at(self, updates: int) -> float:
        """Returns the importance weights' exponent, which rises linearly from `priority_beta` to 1."""
        start, span = self.priority_beta, self.priority_beta_updates
        return start + (1 - start) * min(1.0, updates / span) if span else start
