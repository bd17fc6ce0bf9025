"""Keeps a run's best weights in step with its evaluation curve, also when a restart rolls that back."""

import contextlib
from collections.abc import Sequence

from hpcrl.core.errors import RunError
from hpcrl.placement import MAIN_GROUP
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.metrics import Row
from hpcrl.store.rundir import Owner


def best_steps(rows: Sequence[Row]) -> int | None:
    """Returns the env steps of the evaluation with the highest return. Of equals, the latest wins."""
    scored = [(row["return"], row["env_steps"]) for row in rows if row.get("return") is not None]
    return max(scored)[1] if scored else None


class BestWeights:
    """The writer of best/main.safetensors during one attempt of the main learner group."""

    def __init__(self, owner: Owner) -> None:
        self._fence = owner.fence
        self._path = owner.run.best_weights(MAIN_GROUP)
        self._files = EvaluationFiles(owner.run, owner.fence)
        self._checkpoints = Checkpoints(owner.run.checkpoints(MAIN_GROUP))
        self._published: int | None = None  # the env steps of the weights that this attempt has put there

    def update(self, rows: Sequence[Row]) -> set[int]:
        """Publishes these evaluations' best weights. Returns the env steps of all that may be the best again.

        It deletes the other weights that have been evaluated, except the latest.
        """
        best = best_steps(rows)
        if best is None:
            self._fence.remove(self._path)
            return set()
        if best != self._published:
            self._publish(best, {row["env_steps"] for row in rows})
        # A restart may go back to any checkpoint that is kept.
        checkpoints = self._fence.do(self._checkpoints.folder, self._checkpoints.env_steps)
        earlier = [best_steps([row for row in rows if row["env_steps"] <= steps]) for steps in checkpoints]
        wanted = {steps for steps in (best, *earlier) if steps is not None}
        self._files.prune(before=rows[-1]["env_steps"], wanted=wanted)
        return wanted

    def _publish(self, best: int, evaluated: set[int]) -> None:
        if best in self._files.steps():
            self._fence.copy(self._files.path(best), self._path)
            self._published = best
            return
        # A run of version 0.1 has its best weights in that one file only.
        with contextlib.suppress(FileNotFoundError, RunError):
            steps = weights.read_metadata(self._path).progress.env_steps
            if steps in evaluated:
                self._fence.copy(self._path, self._files.path(steps))
            else:
                self._fence.remove(self._path)
