"""A trained policy, taken from its run directory."""

import contextlib
import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from hpcrl.algos import make_algorithm
from hpcrl.envs import make_envs
from hpcrl.errors import InputError
from hpcrl.models import load_arrays
from hpcrl.placement import MAIN_GROUP
from hpcrl.results import video
from hpcrl.results.standalone import export_policy
from hpcrl.roles.evaluator import evaluation_envs, play
from hpcrl.seeds import stream
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import RunDir

Which = Literal["auto", "best", "latest"]


class Policy:
    """Call it with one of the env's observations, and it returns the best action, ready for `env.step`."""

    def __init__(self, run: RunDir, which: Which) -> None:
        self._run, self._config = run, run.config()
        self.weights, data, self._about = self._read(which)
        self._algorithm = make_algorithm(self._config, self._about.spec)
        load_arrays(self._algorithm.model, weights.decode(data))
        self.model = self._algorithm.model.eval()
        self.env_steps = self._about.progress.env_steps

    def _read(self, which: Which) -> tuple[str, bytes, weights.About]:
        best, goal = self._run.best_weights(MAIN_GROUP), self._config.stop.eval_return
        if which not in ("auto", "best", "latest"):
            raise InputError(f'weights must be "auto", "best" or "latest", not {which!r}.')
        if which != "latest" and best.exists():
            about = weights.read_about(best)
            # Training goes on while the evaluator plays, so the weights that met the goal are not the latest.
            if which == "best" or (goal is not None and (about.eval_return or 0.0) >= goal):
                return "best", best.read_bytes(), about
        if which == "best":
            raise InputError(
                f"{self._run.path} has had no evaluation, so no weights are best. Use the latest."
            )
        store = Checkpoints(self._run.checkpoints(MAIN_GROUP))
        manifest, _ = store.latest()
        if not manifest:
            raise InputError(f"{self._run.path} has no checkpoint yet. Let it train first.")
        return "latest", store.read(manifest.model), weights.read_about(store.folder / manifest.model.path)

    @torch.inference_mode()
    def __call__(self, observation: Any) -> Any:
        spec, batch = self._about.spec, {}
        for name, field in spec.fields.items():
            batch[name] = np.array([field.pick(observation)], field.dtype)
            if batch[name].shape[1:] != field.shape:
                raise InputError(f"The {name} must have shape {field.shape}, not {batch[name].shape[1:]}.")
        action = spec.actions.for_env(self._algorithm.exploit(batch))[0]
        return int(action) if spec.actions.choices else action

    def evaluate(self, episodes: int = 10, seed: int = 0) -> list[float]:
        """The returns of so many episodes in the run's env, on seeds that training did not use."""
        if episodes < 1 or seed < 0:
            raise InputError("episodes must be 1 or more, and seed 0 or more.")
        config = self._config
        with using_frozen(self._run.code), contextlib.closing(evaluation_envs(config, episodes)) as envs:
            rng = stream(seed, "test")
            return play(
                self._algorithm, envs, rng, episodes=episodes, max_steps=config.eval.max_episode_steps
            )

    def film(self, path: str | os.PathLike[str], seed: int = 0) -> None:
        """Plays one episode into an .mp4 or a .gif."""
        steps = min(video.prepare(Path(path)), self._config.eval.max_episode_steps)
        with using_frozen(self._run.code):
            envs = make_envs(self._config.env, 1, training=False, rendering=True)
            with contextlib.closing(envs), video.recording(Path(path), envs.steps_per_second) as add:
                play(
                    self._algorithm,
                    envs,
                    stream(seed, "test"),
                    episodes=1,
                    max_steps=steps,
                    pulse=lambda: add(envs.render()),
                )

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a .pt2 file for `torch.export.load`."""
        export_policy(self._algorithm, self._about.spec, Path(path))


def load_policy(run_dir: str | os.PathLike[str], weights: Which = "auto") -> Policy:
    """`auto` takes the best weights if they met `stop.eval_return`, and else the latest checkpoint's."""
    return Policy(RunDir.open(run_dir), weights)
