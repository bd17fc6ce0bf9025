"""Implements QMIX (Rashid et al., 2018), of which VDN (Sunehag et al., 2018) is a setting."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos import Acting, Decision, Memory, ModelConfig, Tensors
from hpcrl.algos.r2d2 import R2D2, Pick
from hpcrl.config.algos import QMIXConfig
from hpcrl.models.distributions import best_action, logit_table
from hpcrl.models.teams import Mixer, TeamNetwork
from hpcrl.spaces.teams import ACTIVE


class QMIX(R2D2):
    """Q-learning of the team's value, which rises with each agent's own. Each can thus choose alone."""

    Config = QMIXConfig
    config: QMIXConfig
    learner_only = ("value_mixer",)

    def build(self, model: ModelConfig) -> Any:
        network, config = TeamNetwork(self.spec, model, "relu"), self.config
        if config.mixer == "qmix":
            network.value_mixer = Mixer(self.spec, model, config.mixer_width, config.hypernet_width)
        return network

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        q, state = self.model(observation, memory)
        best = best_action(q, self.spec.actions).numpy(force=True)
        # Each agent explores on its own. Transposed, the draws line up with the envs' epsilons.
        at_random = acting.rng.random(best.T.shape) < self.config.epsilon.at(acting.env_steps, acting.rung)
        return {"action": np.where(at_random.T, self.random_actions(observation, acting.rng), best)}, state

    def _value(self, network: Any, q: Tensor, action: Tensor, observation: Tensors, pick: Pick) -> Tensor:
        seen = {name: pick(one) for name, one in observation.items()}
        own = logit_table(q, self.spec.actions).gather(2, action.view(len(q), -1, 1))[..., 0]
        own = torch.where(seen[ACTIVE] > 0, own, 0.0)
        return network.value_mixer(own, seen) if self.config.mixer == "qmix" else own.sum(1)
