"""Finds the level in a stack of wrappers that gives the task's own rewards and episodes, and reads it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from hpcrl.envs.base import Problem
from hpcrl.envs.wrappers import layers
from hpcrl.spaces.spec import reward_channels

# Every library and single-file script has its own copies of these wrappers, so they are known by name.
_RECORDER = "RecordEpisodeStatistics|Monitor"
_NORMALISER = r"Normali[sz]e\w*Reward|Reward\w*Normali[sz]"
_CLIPPER = r"(Clip|Clipped|Sign)Reward|Reward(Clip|Sign(?![a-z]))"
_LIFE = (
    r"Episodic(Life|Lives)|Li(fe|ves)(Loss|Lost)|(Lost|On)Life"
    r"|\b(One|Single|Episode|Atari)?Li(fe|ves)Wrapper"  # but not a task's BatteryLifeWrapper
)

OBSERVATION_STATISTICS = Problem(
    "A wrapper of the env keeps running statistics of observations, as NormalizeObservation does. They are "
    "neither shared nor saved, so evaluation and resumed runs would get other inputs. Remove it, and set "
    "algo.normalize_observations=True, or scale by constants, as RescaleObservation does.",
    refuses_new_run=True,
)
REWARD_STATISTICS = Problem(
    "A wrapper of the env keeps running statistics of rewards, as NormalizeReward does. They are neither "
    "shared nor saved, so each restart would teach rewards of another size. Remove it. For PPO, set "
    "algo.normalize_returns=True; otherwise scale by a constant, with a wrapper in env.train_wrappers.",
    refuses_new_run=True,
)
_HIDDEN_REWARDS = Problem(
    "The envs of this AsyncVectorEnv have wrappers that change their rewards or end their episodes early, so "
    "their true returns cannot be read. Return a single env from env.factory, and set collector.workers to "
    "step its copies in parallel.",
    refuses_new_run=True,
)
SUMMED_ABOVE = Problem(
    "A wrapper sums the reward's channels in env.train_wrappers, or above one that clips or normalises them, "
    "so returns would be those of the first channel. Weight the channels with algo.reward_weights instead, "
    "or put the sum first in env.wrappers.",
    refuses_new_run=True,
)
_ONE_LIFE = Problem(
    "With terminal_on_life_loss=True, AtariPreprocessing restarts the game at each lost life, so returns "
    "would be those of one life. Leave that option out, or give env.id the game's id and set "
    "env.kwargs.episodic_life=True.",
    refuses_new_run=True,
)


def _is_named(layer: Any, pattern: str) -> bool:
    return bool(re.search(pattern, type(layer).__name__))


def _normalises_rewards(layer: Any) -> bool:
    return _is_named(layer, _NORMALISER) or "return_rms" in vars(layer)


def ends_at_lives(env: Any) -> bool:
    """Returns whether a wrapper ends the env's episodes at lost lives, while the game goes on."""
    return any(_is_named(layer, _LIFE) for layer in layers(env)[:-1])


def scored_layer(env: Any) -> Any:
    """Returns the level whose rewards are reported.

    It is no higher than a recorder of returns, and beneath all wrappers that only aid learning.
    """
    stack, depths = layers(env), [0]
    is_vector = reward_channels(stack[-1]) > 1  # then the wrapper that sums the channels defines the task
    for depth, layer in enumerate(stack[:-1]):
        if _normalises_rewards(layer) or _is_named(layer, f"{_CLIPPER}|{_LIFE}"):
            depths.append(depth + 1)
        elif re.fullmatch(_RECORDER, type(layer).__name__) and not is_vector:
            depths.append(depth)
    return stack[max(depths)]


def problems_of(env: Any) -> list[Problem]:
    """Returns what would mislead in an env's wrappers."""
    problems = []
    for layer in layers(env)[:-1]:
        is_running = getattr(layer, "update_running_mean", True)
        if is_running and "obs_rms" in vars(layer):
            problems.append(OBSERVATION_STATISTICS)
        if is_running and _normalises_rewards(layer):
            problems.append(REWARD_STATISTICS)
        if vars(layer).get("terminal_on_life_loss"):
            problems.append(_ONE_LIFE)
    return problems


def problems_in_subprocesses(env: AsyncVectorEnv) -> list[Problem]:
    """Is `problems_of` for envs that are out of reach, of which only names and attributes can be asked."""

    def has(attribute: str) -> bool:
        return any(env.call("has_wrapper_attr", attribute))

    names = env.call("__str__")[0]  # <Outer<Inner<Env instance>>>
    hides = re.search(f"{_NORMALISER}|{_CLIPPER}|{_LIFE}|Reward.*<({_RECORDER})<", names)
    problems = [_HIDDEN_REWARDS] if hides or has("return_rms") else []
    if has("obs_rms"):
        problems.append(OBSERVATION_STATISTICS)
    if has("terminal_on_life_loss") and any(env.get_attr("terminal_on_life_loss")):
        problems.append(_ONE_LIFE)
    return problems


class RewardProbe:
    """Reads the rewards at one level of a stack of wrappers, by standing in for its `step` and `reset`.

    That works alike for envs of Gymnasium and gym, and for vector envs, whose wrappers share no base class.
    """

    def __init__(self, env: Any, channels: int, count: int = 1) -> None:
        self.was_reset = False
        self.flags: Sequence[Any] = ()  # terminated and truncated, of this level's latest step
        self.given_channels = 0  # the size of that step's reward
        self._total = np.zeros((count, channels))
        self._step, self._reset = env.step, env.reset
        env.step, env.reset = self._on_step, self.reset

    def _on_step(self, action: Any) -> Any:
        result = self._step(action)
        count, channels = self._total.shape
        reward = np.asarray(result[1], float).reshape(count, -1)
        self._total += reward[:, :channels]
        self.flags, self.given_channels = result[2:-1], reward.shape[1]
        return result

    def reset(self, *arguments: Any, **options: Any) -> Any:
        self.was_reset = True
        return self._reset(*arguments, **options)

    def take(self) -> np.ndarray:
        """Returns the sums of the rewards since the last call, [envs, channels]."""
        total, self._total = self._total, np.zeros_like(self._total)
        return total


def from_the_start(
    reset: Callable[[], Any], probes: Sequence[RewardProbe], seeds: Sequence[int | None]
) -> Any:
    """Calls `reset`, and sees that it starts new games. A wrapper for lives would go on with the old ones."""
    for probe in probes:
        probe.was_reset = False
    result = reset()
    if missed := [(probe, seed) for probe, seed in zip(probes, seeds, strict=False) if not probe.was_reset]:
        for probe, seed in missed:
            probe.reset(seed=seed)
        result = reset()
    for probe in probes:
        probe.take()
    return result
