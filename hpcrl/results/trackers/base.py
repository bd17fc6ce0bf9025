"""This module defines what `hpcrl sync` needs of a tracker."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from hpcrl.store.metrics import Row, tagged_values
from hpcrl.store.record import State

KINDS = ("train", "eval", "retest")


class RunInfo(NamedTuple):
    """What a tracker is told of a run, beside its metrics."""

    id: str
    name: str
    group: str  # the folder that holds the run, such as a sweep's
    config: dict[str, Any]
    state: State


class TrackerRun(ABC):
    """An open connection to the one tracker run that stands for an hpcrl run. Opening it creates that."""

    place: str  # where the user can look at it

    @abstractmethod
    def last_time(self, kind: str) -> float | None:
        """Returns the `time` of the latest row of this kind that the tracker has."""

    @abstractmethod
    def add(self, rows: list[Row]) -> None:
        """Appends the rows, each with the values that `values_of` gives."""

    @abstractmethod
    def close(self) -> None:
        """Gives the tracker the run's state, and ends the connection."""


def values_of(row: Row) -> dict[str, float]:
    """Returns a row's numbers under their names in a tracker.

    The time comes last. It marks the row as uploaded, so hpcrl keeps no record that could get out of step.
    """
    # A row stores NaN as null. Without it, a tracker would show an earlier value as the latest.
    numbers = {name: math.nan if value is None else value for name, value in row.items()}
    return tagged_values(numbers) | {f"{row['kind']}/time": row["time"]}
