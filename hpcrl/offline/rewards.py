"""Puts a dataset's rewards on the scale that the same config would train on online."""

import contextlib
from collections.abc import Callable

import gymnasium
import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.config.env import is_atari
from hpcrl.core.errors import InputError
from hpcrl.envs.atari import clips_rewards
from hpcrl.envs.factory import make_one
from hpcrl.envs.wrappers import layers, wrapped
from hpcrl.store.code import run_frozen_config

# Wrappers that step as one of these do leave rewards alone.
_NEUTRAL = (
    gymnasium.Wrapper,
    gymnasium.ObservationWrapper,
    gymnasium.ActionWrapper,
    gymnasium.wrappers.TimeLimit,
)


class _Spaces(gymnasium.Env):
    """Stands in for an env beneath wrappers. It has no state, so a wrapper that reads any fails."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space


class TrainingRewards:
    """Applies Atari's `reward_clipping`, and then the reward wrappers among `env.train_wrappers`."""

    def __init__(self, env: EnvConfig) -> None:
        self._clips = is_atari(env.id) and clips_rewards(env)
        self._functions = _reward_functions(env) if env.train_wrappers else []

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        """Maps the env's rewards, [N, channels], to those that are learned from."""
        if self._clips:
            rewards = np.sign(rewards)
        for name, function in self._functions:
            distinct, places = np.unique(rewards.astype(float), axis=0, return_inverse=True)
            given = distinct[:, 0].tolist() if rewards.shape[1] == 1 else list(distinct)
            try:
                mapped = np.array([function(reward) for reward in given], np.float32).reshape(distinct.shape)
                again = np.array([function(reward) for reward in given[:100]], np.float32)
            except Exception as error:
                raise _refusal(f"{name} needs more than a reward ({error!r})") from None
            if not np.isfinite(mapped).all():
                raise _refusal(f"{name} gives a reward that is not finite")
            if (again.ravel() != mapped[:100].ravel()).any():
                raise _refusal(f"{name} changes the same reward in different ways")
            rewards = mapped[places.ravel()]
        return rewards


def _reward_functions(config: EnvConfig) -> list[tuple[str, Callable]]:
    """Returns the name and the function of each training wrapper that changes rewards, innermost first."""
    run_frozen_config()  # which may register the env, and has run only on the first rank
    with contextlib.closing(wrapped(make_one(config), config.wrappers, "env.wrappers")) as env:
        stand_in = _Spaces(env)
    try:
        stack = layers(wrapped(stand_in, config.train_wrappers, "env.train_wrappers"))
    except Exception as error:
        raise _refusal(f"one of them needs a live env ({error!r})") from None
    functions = []
    for layer in reversed(stack[:-1]):
        kind = type(layer)
        if kind.step is gymnasium.RewardWrapper.step:
            functions.append((kind.__name__, layer.reward))
        elif all(kind.step is not neutral.step for neutral in _NEUTRAL):
            raise _refusal(f"{kind.__name__} has a step() of its own, which may change them")
    return functions


def _refusal(cause: str) -> InputError:
    return InputError(
        f"env.train_wrappers cannot be applied to the rewards of algo.dataset: {cause}. Use a "
        "gymnasium.RewardWrapper that reads only the reward. Or move the wrapper to env.wrappers and record "
        "the dataset with it, or leave it out."
    )
