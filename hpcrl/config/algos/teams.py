"""The settings of the algorithms that train teams."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from hpcrl.config.algo_base import AlgoConfig
from hpcrl.config.algos.imitation import BCConfig
from hpcrl.config.algos.on_policy import PPOConfig
from hpcrl.config.algos.q_learning import R2D2Config
from hpcrl.config.algos.transitions import HindsightConfig
from hpcrl.config.fields import Count, Fixed, Size, Weight

if TYPE_CHECKING:
    from hpcrl.config.model import ModelConfig
    from hpcrl.spaces.spec import Spec


class TeamConfig(AlgoConfig):
    """The settings of algorithms whose env is a game in which all agents cooperate."""

    global_state: Fixed[bool] = Field(
        True,
        description="Learn from the env's `state()` if it has one, and not from the joined observations.",
    )


class MAPPOConfig(PPOConfig, TeamConfig):
    atari_defaults = {}  # noqa: RUF012
    factory_defaults = {}  # noqa: RUF012  # the critic's encoder of the global state is never a factory's

    critic: Fixed[Literal["central", "independent"]] = Field(
        "central", description="`central` sees the global state. `independent`, as in IPPO, does not."
    )
    unroll_steps: Size = 32
    minibatch_size: Size = 512
    entropy_weight: Weight = 0.01
    value_per_channel: Literal[False] = Field(False, description="A team's critic values the weighted sum.")


class TeamBCConfig(BCConfig, TeamConfig):
    factory_defaults = MAPPOConfig.factory_defaults


class QMIXConfig(R2D2Config, HindsightConfig, TeamConfig):
    dependent_keys = HindsightConfig.dependent_keys | dict.fromkeys(
        ["mixer_width", "hypernet_width"], ("mixer", "qmix")
    )
    atari_defaults = {}  # noqa: RUF012
    has_critic = True  # its mixer
    recurrence = (False, True)

    mixer: Fixed[Literal["qmix", "vdn"]] = Field(
        "qmix", description="The team's value is a monotonic mixture of the agents', or with `vdn` their sum."
    )
    mixer_width: Fixed[Size] = Field(32, description="Width of the mixing network's hidden layer.")
    hypernet_width: Fixed[Size] = Field(
        64, description="Width of the networks that make its weights from the state."
    )
    batch_size: Size = Field(
        32, description="Sequences per update, over all ranks. With `hindsight`, steps, and by default 256."
    )
    unroll_steps: Size = 8
    burn_in_steps: Count = 0
    prioritized: bool = False
    rescale_values: bool = False
    dueling: Literal[False] = Field(False, description="A team's network has no dueling heads.")

    @model_validator(mode="before")
    @classmethod
    def _defaults_for_single_steps(cls, data: Any) -> Any:
        has_hindsight = isinstance(data, Mapping) and data.get("hindsight")
        return {"batch_size": 256, "global_state": False, **data} if has_hindsight else data

    @model_validator(mode="after")
    def _mixer_sees_new_goals(self) -> Self:
        if self.hindsight and self.global_state:
            raise ValueError(
                "the env's state() would keep the goals that algo.hindsight replaces; leave out "
                "global_state, so that the mixer reads the agents' observations"
            )
        return self

    @property
    def overlap(self) -> int:
        return (self.hindsight_steps or 1) - 1 if self.hindsight else super().overlap

    def require_model(self, model: "ModelConfig", ranks: int) -> None:
        super().require_model(model, ranks)
        if model.critic_only and self.mixer == "vdn":
            raise ValueError(
                "VDN only adds up the agents' values, so nothing reads model.critic_only; set "
                'algo.mixer="qmix"'
            )
        if keys := ["shared"] if model.shared else model.critic_keys:
            raise ValueError(
                f"QMIX's only critic is its mixer, which takes no model.{keys[0]}; size it with "
                "algo.mixer_width and algo.hypernet_width"
            )

    def unsupported(self, spec: "Spec") -> str | None:
        for group in spec.groups:
            if not group.spec.actions.is_discrete:
                return (
                    f"QMIX needs Discrete actions, but those of {group.agents[0]} are {group.spec.actions}. "
                    'Use algo.name="mappo".'
                )
        return None
