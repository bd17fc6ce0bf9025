"""The evaluator: plays whole episodes with the best actions, and keeps the best weights."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpcrl.algos import Acting
from hpcrl.algos.actors import Actor, NetworkActor, fresh_state, wiped
from hpcrl.algos.building import make_algorithm
from hpcrl.comm.messages import Candidate, Evaluated
from hpcrl.config import Config
from hpcrl.envs import Envs, make_envs
from hpcrl.errors import RunError
from hpcrl.models import load_arrays
from hpcrl.seeds import env_seeds, stream
from hpcrl.store import weights
from hpcrl.store.files import Fence

_MAX_ENVS = 16


def evaluation_envs(config: Config, episodes: int) -> Envs:
    rounds = math.ceil(episodes / _MAX_ENVS)
    return make_envs(config.env, math.ceil(episodes / rounds), training=False)


def play(
    actor: Actor,
    envs: Envs,
    rng: np.random.Generator,
    *,
    episodes: int,
    max_steps: int,
    pulse: Callable[[], None] = lambda: None,
) -> list[float]:
    """The returns. Only each env's first episode of a round counts: more would favour short episodes."""
    returns: list[float] = []
    while len(returns) < episodes:
        observation, state = envs.reset(env_seeds(rng, envs.count)), fresh_state(actor, envs.count)
        scores: dict[int, float] = {}
        for _ in range(max_steps):
            pulse()
            decision, state = actor.act(observation, state, Acting(rng))
            step = envs.step(decision["action"])
            observation, state = step.observation, wiped(state, step)
            for episode in step.episodes:
                scores.setdefault(episode.env, episode.score)
            if len(scores) == envs.count:
                break
        returns += [scores.get(env, float(envs.scores[env])) for env in range(envs.count)]
    return returns[:episodes]


class Evaluator:
    def __init__(self, config: Config, best_path: Path, fence: Fence, pulse: Callable[[], None]) -> None:
        self._config = config
        self._best_path = best_path
        self._fence = fence
        self._pulse = pulse
        self.envs = evaluation_envs(config, config.eval.episodes)
        self.envs.pulse = pulse
        self._actor = NetworkActor(make_algorithm(config, self.envs.spec), greedy=True)
        self._best = -math.inf
        with contextlib.suppress(FileNotFoundError, RunError):  # a damaged file is replaced
            self._best = weights.read_about(best_path).eval_return or 0.0

    def evaluate(self, candidate: Candidate, attempt: int) -> Evaluated:
        settings, arrays = self._config.eval, weights.decode(candidate.data)
        load_arrays(self._actor.algorithm.model, arrays)
        returns = play(
            self._actor,
            self.envs,
            stream(self._config.seed, "evaluation", candidate.progress.env_steps),
            episodes=settings.episodes,
            max_steps=settings.max_episode_steps,
            pulse=self._pulse,
        )
        mean = float(np.mean(returns))
        if mean >= self._best:
            about = weights.About(
                spec=self.envs.spec,
                config=self._config.model_dump(),
                progress=candidate.progress,
                eval_return=mean,
            )
            self._fence.write(self._best_path, weights.encode(arrays, about))
            self._best = mean
        return Evaluated(attempt, candidate.progress, mean, float(np.std(returns)))
