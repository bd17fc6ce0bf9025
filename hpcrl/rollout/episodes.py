"""Plays whole episodes for evaluation."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcrl.core.errors import InputError
from hpcrl.core.processes import reclaim_signals
from hpcrl.core.seeds import GlobalGenerators, child_seed, env_seeds
from hpcrl.envs import Arrays, Envs, Episode, Spec, Step
from hpcrl.envs.info import success_rates
from hpcrl.rollout.actors import Acting, Actor, initial_state, next_state
from hpcrl.spaces.slots import sized_like

MAX_ENVS = 16
GIVE_UP_STEPS = 120_000  # of an episode with no known time limit, such as one in which the policy loops
UNENDED = (
    f"An evaluation episode had not ended after {GIVE_UP_STEPS:,} steps, so it has no return. Give the task "
    "a time limit with env.max_episode_steps, or score a fixed number of steps with eval.max_episode_steps."
)


class Turn(NamedTuple):
    """One step of a round, and what it meant for the envs that still play."""

    observation: Arrays  # which the action answered
    action: np.ndarray
    step: Step
    restarted: list[int]  # the envs whose steps so far do not count
    finished: list[Episode]


def round_size(episodes: int, most: int = MAX_ENVS) -> int:
    """Returns the number of envs that plays `episodes` episodes in the fewest, about equal, rounds."""
    return math.ceil(episodes / math.ceil(episodes / most))


def require_variant(trained: Spec, found: Spec, key: str) -> None:
    """Raises InputError unless a policy for `trained` can play the env that the config key `key` gives."""
    if not sized_like(trained, found).suits(found):
        raise InputError(
            f"{key} must keep the spaces that the policy learns on, which are {trained}. It gives {found}."
        )


def play_episodes(
    actor: Actor,
    envs: Envs,
    rng: np.random.Generator,
    *,
    episodes: int,
    max_steps: int | None,
    env_steps: int = 0,
) -> list[Episode]:
    """Plays and returns `episodes` episodes, to their ends or for `max_steps` steps.

    Each round resets all envs and counts one episode of each, because counting more would favour short
    episodes. An actor that explores does so as it would after `env_steps` steps of training.
    """
    played: list[Episode] = []
    with GlobalGenerators(child_seed(rng)):
        while len(played) < episodes:
            turns = play_round(actor, envs, Acting(rng, env_steps), max_steps, envs.count)
            played += sorted((one for turn in turns for one in turn.finished), key=lambda one: one.env)
    return played[:episodes]


def play_round(actor: Actor, envs: Envs, acting: Acting, max_steps: int | None, count: int) -> Iterator[Turn]:
    """Plays until each of the first `count` envs has had an episode that is sure to be whole."""
    envs.env_steps = acting.env_steps
    observation, state = envs.reset(env_seeds(acting.rng, envs.count)), initial_state(actor, envs.count)
    reclaim_signals()
    limit = max_steps or max(GIVE_UP_STEPS, envs.step_limit)
    last_steps = dict.fromkeys(range(count), limit)  # of the envs that still play
    for taken in itertools.count(1):
        envs.keep_alive()
        envs.on_frame()
        decision, state = actor.act(observation, state, acting)
        step = envs.step(decision["action"])
        turn = Turn(observation, decision["action"], step, [], [])
        observation = step.observation
        state = next_state(actor, state, decision["action"], step.task_reward, step.starting)
        for episode in step.episodes:
            if episode.may_be_partial and episode.env in last_steps:
                last_steps[episode.env] = taken + limit
                turn.restarted.append(episode.env)
            elif last_steps.pop(episode.env, None):
                turn.finished.append(episode)
        for env in [env for env, last in last_steps.items() if last <= taken] if taken >= limit else ():
            cut = envs.episode_so_far(env)
            if cut.steps < limit and envs.may_start_midway:  # a reset took up a step
                continue
            given_up = cut._replace(score=math.nan, channels=(), so_far=cut.score)
            turn.finished.append(cut if max_steps else given_up)
            del last_steps[env]
        yield turn
        if not last_steps:
            return


def summarize(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns the metrics of an evaluation: the means over its episodes, and the returns' deviation."""
    sums: dict[str, tuple[float, float]] = {}
    for name, value in [item for episode in episodes for item in episode.metrics().items()]:
        total, count = sums.get(name, (0.0, 0))
        sums[name] = total + value, count + 1
    paid = sum(episode.so_far if math.isnan(episode.score) else episode.score for episode in episodes)
    return {name: total / count for name, (total, count) in sums.items()} | {
        **success_rates(sums),
        "return_std": float(np.std([episode.score for episode in episodes])),
        "reward_per_step": paid / max(1, sums["episode_steps"][0]),
    }
