"""Applies the config's wrappers, and finds the level in a stack of wrappers at which returns are reported."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from hpcrl.config.arguments import restored
from hpcrl.config.fields import CallConfig
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError
from hpcrl.envs.base import Problem

OBSERVATION_STATISTICS = Problem(
    "A wrapper of the env keeps running statistics of observations, as NormalizeObservation does. They are "
    "neither shared nor saved, so evaluation and resumed runs would get other inputs. Remove it. For PPO and "
    "IMPALA, set algo.normalize_observations=True; otherwise scale by constants, as RescaleObservation does.",
    refuses_new_run=True,
)
REWARD_STATISTICS = Problem(
    "A wrapper of the env keeps running statistics of rewards, as NormalizeReward does. They are neither "
    "shared nor saved, so each restart would teach rewards of another size. Remove it. For PPO, set "
    "algo.normalize_returns=True; otherwise scale by a constant, with a wrapper in env.train_wrappers.",
    refuses_new_run=True,
)
HIDDEN_REWARDS = Problem(
    "The envs of this AsyncVectorEnv normalise their rewards, so their true returns cannot be read. Return a "
    "single env from env.factory, and set collector.workers to step its copies in parallel.",
    refuses_new_run=True,
)


def wrapped(env: Any, wrappers: Sequence[CallConfig], key: str) -> Any:
    """Returns the env inside the wrappers, innermost first. `key` is the config key that lists them."""
    for wrapper in wrappers:
        wrap, kwargs = resolve(wrapper.name, key), restored(wrapper.kwargs, key)
        if not callable(wrap):
            raise InputError(f"{key}: {wrapper.name} must be a class or a function that takes an env.")
        _require_kind(wrap, env, f"{key}: {wrapper.name}")
        signature = inspect.signature(wrap)
        try:
            signature.bind(env, **kwargs)
        except TypeError as error:
            raise InputError(
                f"{key}: {wrapper.name} cannot take an env and these kwargs ({error}). "
                f"Its parameters are: {', '.join(signature.parameters)}."
            ) from None
        parameters = signature.parameters
        for name in [name for name in kwargs if name in parameters and isinstance(kwargs[name], list)]:
            annotation = str(parameters[name].annotation)  # a list may stand for these, as in --set
            if re.search("ndarray|NDArray", annotation):
                kwargs[name] = np.array(kwargs[name])
            elif re.search("[Tt]uple", annotation):
                kwargs[name] = tuple(kwargs[name])
        env = wrap(env, **kwargs)
        if not hasattr(env, "step"):
            raise InputError(f"{key}: {wrapper.name} returned {env!r:.60}. It must return an env.")
    return env


def _require_kind(wrap: Any, env: Any, name: str) -> None:
    is_vector = isinstance(env, VectorEnv)
    if isinstance(wrap, type) and issubclass(wrap, gymnasium.Env if is_vector else VectorEnv):
        theirs, ours = ("single", "vector") if is_vector else ("vector", "single")
        raise InputError(
            f"{name} is for a {theirs} env, but this is a {ours} env. Gymnasium has the wrappers for vector "
            "envs in gymnasium.wrappers.vector, and the others in gymnasium.wrappers."
        )
    is_gymnasiums = isinstance(wrap, type) and issubclass(wrap, gymnasium.Wrapper)
    if is_gymnasiums and hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env):
        raise InputError(
            f"{name} is for a Gymnasium env, but this is a PettingZoo env. Use a wrapper that is made for "
            "those, such as a subclass of one in pettingzoo.utils.wrappers."
        )


def layers(env: Any) -> list[Any]:
    """Returns the env's wrappers, outermost first, and then the bare env."""
    own = getattr(env, "__dict__", {})
    inner = own.get("env", own.get("gym_env"))  # the second is shimmy's
    return [env, *layers(inner)] if hasattr(inner, "step") else [env]


def outermost(env: Any, name: str) -> Any:
    """Returns the attribute of the outermost wrapper or env that has it, or None."""
    return next((value for one in layers(env) if (value := getattr(one, name, None)) is not None), None)


def _normalises_rewards(layer: Any) -> bool:
    is_named = re.search("Normali[sz]e.*Reward|Reward.*Normali[sz]", type(layer).__name__)
    return bool(is_named or "return_rms" in vars(layer))


def _normalises_observations(layer: Any) -> bool:
    return "obs_rms" in vars(layer) and getattr(layer, "update_running_mean", True)


def scored_layer(env: Any) -> Any:
    """Returns the level whose rewards are reported: the one beneath all reward normalisers."""
    stack = layers(env)
    return stack[max((i + 1 for i, layer in enumerate(stack[:-1]) if _normalises_rewards(layer)), default=0)]


def problems_of(env: Any, scored: Any) -> list[Problem]:
    """Returns what misleads in an env's wrappers. `scored` is the level whose rewards are reported."""
    wrappers, beneath = layers(env)[:-1], layers(scored)
    problems = [OBSERVATION_STATISTICS] if any(map(_normalises_observations, wrappers)) else []
    if any(_normalises_rewards(layer) and getattr(layer, "update_running_mean", True) for layer in wrappers):
        problems.append(REWARD_STATISTICS)
    for depth, layer in enumerate(beneath):
        is_recorded = any(type(one).__name__ == "RecordEpisodeStatistics" for one in beneath[depth:])
        if is_recorded and isinstance(layer, gymnasium.RewardWrapper):
            text = (
                f"Reported returns would include what {type(layer).__name__} does to the rewards, unlike "
                "those of the RecordEpisodeStatistics beneath it. If it is an aid to learning, move it to "
                "env.train_wrappers. If it is part of the task, remove RecordEpisodeStatistics."
            )
            problems.append(Problem(text, refuses_new_run=True))
    return problems


class RewardProbe:
    """Reads the rewards at one level of a stack of wrappers, by standing in for its `step` and `reset`.

    That works alike for envs of Gymnasium and gym, and for vector envs, whose wrappers share no base class.
    """

    def __init__(self, env: Any, count: int = 1) -> None:
        self.was_reset = False
        self._total = np.zeros(count)
        self._step, self._reset = env.step, env.reset
        env.step, env.reset = self._on_step, self._on_reset

    def _on_step(self, action: Any) -> Any:
        result = self._step(action)
        self._total += np.asarray(result[1], float).reshape(len(self._total), -1)[:, 0]
        return result

    def _on_reset(self, *arguments: Any, **options: Any) -> Any:
        self.was_reset = True
        return self._reset(*arguments, **options)

    def take(self) -> np.ndarray:
        """Returns each env's sum of the reward's first channel since the last call."""
        total, self._total = self._total, np.zeros_like(self._total)
        return total
