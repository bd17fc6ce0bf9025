"""R2D2 (Kapturowski et al., 2019)."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from hpcrl.algos import (
    Acting,
    Algorithm,
    Batch,
    Decision,
    Draw,
    Extras,
    LossBatch,
    Memory,
    Metrics,
    ModelConfig,
    QNetwork,
    Sequences,
    Tensors,
    Trainer,
    Unrolls,
)
from hpcrl.algos.exploration import epsilon_greedy
from hpcrl.algos.losses import huber, td_error
from hpcrl.config.algos import R2D2Config
from hpcrl.models.distributions import best_action

# A sequence's priority mixes its largest error, with this weight, and its mean error.
_WORST_SHARE = 0.9

Pick = Callable[[Tensor], Tensor]  # selects N steps' rows from those of whole sequences


class R2D2(Algorithm):
    """Recurrent Q-learning on replayed sequences, which start from the state that the collector stored."""

    Config: ClassVar[type[R2D2Config]] = R2D2Config
    config: R2D2Config

    def build(self, model: ModelConfig) -> Any:
        return QNetwork(
            self.spec,
            model,
            dueling=self.config.dueling,
            normalize_observations=self.config.normalize_observations,
        )

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, Any]:
        return self.model(observation, memory)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        q, state = self.model(observation, memory)
        return {"action": epsilon_greedy(self, q, observation, acting)}, state

    def prepare(self, trainer: Trainer) -> None:
        self.target = trainer.make_target("target", self.model)
        self._extras = Extras(self, trainer)
        self.optimizer = trainer.make_optimizer("adam", [*self.model.parameters(), *self.extra.parameters()])
        self.replay = trainer.make_replay()

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config, rate = self.config, trainer.learning_rate
        trainer.log(learning_rate=rate)
        trainer.observe(unrolls, self.model)  # the target gets the statistics with the weights
        self.replay.add(unrolls)
        for _ in range(trainer.updates_due()):
            if trainer.updates % config.target_every_updates == 0:
                trainer.move_target(self.target, self.model, config.target_step)
            yield self._learn_from(trainer.draw(), trainer, rate)

    def _learn_from(self, draw: Draw, trainer: Trainer, rate: float) -> Metrics:
        config, drawn = self.config, self.replay.unrolls_at(draw.place)
        # The steps that are learned from: those after the burn-in, and before the overlap.
        learned = torch.arange(len(drawn) * config.unroll_steps, device=trainer.device)
        rows = learned // config.unroll_steps
        times = learned % config.unroll_steps + config.burn_in_steps
        reward, discount, last = drawn.n_step_returns(rows, times, config.n_step, config.discount)
        metrics, priority = trainer.compiled(
            self.update,
            Sequences(drawn, trainer, config.burn_in_steps),
            (rows, times, last),
            trainer.weigh(reward),
            discount,
            draw.weight,
            trainer,
            rate,
        )
        self.replay.reprioritize_unrolls(draw.place, priority)
        return metrics

    def update(
        self,
        batch: Sequences,
        steps: tuple[Tensor, Tensor, Tensor],
        reward: Tensor,
        discount: Tensor,
        weight: Tensor | None,
        trainer: Trainer,
        rate: float,
    ) -> tuple[Metrics, Tensor]:
        """Returns the metrics, and each sequence's priority.

        `steps` has the row and time of N steps, and the time of the last step that each one's reward sums.
        """
        config = self.config
        row, time, last = steps

        def now(values: Tensor) -> Tensor:
            return batch.now(values)[row, time]

        def after(values: Tensor) -> Tensor:
            return batch.next(values)[row, last]

        observation = self.model.encoder.arrange(batch.observation)
        (q, _), features = self._extras.forward(self.model, observation, batch.memory)
        with torch.no_grad():
            next_q = after(trainer.forward(self.target, observation, batch.memory)[0])
            next_action = best_action(after(q) if config.double else next_q, self.spec.actions)
            next_value = self._value(self.target, next_q, next_action, observation, after)
        action = batch.steps["action"][row, time]
        value = self._value(self.model, now(q), action, observation, now)
        error = td_error(
            value=value,
            reward=reward,
            discount=discount,
            next_value=next_value,
            rescale=config.rescale_values,
        ).view(batch.index.shape[0], -1)
        losses = (huber(error) if config.loss == "huber" else error.square()).mean(1)
        sizes = error.detach().abs()
        metrics = dict(q=q.detach().amax(1).mean(), td_error=sizes.mean(), action_value=value.detach().mean())

        def transitions() -> Batch:
            seen = {name: now(field) for name, field in observation.items()}
            following = {name: after(field) for name, field in observation.items()}
            return Batch(None, None, seen, action, reward, discount, following)

        loss = (losses if weight is None else losses * weight).mean()
        loss = self._extras.added_to(loss, LossBatch(transitions, features, q, now), metrics)
        priority = _WORST_SHARE * sizes.amax(1) + (1 - _WORST_SHARE) * sizes.mean(1)
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, len(error), rate)}, priority

    def _value(self, network: Any, q: Tensor, action: Tensor, observation: Tensors, pick: Pick) -> Tensor:
        """Returns the values of N actions, given the network's outputs `q` at `pick(observation)`."""
        return q.gather(1, action[:, None]).squeeze(1)
