"""Implements R2D2 (Kapturowski et al., 2019)."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos import Draw, LossBatch, Metrics, Sequences, Tensors, Trainer, Unrolls
from hpcrl.algos.losses import td_error
from hpcrl.algos.q_learning import QLearning
from hpcrl.config.algos import R2D2Config
from hpcrl.models.distributions import best_action

# A sequence's priority mixes its largest error, with this weight, and its mean error.
_WORST_SHARE = 0.9

Pick = Callable[[Tensor], Tensor]  # selects N steps' rows from those of whole sequences


class R2D2(QLearning):
    """Recurrent Q-learning on replayed sequences, which start from the state that the collector stored."""

    Config: ClassVar[type[R2D2Config]] = R2D2Config
    config: R2D2Config

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        self.replay.add(unrolls)
        for _ in range(trainer.updates_due()):
            self._move_target(trainer)
            yield self.update(trainer.draw(), trainer)

    def update(self, draw: Draw, trainer: Trainer) -> Metrics:
        config, unrolls = self.config, self.replay.unrolls_at(draw.place)
        batch = Sequences(unrolls, trainer, config.burn_in_steps)
        rows, times = np.divmod(np.arange(len(unrolls) * config.unroll_steps), config.unroll_steps)
        times += config.burn_in_steps
        reward, discount, last = unrolls.n_step_returns(rows, times, config.n_step, config.discount)
        row, time, last_time = map(trainer.tensor, (rows, times, last))

        def now(values: Tensor) -> Tensor:
            return batch.now(values)[row, time]

        def after(values: Tensor) -> Tensor:
            return batch.next(values)[row, last_time]

        observation = self.model.encoder.arrange(batch.observation)
        q, _ = trainer.forward(self.model, observation, batch.memory)
        with torch.no_grad():
            next_q = after(trainer.forward(self.target, observation, batch.memory)[0])
            next_action = best_action(after(q) if config.double else next_q, self.spec.actions)
            next_value = self._value(self.target, next_q, next_action, observation, after)
        action, summed = batch.steps["action"][row, time], trainer.tensor(trainer.weigh(reward))
        value = self._value(self.model, now(q), action, observation, now)
        error = td_error(
            value=value,
            reward=summed,
            discount=trainer.tensor(discount),
            next_value=next_value,
            rescale=config.rescale_values,
        ).view(len(unrolls), -1)
        losses = self._losses(error).mean(1)
        if draw.weight is not None:
            losses, size = losses * draw.weight, error.detach().abs()
            priority = _WORST_SHARE * size.amax(1) + (1 - _WORST_SHARE) * size.mean(1)
            trainer.fetch(priority, functools.partial(self.replay.reprioritize_unrolls, draw.place))
        loss, metrics = losses.mean(), self._diagnostics(q, error) | {"action_value": value.detach().mean()}
        if self._has_extra_losses:
            extra = LossBatch(
                observation={name: now(one) for name, one in observation.items()},
                action=action,
                reward=summed,
                terminated=batch.steps["terminated"][row, last_time],
                next_observation={name: after(one) for name, one in observation.items()},
                features=now(self._features),
                outputs=now(q),
            )
            loss = loss + self._extra_loss(extra, metrics, trainer)
        norm = self.optimizer.step(loss, len(unrolls), self._learning_rate(trainer))
        return {"loss": loss, **metrics, "grad_norm": norm}

    def _value(self, network: Any, q: Tensor, action: Tensor, observation: Tensors, pick: Pick) -> Tensor:
        """Returns the values of N actions, given the network's outputs `q` at `pick(observation)`."""
        return q.gather(1, action[:, None]).squeeze(1)
