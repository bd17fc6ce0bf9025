"""QMIX (Rashid et al., 2018), of which VDN (Sunehag et al., 2018) is a setting."""

from typing import Any

import torch
from torch import Tensor

from hpcrl.algos import Batch, Draw, Metrics, ModelConfig, Sequences, Tensors, Trainer, Unrolls
from hpcrl.algos.r2d2 import R2D2, Pick
from hpcrl.config.algos import QMIXConfig
from hpcrl.learning.unrolls import DeviceObservations
from hpcrl.models.distributions import logit_table
from hpcrl.models.teams import Mixer, TeamNetwork
from hpcrl.spaces.teams import ACTIVE


class QMIX(R2D2):
    """Q-learning of the team's value, which rises with each agent's own. Each can thus choose alone."""

    Config = QMIXConfig
    config: QMIXConfig
    learner_only = ("value_mixer",)

    def build(self, model: ModelConfig) -> Any:
        config, normalize = self.config, self.config.normalize_observations
        network = TeamNetwork(self.spec, model, "relu", normalize=normalize)
        if config.mixer == "qmix":
            network.value_mixer = Mixer(
                self.spec, model, config.mixer_width, config.hypernet_width, normalize=normalize
            )
        return network

    def _learn_from(self, draw: Draw, trainer: Trainer, rate: float) -> Metrics:
        if not self.config.hindsight:
            return super()._learn_from(draw, trainer, rate)
        # Each step gets a goal of its own, so it is a sequence by itself.
        batch = self.replay.read(draw)
        rows = torch.arange(len(batch.action), device=trainer.device)
        sequences, first = Sequences(self._as_unrolls(batch), trainer), torch.zeros_like(rows)
        given = sequences, (rows, first, first), batch.reward, batch.discount, draw.weight
        metrics, priority = trainer.compiled(self.update, *given, trainer, rate)
        self.replay.reprioritize(draw.place, priority)
        return metrics

    def _as_unrolls(self, batch: Batch) -> Unrolls:
        """Returns unrolls of one step each. They mark no ends, which the batch's discounts have."""
        seen, following, steps = (
            {name: values[:, None] for name, values in fields.items()}
            for fields in (
                batch.observation,
                batch.next_observation,
                dict(action=batch.action, reward=batch.reward[:, None]),
            )
        )
        count = len(batch.action)
        ends = batch.reward.new_zeros((2, count, 1), dtype=torch.bool)
        observations = DeviceObservations(self.spec, seen, following, ends, known_truncations=0)
        return Unrolls(steps, {"state": batch.reward.new_zeros(count, 0)}, observations)

    def _value(self, network: Any, q: Tensor, action: Tensor, observation: Tensors, pick: Pick) -> Tensor:
        seen = {name: pick(field) for name, field in observation.items()}
        own = logit_table(q, self.spec.actions).gather(2, action.view(len(q), -1, 1))[..., 0]
        own = torch.where(seen[ACTIVE] > 0, own, 0.0)
        return network.value_mixer(own, seen) if self.config.mixer == "qmix" else own.sum(1)
