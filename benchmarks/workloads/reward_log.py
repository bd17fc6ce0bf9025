"""A callback that writes each iteration's env steps, mean reward of a step, and time."""

import json
import time
from pathlib import Path

import hpcrl


class RewardLog(hpcrl.Callback):
    def __init__(self, path):
        self._path = Path(path)

    def on_iteration(self, run):
        with self._path.open("a") as file:
            print(json.dumps([run.env_steps, run.metrics["reward_per_step"], time.time()]), file=file)
