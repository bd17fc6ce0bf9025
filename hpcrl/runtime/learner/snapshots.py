"""The form in which a league or a population passes an algorithm's whole state around."""

from typing import NamedTuple

from hpcrl.envs import Arrays

_MODEL, _TRAINER = "model/", "trainer/"  # the prefixes of a snapshot's arrays in its file


class Snapshot(NamedTuple):
    """All that an algorithm has learned. It leaves out the replay and the run's counters."""

    model: Arrays
    trainer: Arrays  # optimisers, targets and the rest of `Trainer.state`

    def arrays(self) -> Arrays:
        parts = (_MODEL, self.model), (_TRAINER, self.trainer)
        return {prefix + name: array for prefix, part in parts for name, array in part.items()}

    @staticmethod
    def from_arrays(arrays: Arrays) -> "Snapshot":
        return Snapshot._make(
            {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
            for prefix in (_MODEL, _TRAINER)
        )
