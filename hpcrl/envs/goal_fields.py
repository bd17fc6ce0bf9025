"""Reads and replaces the goals in a batch of observations, as arrays or tensors, of one agent or a team."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpcrl.config.algos.transitions import ACHIEVED, DESIRED
from hpcrl.spaces.teams import ACTIVE


class Goals(NamedTuple):
    """The goals of N observations, each [N, ...]. A team's are [N, agents, ...]."""

    achieved: Any
    desired: Any
    active: Any = None  # [N, agents], for a team: whether the agent is there to show its goals

    @staticmethod
    def of(observation: Mapping[str, Any]) -> "Goals":
        if DESIRED in observation:
            return Goals(observation[ACHIEVED], observation[DESIRED])
        achieved, desired = (
            library_of(observation[ACTIVE]).concatenate([observation[name] for name in names], 1)
            for names in (_of_groups(observation, ACHIEVED), _of_groups(observation, DESIRED))
        )
        return Goals(achieved, desired, observation[ACTIVE] != 0)

    def take(self, rows: Any) -> "Goals":
        return Goals._make(None if part is None else part[rows] for part in self)

    def aiming_at(self, later: "Goals") -> "Goals":
        """Returns these, desiring what `later` has achieved. An agent that is absent there keeps its goal."""
        if later.active is None:
            return self._replace(desired=later.achieved)
        shown = later.active.reshape(*later.active.shape, *[1] * (later.achieved.ndim - 2))
        return self._replace(desired=library_of(shown).where(shown, later.achieved, self.desired))

    def desired_fields(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the desired goals as fields of such an observation."""
        if self.active is None:
            return {DESIRED: self.desired}
        fields, start = {}, 0
        for name in _of_groups(observation, DESIRED):
            fields[name] = self.desired[:, start : (start := start + observation[name].shape[1])]
        return fields


def goal_fields(names: Iterable[str]) -> list[str]:
    """Returns the names of those fields that `Goals.of` reads."""
    names = list(names)
    if DESIRED in names:
        return [ACHIEVED, DESIRED]
    return [*_of_groups(names, ACHIEVED), *_of_groups(names, DESIRED), ACTIVE]


def _of_groups(names: Iterable[str], field: str) -> list[str]:
    """Returns a team's names for one of its agents' fields, in the order of the groups."""
    key, names = field.removeprefix("observation."), set(names)
    each = (f"observation.agents_{group}.{key}" for group in range(len(names)))
    return [name for name in each if name in names]


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]
