"""Behaviour cloning of a team."""

from typing import Any

from torch import Tensor

from hpcrl.algos import Minibatch, ModelConfig
from hpcrl.algos.bc import BC, Mismatch
from hpcrl.algos.mappo import MAPPO
from hpcrl.config.algos import TeamBCConfig
from hpcrl.models.teams import TeamActorCritic
from hpcrl.spaces.teams import ACTIVE


class TeamBC(BC):
    """Behaviour cloning with MAPPO's network, so that MAPPO can start from the cloned weights.

    A step's loss is that of the joint action of the agents that are active.
    """

    Config = TeamBCConfig
    config: TeamBCConfig
    model: Any
    learner_only = MAPPO.learner_only

    def build(self, model: ModelConfig) -> Any:
        return TeamActorCritic(self.spec, model, central=True, normalize=self.config.normalize_observations)

    def _mismatch(self, outputs: Tensor, batch: Minibatch) -> Mismatch:
        distribution, active = self.model.distribution, batch.observation[ACTIVE]
        losses, agreement = distribution.mismatch(outputs, batch.targets["teacher_action"])
        if self.config.fit == "logits":
            errors = (outputs - batch.targets["teacher_outputs"]).square()
            loss = (errors * active[:, distribution.output_owners]).mean(1)
        else:
            loss = (losses * active).sum(1)
        graded = active * distribution.has_choices
        return Mismatch(loss, (agreement * graded).sum(1), graded.sum(1))
