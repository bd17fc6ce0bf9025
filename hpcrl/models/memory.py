"""The recurrent state that a network carries from step to step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcrl.spaces.last_step import LastStep

# The state of one env: the length of a vector, the shape of a tensor, or a dict of those.
StateSize = int | tuple[int, ...] | dict[str, "StateSize"]


class Memory(NamedTuple):
    """The recurrent context of N inputs, which are B sequences of equal length, one after another.

    Attributes:
        state: The state before each sequence's first step: a tensor, `[B, ...]`, or a dict of such.
        starts: `[B, N / B]`: the steps that begin an episode. None stands for one step that begins none.
        burn_in: The number of initial steps into which no gradient flows.
        last_step: `[N, size]`: with `model.memory_inputs`, the last action and reward, as `LastStep` lays
            them out.
    """

    state: Any
    starts: Tensor | None = None
    burn_in: int = 0
    last_step: Tensor | None = None


class StateTree:
    """Converts a module's state between its tree of tensors and rows, [N, size]."""

    def __init__(self, sizes: StateSize) -> None:
        self._sizes = sizes
        self.size: int
        self._parts: dict[str, StateTree] = {}
        if isinstance(sizes, dict):
            self._parts = {name: StateTree(part) for name, part in sizes.items()}
            self.size = sum(part.size for part in self._parts.values())
        else:
            self.size = sizes if isinstance(sizes, int) else math.prod(sizes)

    def tree(self, rows: Tensor) -> Any:
        if isinstance(self._sizes, int):
            return rows
        if not isinstance(self._sizes, dict):
            return rows.reshape(-1, *self._sizes)
        columns = rows.split([part.size for part in self._parts.values()], 1)
        return {name: part.tree(own) for (name, part), own in zip(self._parts.items(), columns, strict=True)}

    def rows(self, state: Any) -> Tensor:
        if self._parts:
            return torch.cat([part.rows(state[name]) for name, part in self._parts.items()], 1)
        return state.reshape(state.shape[0], self.size).float()


class StateLayout:
    """The rows, [N, size], that are sent and stored: a model's own state, and then the last step."""

    def __init__(self, sizes: StateSize = 0, last_step: LastStep | None = None) -> None:
        self._own = StateTree(sizes)
        self.last_step = last_step and last_step.moved(self._own.size)
        self.size = self._own.size + (last_step.size if last_step else 0)

    @staticmethod
    def of(model: nn.Module) -> "StateLayout":
        """Asks the outermost module that reads the last step what it needs of that."""
        readers = (getattr(module, "last_step", None) for module in model.modules())
        last_step = next((reader for reader in readers if isinstance(reader, LastStep)), None)
        return StateLayout(getattr(model, "state_size", 0), last_step)

    @property
    def sees_rewards(self) -> bool:
        return bool(self.last_step and self.last_step.channels)

    def memory(self, rows: Tensor) -> Memory:
        """Returns the context of one step."""
        if not self.last_step:
            return Memory(self._own.tree(rows))
        own, last_step = rows.split([self._own.size, self.last_step.size], 1)
        return Memory(self._own.tree(own), last_step=last_step)

    def rows(self, state: Any) -> Tensor:
        """Returns the model's next state as rows, in which the last step has yet to be entered."""
        rows = self._own.rows(state)
        return nn.functional.pad(rows, (0, self.last_step.size)) if self.last_step else rows


class LastStepEncoder(nn.Module):
    """Turns `Memory.last_step` into features: one-hot choices, continuous actions, and squashed rewards."""

    def __init__(self, last_step: LastStep) -> None:
        super().__init__()
        self._columns = last_step
        actions = last_step.actions
        # An entity's slot means nothing, so all of a pointer's entities count as one option.
        links = map(actions.link, range(len(actions.choices))) if actions else ()
        self._options = [
            link.plain_options + 1 if link.present else options
            for link, options in zip(links, actions.choices if actions else (), strict=True)
        ]
        self.size = 1 + sum(self._options) + (actions.numbers if actions else 0) + last_step.channels

    def forward(self, rows: Tensor) -> Tensor:
        columns, is_known = self._columns, rows[:, :1]
        action, reward = rows[:, columns.action_columns], rows[:, columns.reward_columns]
        choices = self._options
        one_hots = [
            (action[:, part, None].clamp(max=options - 1) == torch.arange(options, device=rows.device))
            * is_known
            for part, options in enumerate(choices)
        ]
        squashed = reward.sign() * reward.abs().log1p()  # so that rewards of any size suit the memory
        return torch.cat([is_known, *one_hots, action[:, len(choices) :], squashed], 1)
