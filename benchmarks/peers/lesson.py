"""What the `learn_*.py` scripts share. Each takes a `Lesson` as JSON, and writes its curve to a file."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Lesson:
    library: str
    algorithm: str
    settings: dict
    env: str
    seed: int
    steps: int
    every_steps: int  # between evaluations
    episodes: int  # in each evaluation
    goal: float | None  # two evaluations in a row that meet it end the training
    curve: str  # the file for the evaluations
    _is_met: bool = False

    def record(self, env_steps: int, mean_return: float) -> None:
        """Adds an evaluation to the curve, and ends the process if it confirms the goal."""
        with Path(self.curve).open("a") as file:
            print(json.dumps({"env_steps": int(env_steps), "return": float(mean_return)}), file=file)
        was_met, self._is_met = self._is_met, self.goal is not None and mean_return >= self.goal
        if was_met and self._is_met:
            sys.exit(0)

    def stages(self) -> range:
        """Returns the env steps at which evaluations fall due."""
        return range(self.every_steps, self.steps + 1, self.every_steps)


lesson = Lesson(**json.loads(sys.argv[1]))
