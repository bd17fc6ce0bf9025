"""Stores the weights that are evaluated, so that no restart loses an evaluation or keeps a wrong best."""

from collections.abc import Collection
from pathlib import Path

from hpcrl.placement import MAIN_GROUP
from hpcrl.store.checkpoints import weights_by_steps
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir
from hpcrl.store.videos import VideoFiles


class EvaluationFiles:
    """A folder with a weights file for each evaluation that is due, or that may yet be needed again.

    Rank 0 writes the files, the evaluator reads them, and the coordinator deletes those that are done with.
    """

    def __init__(self, run: RunDir, fence: Fence) -> None:
        self._folder = run.checkpoints(MAIN_GROUP) / "evaluations"
        self._fence = fence
        self._videos = VideoFiles(run, fence)

    def path(self, env_steps: int) -> Path:
        return self._folder / f"{env_steps}.safetensors"

    def steps(self) -> list[int]:
        """Returns the env steps of the stored weights, in rising order."""
        return list(self._fence.do(self._folder, lambda: weights_by_steps(self._folder)))

    def write(self, env_steps: int, data: bytes) -> None:
        self._fence.write(self.path(env_steps), data)

    def roll_back(self, env_steps: int) -> None:
        """Deletes the weights from after that many env steps, and their videos."""
        self._videos.roll_back(env_steps)
        for steps in self.steps():
            if steps > env_steps:
                self._fence.remove(self.path(steps))

    def prune(self, before: int, wanted: Collection[int]) -> None:
        """Deletes the weights from before that many env steps, except those at the `wanted` steps."""
        for steps in self.steps():
            if steps < before and steps not in wanted:
                self._fence.remove(self.path(steps))
