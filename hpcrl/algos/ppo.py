"""Proximal policy optimisation, for discrete and continuous actions."""

from collections.abc import Iterator

import numpy as np
import torch

from hpcrl.algos.base import Algorithm, Metrics, as_tensors
from hpcrl.algos.losses import clipped_surrogate, generalized_advantages
from hpcrl.algos.trainer import Trainer
from hpcrl.config import ModelConfig, PPOConfig
from hpcrl.envs import Arrays, Spec
from hpcrl.models import ActorCritic, Tensors
from hpcrl.replay import Unrolls


class PPO(Algorithm):
    model: ActorCritic

    def __init__(self, config: PPOConfig, model: ModelConfig, spec: Spec) -> None:
        self._config = config
        self.model = ActorCritic(spec, model, normalize_observations=config.normalize_observations)

    def explore(self, observation: Arrays, rng: np.random.Generator, env_steps: int) -> Arrays:
        decision = {}
        if self.model.critic is None:  # the value comes almost free, and saves the learner a pass
            outputs, value = self.model(as_tensors(observation))
            decision["value"] = self.model.returns.inverse(value).numpy()
        else:
            outputs = self.model.policy(as_tensors(observation))
        decision["action"], decision["log_prob"] = self.model.distribution.sample(outputs.numpy(), rng)
        return decision

    def best(self, observation: Tensors) -> torch.Tensor:
        return self.model.distribution.mode(self.model.policy(observation))

    def prepare(self, trainer: Trainer) -> None:
        self.optimizer = trainer.make_optimizer("adam", self.model.parameters(), epsilon=1e-5)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        observation, targets = self.samples(unrolls, trainer)
        minibatches = self._config.batch_steps // self._config.minibatch_size
        for _ in range(self._config.epochs):
            order = trainer.tensor(trainer.rng.permutation(len(targets["action"])))
            for index in order.tensor_split(minibatches):
                yield self.update(_select(observation, index), _select(targets, index), trainer)

    def samples(self, unrolls: Unrolls, trainer: Trainer) -> tuple[Tensors, Tensors]:
        """The observations and targets of all valid steps, on the device. The normalisers see them here."""
        unrolls = unrolls.unpacked()
        observation = trainer.tensors(unrolls.observations(*unrolls.steps["valid"].nonzero()))
        observation = self.model.encoder.arrange(observation)
        self.model.encoder.observe(observation, trainer.ranks.sum)
        return observation, self._targets(unrolls, observation, trainer)

    @torch.no_grad()
    def _targets(self, unrolls: Unrolls, observation: Tensors, trainer: Trainer) -> Tensors:
        """For each valid step, what the loss needs besides the observation."""
        steps, valid = unrolls.steps, unrolls.steps["valid"]
        value = np.zeros(valid.shape, np.float32)
        value[valid] = steps["value"][valid] if "value" in steps else self._values(observation, trainer)
        cut = steps["truncated"] | ~np.pad(valid[:, 1:], ((0, 0), (0, 1)))
        next_value = np.roll(value, -1, 1)
        rows, times = (cut & valid).nonzero()
        last = trainer.tensors(unrolls.observations(rows, times, after=True))
        next_value[rows, times] = self._values(last, trainer)
        advantage = generalized_advantages(
            reward=steps["reward"].sum(2),
            value=value,
            next_value=next_value,
            terminated=steps["terminated"],
            cut=cut,
            discount=self._config.discount,
            trace_decay=self._config.gae_lambda,
        )[valid]
        returns = trainer.tensor(advantage + value[valid])
        if self._config.normalize_returns:
            self.model.returns.update(returns[:, None], trainer.ranks.sum)
        return {
            "action": trainer.tensor(steps["action"][valid]),
            "log_prob": trainer.tensor(steps["log_prob"][valid]),
            "advantage": trainer.tensor(_standardized(advantage, trainer)),
            "return": self.model.returns(returns),
        }

    def _values(self, observation: Tensors, trainer: Trainer) -> np.ndarray:
        return self.model.returns.inverse(trainer.forward(self.model, observation)[1]).cpu().numpy()

    def update(self, observation: Tensors, targets: Tensors, trainer: Trainer) -> Metrics:
        config, samples = self._config, len(targets["action"])
        if not samples:
            self.optimizer.step(None, 0, trainer.learning_rate)
            return {}
        outputs, value = trainer.forward(self.model, observation)
        log_prob, entropy = self.model.distribution(outputs, targets["action"])
        policy_loss = clipped_surrogate(
            log_prob=log_prob,
            acting_log_prob=targets["log_prob"],
            advantage=targets["advantage"],
            clip=config.clip,
        ).mean()
        value_loss = torch.nn.functional.mse_loss(value, targets["return"])
        loss = policy_loss + config.value_weight * value_loss
        entropy = entropy.mean()
        if config.entropy_weight:
            loss = loss - config.entropy_weight * entropy
        self.optimizer.step(loss, samples, trainer.learning_rate)
        return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def _select(tensors: Tensors, index: torch.Tensor) -> Tensors:
    return {name: _rows(tensor, index) for name, tensor in tensors.items()}


def _rows(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Keeps the layout of channels-last images, which also makes it one copy a row."""
    if tensor.dim() == 4 and not tensor.is_contiguous():
        return tensor.permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2)
    return tensor.index_select(0, index)


def _standardized(values: np.ndarray, trainer: Trainer) -> np.ndarray:
    """By the mean and deviation over all ranks."""
    exact = values.astype(np.float64)
    count, total, squares = trainer.ranks.sum(np.array([len(exact), exact.sum(), np.square(exact).sum()]))
    mean = total / count
    return ((exact - mean) / (np.sqrt(max(0.0, squares / count - mean**2)) + 1e-8)).astype(np.float32)
