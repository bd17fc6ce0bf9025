"""Runs an actor-critic over fresh unrolls, for the values from which advantages are computed."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpcrl.algos import ActorCritic, Memory, Samples, Sequences, Tensors, Trainer
from hpcrl.learning.batches import in_chunks
from hpcrl.models.modes import evaluating


class Estimates(NamedTuple):
    """What the learner's present weights make of B unrolls of T steps. Values are in the returns' units."""

    value: Tensor  # [B, T, values]: of each step's observation
    next_value: Tensor  # the same, of the observation that followed
    log_prob: Tensor | None  # [B, T, ...]: of each action taken, if that was asked for
    outputs: Tensor | None = None  # [B, T, outputs]: the policy's, whenever there is a `log_prob`


@torch.no_grad()
def estimate(
    model: ActorCritic, samples: Samples, trainer: Trainer, minibatch_size: int, *, log_prob: bool = False
) -> Estimates:
    """Runs the model in passes no larger than an update's.

    Unless `log_prob` is asked for, the present weights acted, so any "value" that they recorded still holds.
    """
    unrolls = samples.unrolls
    shape = len(unrolls), unrolls.length
    size = max(1, trainer.share(minibatch_size))

    def predict(observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor]:
        outputs, value, _ = trainer.forward(model, observation, memory)
        return outputs, model.value_scale.inverse(value)

    with evaluating(model):  # so that a value does not depend on the other steps of its pass
        if model.state_size:
            parts = []
            rows = max(1, size // unrolls.length)
            for start in range(0, len(unrolls), rows):
                batch = Sequences(unrolls.take(slice(start, start + rows)), trainer)
                outputs, values = predict(batch.observation, batch.memory)
                parts.append((batch.now(outputs).flatten(0, 1), batch.now(values), batch.next(values)))
            outputs, value, next_value = map(torch.cat, zip(*parts, strict=True))
        else:
            if "value" in unrolls.steps and not log_prob:
                value = unrolls.steps["value"]
            else:
                outputs, value = in_chunks(predict, samples.observation, size)
                value = value.unflatten(0, shape)
            index, last = samples.cuts()
            _, last_value = in_chunks(predict, last, size)
            next_value = value.roll(-1, 1).flatten(0, 1).index_copy_(0, index, last_value).view_as(value)
    if not log_prob:
        return Estimates(value, next_value, None)
    present, _ = model.distribution(outputs, unrolls.steps["action"].flatten(0, 1))
    return Estimates(value, next_value, present.unflatten(0, shape), outputs.unflatten(0, shape))
