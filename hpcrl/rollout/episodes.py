"""Plays whole episodes for evaluation."""

import math
from collections.abc import Callable

import numpy as np

from hpcrl.core.seeds import env_seeds
from hpcrl.envs import Envs, Episode
from hpcrl.rollout.actors import Acting, Actor, initial_state, reset_state

_MAX_ENVS = 16


def round_size(episodes: int) -> int:
    """Returns the number of envs that plays `episodes` episodes in the fewest, about equal, rounds."""
    return math.ceil(episodes / math.ceil(episodes / _MAX_ENVS))


def play_episodes(
    actor: Actor,
    envs: Envs,
    rng: np.random.Generator,
    *,
    episodes: int,
    max_steps: int,
    on_step: Callable[[], None] = lambda: None,
) -> list[Episode]:
    """Plays and returns `episodes` episodes, cutting each off after `max_steps` steps.

    Each round resets all envs and counts only each env's first episode, because counting more would favour
    short episodes.
    """
    played: list[Episode] = []
    while len(played) < episodes:
        observation, state = envs.reset(env_seeds(rng, envs.count)), initial_state(actor, envs.count)
        first: dict[int, Episode] = {}
        for _ in range(max_steps):
            envs.keep_alive()
            on_step()
            decision, state = actor.act(observation, state, Acting(rng))
            step = envs.step(decision["action"])
            observation, state = step.observation, reset_state(state, step)
            for episode in step.episodes:
                first.setdefault(episode.env, episode)
            if len(first) == envs.count:
                break
        played += [
            first.get(env, Episode(env, float(envs.scores[env]), max_steps)) for env in range(envs.count)
        ]
    return played[:episodes]
