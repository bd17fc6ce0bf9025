"""Measures how far hindsight must look ahead, and checks the rules by which it relabels."""

import contextlib
import itertools
import time
from collections.abc import Sequence

import numpy as np

from hpcrl.config import Config
from hpcrl.config.algos.transitions import with_hindsight
from hpcrl.config.validation import resolved
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.envs import Envs
from hpcrl.envs.goal_fields import Goals
from hpcrl.envs.goals import GoalRules, nudged
from hpcrl.replay import PackedUnrolls
from hpcrl.roles.envs import make_run_envs

MAX_MEASURED_STEPS = 5_000
_EPISODES = 20
_SECONDS = 120.0
_FAR = 1_000


def measure_horizon(config: Config) -> int:
    """Returns the steps within which the env's episodes end. It does not depend on the run's seed."""
    config = resolved(config)
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        return envs.apply(_horizon_of, config)


def _horizon_of(envs: Envs, config: Config) -> int:
    algo = with_hindsight(config.algo)
    assert algo
    with GlobalGenerators(0):
        algo.require_support(envs.spec)
        if declared := GoalRules(config, envs).step_limit:
            if declared > MAX_MEASURED_STEPS:
                raise InputError(
                    f"algo.hindsight takes goals from whole episodes, of up to {MAX_MEASURED_STEPS:,} steps, "
                    f"but the env's time limit is {declared:,}. Set algo.hindsight_steps to how far ahead it "
                    "should look. The replay's memory grows with that."
                )
            return declared
        lengths, has_timed_out = _episode_lengths(envs)
    fix = "Give the env a time limit with env.max_episode_steps, or set algo.hindsight_steps."
    if not lengths:
        raise InputError(
            "algo.hindsight takes goals from whole episodes, but none ended within "
            f"{MAX_MEASURED_STEPS:,} random steps and {_SECONDS:.0f} s. {fix}"
        )
    longest = max(lengths)
    # Older envs report their time limit as a termination.
    if has_timed_out or lengths.count(longest) >= max(2, len(lengths) / 4):
        return longest
    if algo.hindsight == "final":
        raise InputError(
            f'algo.hindsight="final" needs the end of each episode, but those of random actions had from '
            f"{min(lengths):,} to {longest:,} steps, and met no time limit. {fix}"
        )
    return max(2 * longest, 50)  # with room for a policy that lasts longer than random actions do


def _episode_lengths(envs: Envs) -> tuple[list[int], bool]:
    """Returns the lengths of some random episodes, and whether any of them was truncated."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + _SECONDS
    observation = envs.reset(range(envs.count))
    lengths: list[int] = []
    steps, time_outs = np.zeros(envs.count, int), 0
    for _ in range(MAX_MEASURED_STEPS):
        step = envs.step(envs.spec.actions.random(rng, envs.count, envs.spec.allowed(observation)))
        observation, ended = step.observation, step.terminated | step.truncated
        steps += 1 if step.skipped is None else ~step.skipped
        lengths += steps[ended].tolist()
        steps[ended] = 0
        time_outs += int(step.truncated.sum())
        # The envs that still play have the longer episodes.
        is_enough = len(lengths) >= _EPISODES and steps.max() <= max(lengths)
        if is_enough or time.monotonic() > deadline:
            break
    return lengths, time_outs > 0


def broken_rules(rules: GoalRules, played: Sequence[PackedUnrolls]) -> list[str]:
    """Returns a problem if relabelled steps would be rewarded in another way than the real ones."""
    unrolls = PackedUnrolls.join(played)
    rows, times = np.divmod(np.arange(len(unrolls) * unrolls.length), unrolls.length)
    before, after = (Goals.of(unrolls.observations(rows, times, after=side)) for side in (False, True))
    judged, real = after._replace(active=before.active), unrolls.steps["reward"][rows, times]
    computed = rules.rewards(judged)
    if computed.shape != real.shape:
        raise InputError(
            f"The env's compute_reward gives {computed.shape[1]} numbers for a step, and its step() "
            f"{real.shape[1]}. Make them agree."
        )
    if _ignores_goal(rules, judged):
        return [
            "The env's compute_reward gives the same for a goal that was reached as for any other, so "
            "hindsight would teach nothing. If it reads the env's own goal, make it use its argument. If "
            "reaching a goal only ends the episode, add compute_terminated, with the same arguments."
        ]
    # An env that sets a new goal on success pays for the one before.
    wrong = np.flatnonzero(~rules.lacks_outcome(before, after, unrolls.ends.ended.ravel()))
    for away, seen in itertools.product([0, 1, -1], [after, before]):
        if not len(wrong):
            return []
        doubted = judged.take(wrong)
        rewards = rules.rewards(doubted._replace(desired=nudged(seen.desired[wrong], doubted.achieved, away)))
        if not len(wrong := wrong[~np.isclose(rewards, real[wrong], 1e-3, 1e-4).all(1)]):
            return []
    return [
        f"The env's compute_reward differs from the reward of step(): {computed[wrong[0]].sum():g} against "
        f"{real[wrong[0]].sum():g}. Relabelled steps get only the former. Make it include any other terms, "
        "and any wrapper's change to the reward."
    ]


def _ignores_goal(rules: GoalRules, goals: Goals) -> bool:
    def verdicts(desired: np.ndarray) -> np.ndarray:
        other = goals._replace(desired=desired)
        return np.column_stack([rules.rewards(other), rules.terminated(other)])

    achieved, desired, _ = goals
    reached = verdicts(achieved)
    if (achieved == desired).all() or (verdicts(desired) != reached).any():
        return False
    with contextlib.suppress(Exception):  # all real goals may have been near, but a far one may be invalid
        return bool((verdicts(achieved + _FAR) == reached).all())
    return True
