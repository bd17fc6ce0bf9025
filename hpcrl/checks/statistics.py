"""Finds wrappers that keep running statistics, whatever they are called, by how they behave.

Fresh copies of the env get different pasts, and then play the same episode. A wrapper keeps statistics if
it gets the same from below in both copies, and gives something else.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from hpcrl.checks.levels import start_episode
from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.envs import Envs
from hpcrl.envs.base import Problem
from hpcrl.envs.scoring import OBSERVATION_STATISTICS, REWARD_STATISTICS
from hpcrl.roles.envs import make_run_envs

Past = Literal["usual", "other episodes", "larger rewards"]

_DIFFERENT_EPISODES = 8
_SAME_EPISODES = 4  # which follow, so that a short memory, such as a stack of frames, forgets the others
_COMPARED_EPISODES = 3
_KNOWN_PACKAGES = ("gymnasium", "gym", "shimmy", "hpcrl")  # whose normalisers are known by their attributes
_TRIALS: list[tuple[Past, str, Problem]] = [
    ("other episodes", "observations", OBSERVATION_STATISTICS),
    ("larger rewards", "rewards", REWARD_STATISTICS),  # a bonus for exploring does not depend on those
]


def may_keep_statistics(envs: Envs) -> bool:
    """Returns whether any of the wrappers runs the user's own code."""
    kinds = [type(layer) for layer in envs.layers[:-1]]
    return any(
        kind.__module__.partition(".")[0] not in _KNOWN_PACKAGES or kind.__name__.startswith("Transform")
        for kind in kinds
    )


def require_no_statistics(config: Config) -> None:
    """Raises InputError if a wrapper's observations or rewards depend on those of earlier episodes."""
    usual = _taps_after(config, "usual")
    for past, part, problem in _TRIALS:
        try:
            depth = _first_difference(usual, _taps_after(config, past), part)
        except Exception:
            if past != "larger rewards":
                raise
            continue  # a wrapper may know only the rewards that the env really gives
        if depth is None or depth == len(usual) - 1:  # nothing differs, or the bare env does
            continue
        by_chance = _first_difference(usual, _taps_after(config, "usual"), part)
        if by_chance is None or by_chance < depth:
            raise InputError(f"{usual[depth].name}: {problem.text}")


class _Noted(NamedTuple):
    name: str
    noted: dict[str, list[Any]]


class _Tap:
    """Notes what one level of wrappers gives, by standing in for its `step` and `reset`."""

    def __init__(self, layer: Any) -> None:
        self.name = type(layer).__name__
        self.noted: dict[str, list[Any]] = {"observations": [], "rewards": []}
        self.inflates = False  # whether it passes on larger rewards than it gets
        self._step, self._reset = layer.step, layer.reset
        layer.step, layer.reset = self._on_step, self._on_reset

    def _on_reset(self, *arguments: Any, **options: Any) -> Any:
        result = self._reset(*arguments, **options)
        self.noted["observations"].append(_frozen(result[0] if isinstance(result, tuple) else result))
        return result

    def _on_step(self, action: Any) -> Any:
        observation, reward, *others = self._step(action)
        self.noted["observations"].append(_frozen(observation))
        self.noted["rewards"].append(_frozen(reward))
        return observation, _larger(reward) if self.inflates else reward, *others


def _larger(reward: Any) -> Any:
    if isinstance(reward, Mapping):
        return {name: _larger(one) for name, one in reward.items()}
    return list(map(_larger, reward)) if isinstance(reward, tuple | list) else 10 * reward + 1


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [_frozen(one) for one in value.values()]
    if isinstance(value, tuple | list):
        return [_frozen(one) for one in value]
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return None if array.dtype == object else array.tobytes()


def _taps_after(config: Config, past: Past) -> list[_Noted]:
    """Returns what each level gives, outermost first, at the start of some episodes that follow the past."""
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        return envs.apply(_tapped, past)


def _tapped(envs: Envs, past: Past) -> list[_Noted]:
    taps = [_Tap(layer) for layer in envs.layers]
    taps[-1].inflates = past == "larger rewards"
    for episode in range(_DIFFERENT_EPISODES):
        seed = episode + (200 if past == "other episodes" else 100)
        start_episode(envs, seed, seed)
    # An episode that ended at once brought a further reset. All pasts get equally many observations, so
    # that a wrapper with a generator of its own has drawn equally often.
    for _ in range(3 * _DIFFERENT_EPISODES - len(taps[0].noted["observations"])):
        envs.reset([seed] * envs.count)
    taps[-1].inflates = False
    for episode in range(_SAME_EPISODES):
        start_episode(envs, episode, episode)
    for tap in taps:
        tap.noted = {part: [] for part in tap.noted}
    for episode in range(_COMPARED_EPISODES):
        start_episode(envs, episode, episode)
    return [_Noted(tap.name, tap.noted) for tap in taps]


def _first_difference(ours: list[_Noted], theirs: list[_Noted], part: str) -> int | None:
    """Returns the depth of the innermost level at which the two differ, or None."""
    pairs = enumerate(zip(ours, theirs, strict=True))
    return max((depth for depth, (one, other) in pairs if one.noted[part] != other.noted[part]), default=None)
