"""What a memory sees of the step before, and where that lies in a policy's recurrent state."""

from collections.abc import Collection
from typing import Any, NamedTuple

from hpcrl.spaces.actions import Actions
from hpcrl.spaces.spec import Spec

TASK_REWARD = "task_reward"  # among an unroll's steps, if a memory sees rewards: the env's own, unshaped


class LastStep(NamedTuple):
    """Some columns of a state: a 1, the action that the env was given, and the task's reward for it.

    All are 0 at the start of an episode. The loop that steps the env fills them in, as only it knows both.
    """

    actions: Actions | None  # None if the memory does not see them
    channels: int  # of the reward, or 0 if it does not see that
    start: int = 0  # the first of the columns

    @classmethod
    def of(cls, spec: Spec, inputs: Collection[str]) -> "LastStep | None":
        """`inputs` is model.memory_inputs."""
        if not inputs:
            return None
        actions = spec.actions if "action" in inputs else None
        return cls(actions, spec.reward_channels if "reward" in inputs else 0)

    @property
    def action_columns(self) -> slice:
        parts = len(self.actions.choices) + self.actions.numbers if self.actions else 0
        return slice(self.start + 1, self.start + 1 + parts)

    @property
    def reward_columns(self) -> slice:
        return slice(self.action_columns.stop, self.action_columns.stop + self.channels)

    @property
    def size(self) -> int:
        return self.reward_columns.stop - self.start

    def moved(self, columns: int) -> "LastStep":
        return self._replace(start=self.start + columns)

    def write(self, state: Any, action: Any, reward: Any) -> None:
        """Enters N actions and rewards in `state`, [N, size]. All are arrays, or all are tensors."""
        state[:, self.start] = 1
        if self.actions:
            columns = self.action_columns
            state[:, columns] = action.reshape(len(state), columns.stop - columns.start)  # N may be 0
        if self.channels:
            state[:, self.reward_columns] = reward.reshape(len(state), self.channels)
