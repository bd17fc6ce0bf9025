"""Stores the videos that are filmed during training."""

import re
from pathlib import Path

from hpcrl.store.files import Fence, names_in
from hpcrl.store.rundir import RunDir


class VideoFiles:
    """A run's folder of videos, each named by the env steps of the weights that it shows."""

    def __init__(self, run: RunDir, fence: Fence) -> None:
        self._folder = run.videos
        self._fence = fence

    def steps(self) -> list[int]:
        names = self._fence.do(self._folder, lambda: list(names_in(self._folder)))
        return [int(match[1]) for name in names if (match := re.fullmatch(r"([1-9][0-9]*)\.mp4", name))]

    def write(self, env_steps: int, video: bytes) -> None:
        self._fence.write(self._path(env_steps), video)

    def roll_back(self, env_steps: int) -> None:
        """Deletes the videos of weights from after that many env steps."""
        for steps in self.steps():
            if steps > env_steps:
                self._fence.remove(self._path(steps))

    def _path(self, env_steps: int) -> Path:
        return self._folder / f"{env_steps}.mp4"
