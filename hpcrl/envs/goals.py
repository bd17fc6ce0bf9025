"""Asks a goal env how it would have judged a step, had the goal been another."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from hpcrl.config import Config
from hpcrl.core.errors import InputError, user_traceback
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.envs.base import Envs
from hpcrl.envs.factory import make_one, missing_for_tensors
from hpcrl.envs.goal_fields import Goals, library_of
from hpcrl.envs.wrappers import layers, outermost, wrapped
from hpcrl.spaces.spec import require_finite

if TYPE_CHECKING:
    from torch import Tensor

ROUNDING = 4 * float(np.finfo(np.float32).eps)


class GoalRules:
    """An env's `compute_reward` and, if it has one, its `compute_terminated`. A game's judge one agent."""

    def __init__(self, run: Config, envs: Envs | None = None) -> None:
        """If `envs` are a tensor env, it asks that, as a process may allow only one. Else it makes an env."""
        config = run.env
        if envs and envs.layers and not missing_for_tensors(envs.layers[0]):
            env = envs.layers[0]
        elif (config.id or "").startswith(("PettingZoo/", "OpenSpiel/")):
            raise InputError(
                f"algo.hindsight needs a goal env, and {config.label} is none. If a wrapper gives it goals, "
                "make the wrapped game in env.factory."
            )
        else:
            with GlobalGenerators(0):
                env = wrapped(make_one(config), config.wrappers, "env.wrappers")
        bare = layers(env)[-1]
        owners = [env, *bare.envs[:1]] if isinstance(bare, SyncVectorEnv) else [env]
        rule: Any = _Rule
        is_tensor_env = not missing_for_tensors(env)
        self._may_lack_finals = is_tensor_env or run.league is not None
        if is_tensor_env:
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

    def rewards(self, goals: Goals) -> Any:
        """Returns the rewards, [N, channels], for the pairs of goals, in arrays or tensors as those are.

        A team's is the mean over all its agents, of which only the active ones are paid.
        """
        assert self._reward
        rewards = _ask(self._reward, goals)
        if isinstance(rewards, np.ndarray):
            require_finite("result of compute_reward", rewards)
        return rewards if goals.active is None else rewards.mean(1)

    def terminated(self, goals: Goals) -> Any:
        """Returns whether each pair of goals ends an episode, [N], or in a team an agent's, [N, agents]."""
        if self._terminated:
            return _ask(self._terminated, goals)[..., 0] != 0
        like = goals.achieved.reshape(len(goals.achieved), -1)[:, 0] if goals.active is None else goals.active
        return library_of(like).zeros_like(like) != 0

    def lacks_outcome(self, before: Goals, after: Goals, ended: Any) -> Any:
        """Returns which of N steps may not show what they achieved.

        If a tensor env or a league's game gives no final observation, an episode's last step ends on the one
        that it began with. And an agent that leaves its team is not seen again.
        """
        is_same = (before.achieved == after.achieved).reshape(len(ended), -1).all(1)
        lacks = ended & is_same & self._may_lack_finals
        return lacks if before.active is None else lacks | (before.active & ~after.active).any(1)


def _ask(rule: Any, goals: Goals) -> Any:
    """Returns the rule's results, [N, numbers], or a team's, [N, agents, numbers], which are 0 if absent."""
    call = rule if isinstance(goals.achieved, np.ndarray) else rule.on_device
    if goals.active is None:
        return call(goals.achieved, goals.desired)
    results = call(*(side.reshape(-1, *side.shape[2:]) for side in (goals.achieved, goals.desired)))
    return library_of(results).where(goals.active[..., None], results.reshape(*goals.active.shape, -1), 0)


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

    def on_device(self, achieved: "Tensor", desired: "Tensor") -> "Tensor":
        """Serves a rank that steps a game on the host, and so waits for its device anyway."""
        results = self(achieved.numpy(force=True), desired.numpy(force=True))
        return library_of(achieved).from_numpy(results).to(achieved.device)
