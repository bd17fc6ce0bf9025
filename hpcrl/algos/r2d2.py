"""Implements R2D2 (Kapturowski et al., 2019)."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from hpcrl.algos import Draw, LossBatch, Metrics, Sequences, Trainer, Unrolls
from hpcrl.algos.losses import q_learning_error
from hpcrl.algos.q_learning import QLearning
from hpcrl.config.algos import R2D2Config

# A sequence's priority mixes its largest error, with this weight, and its mean error.
_WORST_SHARE = 0.9


class R2D2(QLearning):
    """Recurrent Q-learning on replayed sequences, which start from the state that the collector stored."""

    Config = R2D2Config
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
        observation = self.model.encoder.arrange(batch.observation)
        q, _ = trainer.forward(self.model, observation, batch.memory)
        with torch.no_grad():
            next_q = batch.next(trainer.forward(self.target, observation, batch.memory)[0])[row, last_time]
            selector = batch.next(q)[row, last_time] if config.double else next_q
        action, summed = batch.steps["action"][row, time], trainer.tensor(trainer.weigh(reward))
        error = q_learning_error(
            q=batch.now(q)[row, time],
            action=action,
            reward=summed,
            discount=trainer.tensor(discount),
            next_q=next_q,
            next_selector=selector,
            rescale=config.rescale_values,
        ).view(len(unrolls), -1)
        losses = self._losses(error).mean(1)
        if draw.weight is not None:
            losses, size = losses * draw.weight, error.detach().abs()
            priority = _WORST_SHARE * size.amax(1) + (1 - _WORST_SHARE) * size.mean(1)
            trainer.fetch(priority, functools.partial(self.replay.reprioritize_unrolls, draw.place))
        loss, metrics = losses.mean(), self._diagnostics(q, error)
        if self._has_extra_losses:
            extra = LossBatch(
                observation={name: batch.now(one)[row, time] for name, one in observation.items()},
                action=action,
                reward=summed,
                terminated=batch.steps["terminated"][row, last_time],
                next_observation={name: batch.next(one)[row, last_time] for name, one in observation.items()},
                features=batch.now(self._features)[row, time],
                outputs=batch.now(q)[row, time],
            )
            loss = loss + self._extra_loss(extra, metrics, trainer)
        norm = self.optimizer.step(loss, len(unrolls), self._learning_rate(trainer))
        return {"loss": loss, **metrics, "grad_norm": norm}
