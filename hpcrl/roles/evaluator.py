"""The evaluator: plays whole episodes with the best actions, keeps the best weights, and settles duels."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpcrl.agents import actor_for
from hpcrl.algos.actors import NetworkActor
from hpcrl.algos.building import make_algorithm
from hpcrl.comm.messages import Candidate, Entrant, Evaluated, Played
from hpcrl.config import Config
from hpcrl.envs import Envs, Episode
from hpcrl.envs.acting import Acting, Actor, fresh_state, wiped
from hpcrl.errors import RunError
from hpcrl.league.arena import Arena, envs_for
from hpcrl.league.cast import Cast, payoffs
from hpcrl.league.exact import Tree
from hpcrl.league.state import Payoff
from hpcrl.models import load_arrays
from hpcrl.placement import MAIN_GROUP
from hpcrl.seeds import env_seeds, stream
from hpcrl.store import weights
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir

_MAX_ENVS = 16


def round_size(episodes: int) -> int:
    """How many envs to play them in."""
    return math.ceil(episodes / math.ceil(episodes / _MAX_ENVS))


def face_eval_opponent(envs: Envs, config: Config, actor: Actor, code: Path) -> None:
    if config.league and isinstance(envs, Arena):
        opponent = actor_for(config.league.eval_opponent, "league.eval_opponent", envs.spec, code)
        envs.cast(actor, lambda _: ("", opponent))


def play_episodes(
    actor: Actor,
    envs: Envs,
    rng: np.random.Generator,
    *,
    episodes: int,
    max_steps: int,
    pulse: Callable[[], None] = lambda: None,
) -> list[Episode]:
    """Only each env's first episode of a round counts: more would favour short episodes."""
    played: list[Episode] = []
    while len(played) < episodes:
        observation, state = envs.reset(env_seeds(rng, envs.count)), fresh_state(actor, envs.count)
        first: dict[int, Episode] = {}
        for _ in range(max_steps):
            pulse()
            decision, state = actor.act(observation, state, Acting(rng))
            step = envs.step(decision["action"])
            observation, state = step.observation, wiped(state, step)
            for episode in step.episodes:
                first.setdefault(episode.env, episode)
            if len(first) == envs.count:
                break
        played += [
            first.get(env, Episode(env, float(envs.scores[env]), max_steps)) for env in range(envs.count)
        ]
    return played[:episodes]


class Evaluator:
    def __init__(self, run: RunDir, config: Config, fence: Fence, pulse: Callable[[], None]) -> None:
        self._run, self._config, self._fence, self._pulse = run, config, fence, pulse
        self._best_path = run.best_weights(MAIN_GROUP)
        self.envs = envs_for(config, round_size(config.eval.episodes), training=False)
        self.envs.pulse = pulse
        self._actor = NetworkActor(make_algorithm(config, self.envs.spec), greedy=True)
        self._best = -math.inf
        with contextlib.suppress(FileNotFoundError, RunError):  # a damaged file is replaced
            self._best = weights.read_about(self._best_path).eval_return or 0.0

    def _play(self, actor: Actor, episodes: int, rng: np.random.Generator) -> list[Episode]:
        limit = self._config.eval.max_episode_steps
        return play_episodes(actor, self.envs, rng, episodes=episodes, max_steps=limit, pulse=self._pulse)

    def evaluate(self, candidate: Candidate, attempt: int) -> Evaluated:
        config, arrays = self._config, weights.decode(candidate.data)
        load_arrays(self._actor.algorithm.model, arrays)
        face_eval_opponent(self.envs, config, self._actor, self._run.code)
        rng = stream(config.seed, "evaluation", candidate.progress.env_steps)
        returns = [episode.score for episode in self._play(self._actor, config.eval.episodes, rng)]
        mean = float(np.mean(returns))
        if mean >= self._best:
            about = weights.About(
                spec=self.envs.spec, config=config.model_dump(), progress=candidate.progress, eval_return=mean
            )
            self._fence.write(self._best_path, weights.encode(arrays, about))
            self._best = mean
        return Evaluated(attempt, candidate.progress, mean, float(np.std(returns)))

    @functools.cached_property
    def _for_duels(self) -> tuple[Cast, Tree | None]:
        assert isinstance(self.envs, Arena)
        return Cast(self._config, self.envs.spec, self._run.code, self._run.read_weights), Tree.of(
            self.envs.tables[0].game
        )

    def duel(self, one: Entrant, other: Entrant) -> Played:
        """Settles a payoff: exactly if the game's tree is small, and else by playing."""
        assert self._config.league and isinstance(self.envs, Arena)
        cast, tree = self._for_duels
        ours, theirs = cast.actor(one), cast.actor(other)
        self._pulse()
        if (
            tree
            and (our_table := tree.table(ours)) is not None
            and (their_table := tree.table(theirs)) is not None
        ):
            return Played(one.name, None, {other.name: tree.payoff(our_table, their_table)})
        self.envs.cast(ours, lambda _: (other.name, theirs))
        played = self._play(
            ours, self._config.league.duel_matches, stream(self._config.seed, f"{one.name} {other.name}")
        )
        found = payoffs((episode.match for episode in played if episode.match), settled=True)
        return Played(one.name, None, found or {other.name: Payoff(settled=True)})
