"""Asks a goal env how it would have judged a step, had the goal been another."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError, user_traceback
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.envs.base import Envs
from hpcrl.envs.factory import make_one, missing_for_tensors
from hpcrl.envs.wrappers import layers, outermost, wrapped
from hpcrl.spaces.spec import require_finite

if TYPE_CHECKING:
    from torch import Tensor

ROUNDING = 4 * float(np.finfo(np.float32).eps)


class GoalRules:
    """An env's `compute_reward` and, if it has one, its `compute_terminated`."""

    def __init__(self, config: EnvConfig, envs: Envs | None = None) -> None:
        """If `envs` are a tensor env, it asks that, as a process may allow only one. Else it makes an env."""
        if envs and envs.layers and not missing_for_tensors(envs.layers[0]):
            env = envs.layers[0]
        else:
            with GlobalGenerators(0):
                env = wrapped(make_one(config), config.wrappers, "env.wrappers")
        bare = layers(env)[-1]
        owners = [env, *bare.envs[:1]] if isinstance(bare, SyncVectorEnv) else [env]
        rule: Any = _Rule
        self._may_lack_finals = not missing_for_tensors(env)
        if self._may_lack_finals:
            from hpcrl.envs.tensor_goals import TensorRule  # which imports torch

            rule = functools.partial(TensorRule, device=outermost(env, "device"))
        self._reward, self._terminated = (
            next((rule(name, found) for one in owners if (found := outermost(one, name))), None)
            for name in ("compute_reward", "compute_terminated")
        )
        self.knows_ends = self._terminated is not None
        limits = [
            one._max_episode_steps for owner in owners for one in layers(owner) if isinstance(one, TimeLimit)
        ]
        self.step_limit: int | None = min(filter(None, [config.max_episode_steps, *limits]), default=None)
        if not self._reward:
            raise InputError(
                f"algo.hindsight needs the method compute_reward(achieved_goal, desired_goal, info), which "
                f"{config.label} does not have. Add it to the env or to a wrapper in env.wrappers."
            )

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Returns the rewards, [N, channels], for N pairs of goals."""
        assert self._reward
        require_finite("result of compute_reward", rewards := self._reward(achieved, desired))
        return rewards

    def terminated(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Returns whether each pair of goals ends an episode, [N]."""
        return (
            self._terminated(achieved, desired)[:, 0] != 0
            if self._terminated
            else np.zeros(len(achieved), bool)
        )

    def lacks_outcome(self, before: Any, after: Any, ended: Any) -> Any:
        """Returns which of N steps may not show what they achieved. It takes arrays or tensors.

        If a tensor env gives no final observation, an episode's last step ends on the one that it began with.
        """
        return ended & (before == after).reshape(len(ended), -1).all(1) & self._may_lack_finals

    def tensor_rewards(self, achieved: "Tensor", desired: "Tensor") -> "Tensor":
        """Is `rewards` for a tensor env, on its device."""
        assert self._reward
        return self._reward.on_device(achieved, desired)

    def tensor_terminated(self, achieved: "Tensor", desired: "Tensor") -> "Tensor":
        """Is `terminated` for a tensor env, on its device."""
        if not self._terminated:
            return achieved.new_zeros(len(achieved)).bool()
        return self._terminated.on_device(achieved, desired)[:, 0] != 0


def nudged(desired: np.ndarray, achieved: np.ndarray, away: int | np.ndarray) -> np.ndarray:
    """Moves goals by as much as rounding may have: away from those achieved for 1, and towards them for -1.

    Goals are stored as float32, so one that lay just at the env's threshold may now lie on its other side.
    """
    if desired.dtype.kind != "f":
        return desired
    slack = ROUNDING * np.maximum(np.abs(desired), np.abs(achieved))
    sides = np.reshape(away, (-1, *[1] * (desired.ndim - 1))) * np.sign(desired - achieved)
    return (desired + sides * slack).astype(desired.dtype)


class _Rule:
    """One of the two methods. Gymnasium-Robotics' take batches, and many of users' own take one goal."""

    def __init__(self, name: str, method: Any) -> None:
        self._name, self._method, self._takes_batches = name, method, True

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        count = len(achieved)
        # In a square batch, a method that reduces the wrong axis would still return the right shape.
        rows = np.arange(max(count, *achieved.shape[1:], 1) + 1) % count
        if self._takes_batches:
            with contextlib.suppress(Exception):
                values = np.asarray(self._method(achieved[rows], desired[rows], [{}] * len(rows)), np.float32)
                if values.shape[:1] == rows.shape:
                    return values[:count].reshape(count, -1)
            self._takes_batches = False
        try:
            each = [self._method(*goals, {}) for goals in zip(achieved, desired, strict=True)]
        except Exception as error:
            raise InputError(
                f"{user_traceback(error)}\nThe env's {self._name} raised this. algo.hindsight calls it with "
                "an empty info, on an env that was never reset, so put all that it needs into the goals."
            ) from None
        return np.array(each, np.float32).reshape(count, -1)
