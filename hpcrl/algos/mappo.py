"""Multi-agent PPO (Yu et al., 2022)."""

from typing import Any

from torch import Tensor

from hpcrl.algos import ModelConfig, Samples, Tensors, Trainer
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
        is_central = self.config.critic == "central"
        normalize = self.config.normalize_observations
        return TeamActorCritic(self.spec, model, central=is_central, normalize=normalize)

    def _combined(self, values: Tensor, trainer: Trainer) -> Tensor:
        return values

    def _targets(self, samples: Samples, trainer: Trainer) -> Tensors:
        """Leaves out the agents that did not act. The weights' mean over the whole batch is 1."""
        targets = super()._targets(samples, trainer)
        active = samples.observation[ACTIVE].view_as(targets["advantage"])
        return targets | {"weight": active / trainer.mean(active)}
