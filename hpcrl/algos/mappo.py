"""Implements multi-agent PPO (Yu et al., 2022)."""

from typing import Any

from torch import Tensor

from hpcrl.algos import ModelConfig, Samples, Tensors, Trainer, Unrolls
from hpcrl.algos.ppo import PPO
from hpcrl.config.algos import MAPPOConfig
from hpcrl.models.teams import TeamActorCritic
from hpcrl.spaces.teams import ACTIVE


class MAPPO(PPO):
    """PPO on the team's reward, with a probability ratio, a value and an advantage for each agent."""

    Config = MAPPOConfig
    config: MAPPOConfig
    learner_only = ("critic", "critic_encoder", "critic_state")

    def build(self, model: ModelConfig) -> Any:
        central, normalize = self.config.critic == "central", self.config.normalize_observations
        return TeamActorCritic(self.spec, model, central=central, normalize=normalize)

    def _for_policy(self, values: Tensor, trainer: Trainer) -> Tensor:
        return values

    def _prepared(
        self, unrolls: Unrolls, trainer: Trainer, minibatch_size: int, *, observes: bool = True
    ) -> tuple[Samples, Tensors]:
        samples, targets = super()._prepared(unrolls, trainer, minibatch_size, observes=observes)
        active = samples.observation[ACTIVE].view_as(targets["advantage"])
        return samples, targets | {"weight": active / trainer.mean(active)}

    def _policy_mean(self, values: Tensor, targets: Tensors) -> Tensor:
        """Leaves out the agents that did not act. The weights' mean over the whole batch is 1."""
        return (values * targets["weight"]).mean()
