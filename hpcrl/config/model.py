"""The config's `model` section, which says what parts the networks are made of."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from hpcrl.config.entities import AttentionConfig
from hpcrl.config.fields import Count, Positive, Reference, Section, Size, is_reference
from hpcrl.config.parts import PRETRAINED, PartFiles, PartNames, PartRates
from hpcrl.core.errors import InputError

# The built-in memories, with the keys that only some of them read.
MEMORIES = {
    "lstm": (),
    "gru": (),
    "mingru": ("memory_layers",),
    "transformer": ("memory_layers", "memory_heads", "memory_steps"),
}
_MEMORY_KEYS = ("lstm_size", "memory_inputs", "memory_kwargs", *MEMORIES["transformer"])
_CRITIC_KEYS = ("critic_hidden", "critic_norm", "critic_blocks", "critic_factory")
# The keys to which an algorithm may give other defaults.
KEYS_FROM_ALGO = ("recurrent", "hidden", "critic_hidden", "norm", "blocks")

Norm = Literal["layer", "batch"] | None


def require_model_size(size: float, keys: str) -> None:
    """Raises InputError if weights of `size` bytes do not fit in a message. `keys` say what to lower."""
    if size > 1 << 30:
        raise InputError(f"The model's weights would take more than 1 GiB, which is the limit. Lower {keys}.")


def _known_memory(name: str) -> str:
    if name not in MEMORIES and not is_reference(name):
        raise ValueError(f"must be {', '.join(MEMORIES)} or your own module as module:name, not {name!r}")
    return name


class ModelConfig(Section):
    """The config's `model` section, whose keys are its attributes."""

    factory: Reference | None = Field(
        None, description="`module:function`, or the function itself, that returns your own encoder."
    )
    kwargs: dict[str, JsonValue] = Field({}, description="Further arguments of `model.factory`.")
    raw_inputs: bool = Field(
        True,
        description="`model.factory`'s module gets observations as they are. Default: on, unless the config "
        "sets `algo.normalize_observations=True`.",
    )
    encoder: Literal["nature", "impala", "grid"] = Field(
        "nature", description="For images: the Nature CNN, IMPALA's ResNet, or a CNN for small grids."
    )
    images: Literal["auto", "basic"] = Field(
        "auto", description="`basic` tells and scales images by their type alone, and ignores their bounds."
    )
    channels: list[Size] | None = Field(
        None, min_length=1, description="CNN widths. Default: [32, 64, 64]; ResNet [16, 32, 32]; grid [16]."
    )
    attention: AttentionConfig = AttentionConfig()
    hidden: list[Size] | None = Field(
        None,
        description="Widths of the dense layers after the encoder. Default: [64, 64]; [512] after a CNN, or "
        "[128] for grids; [] after your own; [256, 256] for SAC, TD3 and IQL; [128, 128] for PQN; [128] for "
        "FlashSAC.",
    )
    norm: Norm = Field(
        None, description="`layer` or `batch`, after each dense layer. PQN has `layer`, and FlashSAC `batch`."
    )
    blocks: Count = Field(
        0, le=64, description="Residual blocks after the dense layers, as wide as the last. FlashSAC has 2."
    )
    head_hidden: list[Size] = Field([], description="Widths of further layers that each head has to itself.")
    value_head_hidden: list[Size] | None = Field(None, description="Value head. Default: `head_hidden`.")
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] | None = Field(
        None, description="Dense layers' activation. Default: tanh for actor-critics on vectors, else relu."
    )
    initial_weights: Literal["orthogonal", "torch"] = Field(
        "orthogonal", description="An actor-critic's first weights. `torch` is its default, as in rsl_rl."
    )
    initial_std: Positive | None = Field(
        None,
        description="First standard deviation of continuous actions, where a bounded one spans -1 to 1. "
        "Default: 0.61.",
    )
    shared: bool | None = Field(
        None,
        description="Actor and critic share dense layers. Default: on with images, a memory or a factory, "
        "except in a team.",
    )
    critic_only: list[str] = Field(
        [], description="Keys of a dict observation that the critic reads and the actor never sees."
    )
    actor_sees: list[str] = Field(
        [],
        description="Keys that the actor reads although names such as `critic` mark them as privileged.",
    )
    critic_hidden: list[Size] | None = Field(
        None, description="The critic's widths. Default: `hidden`, or for FlashSAC twice that."
    )
    critic_norm: Norm | Literal["same"] = Field("same", description="The critic's `norm`.")
    critic_blocks: Count | None = Field(None, le=64, description="The critic's. Default: `blocks`.")
    critic_factory: Reference | None = Field(
        None, description="`module:function`, or the function itself, that returns a critic's own layers."
    )
    critic_kwargs: dict[str, JsonValue] = Field(
        {}, description="Further arguments of `model.critic_factory`."
    )
    memory: Annotated[str, AfterValidator(_known_memory)] | None = Field(
        None,
        description="`lstm`, `gru`, `mingru`, `transformer` or `module:name`. It follows the dense layers.",
    )
    recurrent: bool = Field(False, description="The model has a memory, by default an LSTM. On for R2D2.")
    lstm_size: Size | None = Field(
        None, description="Width of any kind of memory. Default: that of the layer before it."
    )
    memory_inputs: list[Literal["action", "reward"]] = Field(
        [], description="What the memory sees of the last step, beside the observation."
    )
    memory_layers: Size = Field(2, le=64, description="Layers of a minGRU or a transformer.")
    memory_heads: Size = Field(4, description="A transformer's attention heads.")
    memory_steps: Size = Field(64, le=4096, description="Earlier steps that each of its layers attends to.")
    memory_kwargs: dict[str, JsonValue] = Field({}, description="Further arguments of your own memory.")
    frozen: PartNames = Field([], description="Names of parts that do not change at all, such as `backbone`.")
    rates: PartRates = Field({}, description="Factors on the learning rate, by a part's name. 0 freezes it.")
    pretrained: PartFiles = Field(
        {}, description="A torch or safetensors file, or a run, with a part's first weights, by its name."
    )

    @model_validator(mode="before")
    @classmethod
    def _memory_is_recurrent(cls, data: Any) -> Any:
        return {"recurrent": True, **data} if isinstance(data, Mapping) and data.get("memory") else data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kwargs and not self.factory:
            raise ValueError("kwargs are for model.factory, which is not set")
        if self.critic_kwargs and not self.critic_factory:
            raise ValueError("critic_kwargs are for model.critic_factory, which is not set")
        layer_keys = [key for key in self._changed(("critic_norm", "critic_blocks")) if getattr(self, key)]
        if self.critic_factory and not self.critic_hidden and layer_keys:
            raise ValueError(
                f"{layer_keys[0]} does not reach into the module of critic_factory; leave it out, or add "
                "layers after that module with critic_hidden"
            )
        if both := [name for name in self.frozen if self.rates.get(name)]:
            raise ValueError(f"{both[0]} is in frozen, and has a rate too; leave out one of them")
        if self.encoder == "nature" and self.channels and len(self.channels) != 3:
            raise ValueError("the Nature CNN has three layers, so channels needs three widths")
        if self.shared and (keys := ["critic_only"] if self.critic_only else self.critic_keys):
            raise ValueError(f"with {keys[0]}, the critic has layers of its own; leave out shared")
        if self.recurrent and self.shared is False:
            raise ValueError(
                "the actor and the critic of a recurrent model share its memory; leave out shared"
            )
        return self

    @model_validator(mode="after")
    def _memory_keys_apply(self) -> Self:
        if self.memory and not self.recurrent:
            raise ValueError("a model with a memory is recurrent; leave out recurrent=False")
        kind = self.memory_kind
        read = ("memory_inputs", *MEMORIES.get(kind, ("memory_kwargs",))) if kind else ()
        # Released configs may give lstm_size to a feed-forward model, as a sweep over `recurrent` does.
        if idle := [key for key in self._changed(_MEMORY_KEYS) if key not in (*read, "lstm_size")]:
            cause = f"memory={kind!r} has no such setting" if kind else "model.memory is not set"
            raise ValueError(f"{idle[0]} would have no effect, as {cause}; leave it out")
        return self

    def _changed(self, keys: tuple[str, ...]) -> list[str]:
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    @property
    def part_rates(self) -> dict[str, float]:
        """Returns the factor for each name in `frozen` and `rates`."""
        return dict.fromkeys(self.frozen, 0.0) | self.rates

    @property
    def inputs(self) -> dict[str, str]:
        """Returns the pretrained weights, as config key -> path."""
        return {PRETRAINED + name: source for name, source in self.pretrained.items()}

    @property
    def memory_kind(self) -> str | None:
        return (self.memory or "lstm") if self.recurrent else None

    @property
    def references(self) -> list[str]:
        """Returns the `module:name` of each part that is the user's own."""
        return [name for name in (self.factory, self.critic_factory, self.memory) if name and ":" in name]

    @property
    def critic_keys(self) -> list[str]:
        """Returns the keys by which the critic's layers differ from the actor's."""
        return self._changed(_CRITIC_KEYS)

    def for_critic(self) -> Self:
        """Returns the settings of a critic's own layers, which have no memory."""
        own = {
            "hidden": self.hidden if self.critic_hidden is None else self.critic_hidden,
            "norm": self.norm if self.critic_norm == "same" else self.critic_norm,
            "blocks": self.blocks if self.critic_blocks is None else self.critic_blocks,
        }
        if self.critic_factory:  # which takes the place of all that the critic's own keys do not ask for
            own |= {"hidden": self.critic_hidden or [], "blocks": self.critic_blocks or 0}
        return self.model_copy(update=own | {"recurrent": False})
