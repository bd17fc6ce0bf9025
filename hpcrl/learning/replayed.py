"""Replayed transitions, with the inputs that a network needs for them, which may be their history."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpcrl.learning.batches import Batch, Sequences
from hpcrl.learning.replay import Draw, Replay
from hpcrl.learning.trainer import Trainer
from hpcrl.models import Memory, Tensors


class Inputs(NamedTuple):
    """What to run a network on for N steps. `pick` then selects their rows from its outputs.

    Attributes:
        observation: The network's input. For a recurrent one, it also holds the steps' history.
        memory: The recurrent context, or None.
        rows: `[N]`: where the steps are among the observations, if there are others too.
    """

    observation: Tensors
    memory: Memory | None = None
    rows: Tensor | None = None

    def pick(self, outputs: Tensor) -> Tensor:
        """Returns the N steps' rows of a network's outputs."""
        return outputs if self.rows is None else outputs.index_select(0, self.rows)


class Replayed(NamedTuple):
    """One rank's N transitions for an update, for feed-forward and recurrent networks alike.

    Attributes:
        batch: The transitions.
        now: The inputs for the observations on which the steps acted.
        next: The inputs for those that followed.
    """

    batch: Batch
    now: Inputs
    next: Inputs

    @staticmethod
    def of(batch: Batch) -> "Replayed":
        return Replayed(batch, Inputs(batch.observation), Inputs(batch.next_observation))

    def now_beside_next(self) -> Inputs:
        """Returns `now` in one pass with the next observations, so that batch norms see both."""
        if self.now.memory is not None:  # sequences hold both already
            return self.now
        observation, following = self.now.observation, self.next.observation
        both = {name: torch.cat([field, following[name]]) for name, field in observation.items()}
        return Inputs(both, None, torch.arange(len(self.batch.reward), device=self.batch.reward.device))


def replayed(replay: Replay, trainer: Trainer, burn_in: int = 0) -> Iterator[tuple[Draw, Replayed]]:
    """Yields a draw and its steps for each update that is due. All ranks call it together.

    For a recurrent model it draws whole unrolls, with `algo.batch_size` steps in all after their `burn_in`.
    """
    if not trainer.state_layout.size:
        for draw in trainer.draws(replay):
            yield draw, Replayed.of(replay.read(draw))
        return
    config = trainer.replay_config
    for _ in range(trainer.updates_due()):
        draw = replay.draw(size=config.batch_size // config.unroll_steps)
        yield draw, _with_history(replay, draw, trainer, burn_in)


def _with_history(replay: Replay, draw: Draw, trainer: Trainer, burn_in: int) -> Replayed:
    config, unrolls = trainer.replay_config, replay.unrolls_at(draw.place)
    learned = torch.arange(len(unrolls) * config.unroll_steps, device=trainer.device)
    rows, times = learned // config.unroll_steps, learned % config.unroll_steps + burn_in
    reward, discount, last = unrolls.n_step_returns(rows, times, config.n_step, config.discount)
    sequences = Sequences(unrolls, trainer, burn_in)
    now = Inputs(sequences.observation, sequences.memory, sequences.index[rows, times])
    following = now._replace(rows=sequences.index[rows, last] + 1)
    batch = Batch(
        place=None,
        weight=None if draw.weight is None else draw.weight[rows],
        observation={name: now.pick(field) for name, field in now.observation.items()},
        action=unrolls.steps["action"][rows, times],
        reward=trainer.weigh(reward),
        discount=discount,
        next_observation={name: following.pick(field) for name, field in now.observation.items()},
    )
    return Replayed(batch, now, following)


def reprioritize(replay: Replay, draw: Draw, errors: Any) -> None:
    """Sets priorities, from an error for each of the steps that `replayed` gave with the draw."""
    if len(errors) == len(draw.place):
        replay.reprioritize(draw.place, errors)
    else:
        replay.reprioritize_unrolls(draw.place, errors.view(len(draw.place), -1).mean(1))
