"""Random network distillation (Burda et al., 2019), as a reward bonus for PPO."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.algos import ModelConfig, Network, Normalizer, Samples, Spec, Tensors, Trainer, Unrolls
from hpcrl.algos.ppo import PPO
from hpcrl.config.algos import RNDConfig
from hpcrl.models.networks import init_weight


class RND(PPO):
    """PPO with a bonus for reaching observations on which a predictor misses a fixed random network."""

    Config = RNDConfig
    config: RNDConfig

    def __init__(self, config: RNDConfig, model: ModelConfig, spec: Spec) -> None:
        super().__init__(config, model, spec)
        # Built-in encoders, as a user's pretrained one would be the same in both networks.
        self._shape = ModelConfig(hidden=config.rnd_hidden, encoder=model.encoder, channels=model.channels)

    def _network(self) -> Network:
        network = Network(self.actor_spec, self._shape, self.config.rnd_outputs, normalize_observations=True)
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):  # torch's own would give nearly constant outputs
                init_weight(layer.weight, math.sqrt(2))
        return network

    def prepare(self, trainer: Trainer) -> None:
        super().prepare(trainer)
        self.random_network = self._network().requires_grad_(False)
        self.predictor = trainer.register("predictor", self._network())
        self.predictor_optimizer = trainer.make_optimizer("predictor_optimizer", self.predictor.parameters())
        self.error_scale = Normalizer(1)

    def transform_rewards(self, unrolls: Unrolls, trainer: Trainer) -> Tensor:
        config, reached = self.config, Samples(unrolls, trainer).next_observation
        trainer.observe(unrolls, self.random_network, self.predictor)
        steps = len(unrolls) * unrolls.length
        parts = [
            trainer.tensor(one) for one in np.array_split(trainer.rng.permutation(steps), config.rnd_updates)
        ]
        errors = torch.zeros(steps, 1, device=trainer.device)
        with torch.no_grad():  # all steps are scored before the predictor learns from any
            for rows in filter(len, parts):
                errors[rows, 0] = self._errors(reached, rows, trainer)
        for rows in parts:
            loss = self._errors(reached, rows, trainer).mean() if len(rows) else None
            self.predictor_optimizer.step(loss, len(rows), trainer.scheduled(config.rnd_learning_rate))
        self.error_scale.update(errors, trainer.ranks.sum)
        bonus = config.rnd_weight * errors / self.error_scale.std
        trainer.log(rnd_error=errors.mean(), rnd_bonus=bonus.mean())
        reward = unrolls.steps["reward"].clone()
        reward[..., 0] += bonus.view(len(unrolls), -1)
        return reward

    def _errors(self, observation: Tensors, rows: Tensor, trainer: Trainer) -> Tensor:
        inputs = {name: one[rows] for name, one in observation.items()}
        predicted, target = (trainer.forward(one, inputs)[0] for one in (self.predictor, self.random_network))
        return (predicted - target).square().mean(1)
