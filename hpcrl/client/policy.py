"""This module holds `Policy` and `load_policy`, which load a trained policy from its run directory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcrl.algos.loading import from_weights
from hpcrl.algos.network_actor import NetworkActor
from hpcrl.client.results import video
from hpcrl.client.results.standalone import export_policy
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.core.seeds import stream
from hpcrl.envs import MASK, Envs
from hpcrl.league.opponents import set_eval_opponent
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import Acting, initial_state
from hpcrl.rollout.episodes import play_episodes, round_size
from hpcrl.store import weights
from hpcrl.store.code import using_frozen
from hpcrl.store.inputs import Which, weights_of
from hpcrl.store.rundir import RunDir


class Policy:
    """A policy is a trained network that acts greedily.

    Call it with one observation of the env, and it returns an action that is ready for `env.step`.
    """

    def __init__(self, run: RunDir, which: Which) -> None:
        self._run, self._config = run, run.config()
        self.weights, path = weights_of(run, which)
        self.env_steps = weights.read_metadata(path).progress.env_steps
        with using_frozen(run.code):
            self._actor = NetworkActor(from_weights(path.read_bytes()), greedy=True)
        self.model = self._actor.algorithm.model
        self._acting = Acting(stream(0, "test"))
        self.reset()

    def reset(self) -> None:
        """Clears a recurrent policy's state. Call it when an episode starts."""
        self._state = initial_state(self._actor, 1)

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns the greedy action. Pass `action_mask` if the env gives its mask outside the observation."""
        spec = self._actor.algorithm.spec
        if spec.has_outside_mask and action_mask is None:
            raise InputError(f"This policy was trained with masks. Pass the env's as {MASK}=.")
        try:
            batch = spec.batch([observation], [action_mask])
        except SpaceError:
            raise InputError(f"The policy takes {spec}. It got {observation!r:.200}.") from None
        decision, self._state = self._actor.act(batch, self._state, self._acting)
        return spec.actions.each(decision["action"])[0]

    def evaluate(self, episodes: int = 10, seed: int = 0) -> list[float]:
        """Plays `episodes` episodes on seeds that training did not use, and gives the return of each."""
        if episodes < 1 or seed < 0:
            raise InputError("episodes must be 1 or more, and seed 0 or more.")
        with self._envs(round_size(episodes)) as envs:
            limit = self._config.eval.max_episode_steps
            played = play_episodes(
                self._actor, envs, stream(seed, "test"), episodes=episodes, max_steps=limit
            )
        return [episode.score for episode in played]

    def film(self, path: str | os.PathLike[str], seed: int = 0) -> None:
        """Plays one episode and saves it as an .mp4 or .gif video."""
        steps = min(video.prepare(Path(path)), self._config.eval.max_episode_steps)
        with self._envs(1, rendering=True) as envs, video.recording(Path(path), envs.steps_per_second) as add:
            rng = stream(seed, "test")
            play_episodes(
                self._actor, envs, rng, episodes=1, max_steps=steps, on_step=lambda: add(envs.render())
            )

    @contextlib.contextmanager
    def _envs(self, count: int, *, rendering: bool = False) -> Iterator[Envs]:
        with using_frozen(self._run.code):
            envs = make_run_envs(self._config, count, training=False, rendering=rendering)
            with contextlib.closing(envs):
                set_eval_opponent(envs, self._config, self._actor, self._run.code)
                yield envs

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a .pt2 file for `torch.export.load`."""
        export_policy(self._actor.algorithm, Path(path))


def load_policy(run_dir: str | os.PathLike[str], weights: Which = "auto") -> Policy:
    """Returns the policy of the run in `run_dir`. `weights` is "auto", "best" or "latest".

    "auto" takes the best weights if they met `stop.eval_return`, and otherwise the latest checkpoint's.
    """
    return Policy(RunDir.open(run_dir), weights)
