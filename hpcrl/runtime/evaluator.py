"""Holds the evaluator, which measures the policy during training."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from hpcrl.algos.factory import make_algorithm
from hpcrl.algos.network_actor import NetworkActor
from hpcrl.comm.messages import Evaluated, EvalWeights, Event, Orders
from hpcrl.config import Config
from hpcrl.core.errors import RunError
from hpcrl.core.seeds import stream
from hpcrl.envs import Envs, Episode
from hpcrl.placement import MAIN_GROUP
from hpcrl.rollout.actors import Actor
from hpcrl.rollout.episodes import play_episodes
from hpcrl.store import weights
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir


class Evaluator:
    """The role that plays whole episodes with greedy actions, and saves the weights that score highest."""

    def __init__(self, config: Config, envs: Envs, run: RunDir, fence: Fence) -> None:
        self.envs, self._config, self._run, self._fence = envs, config, run, fence
        self._actor = NetworkActor(make_algorithm(config, envs.spec), greedy=True)
        self._best, self._best_path = -math.inf, run.best_weights(MAIN_GROUP)
        with contextlib.suppress(FileNotFoundError, RunError):  # a damaged file is replaced
            self._best = weights.read_metadata(self._best_path).eval_return or 0.0

    def apply_orders(self, orders: Orders) -> Iterator[Event]:
        """Carries out the controllers' orders and yields the resulting events. Subclasses override it."""
        yield from ()

    def _play(self, actor: Actor, episodes: int, rng: np.random.Generator) -> list[Episode]:
        return play_episodes(
            actor, self.envs, rng, episodes=episodes, max_steps=self._config.eval.max_episode_steps
        )

    def evaluate(self, new: EvalWeights, attempt: int) -> Evaluated:
        """Plays eval.episodes episodes with the weights, and saves them if none have scored higher.

        `attempt` is the attempt of the learner group that made the weights.
        """
        config, rng = self._config, stream(self._config.seed, "evaluation", new.progress.env_steps)
        self._actor.load(new.data)
        returns = [episode.score for episode in self._play(self._actor, config.eval.episodes, rng)]
        if (mean := float(np.mean(returns))) >= self._best:
            metadata = weights.Metadata(self.envs.spec, config.model_dump(), new.progress, mean)
            self._fence.write(self._best_path, weights.encode(weights.decode(new.data), metadata))
            self._best = mean
        return Evaluated(attempt, new.progress, mean, float(np.std(returns)))
