"""Envs of the old `gym` package, as Gymnasium envs."""

import inspect
import sys
from typing import Any

import gymnasium

from hpcrl.core.errors import require


def is_old(env: Any) -> bool:
    return "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env)


def knows(env_id: str) -> bool:
    return "gym" in sys.modules and env_id in sys.modules["gym"].envs.registry


def make(env_id: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    """Without gym's own wrappers, which assume its last API. Its checker also fails under numpy 2."""
    gym = sys.modules["gym"]
    registered = gym.spec(env_id)
    entry = registered.entry_point
    limit = kwargs.pop("max_episode_steps", registered.max_episode_steps)
    build = entry if callable(entry) else gym.envs.registration.load(entry)
    env = modernized(build(**{**registered.kwargs, **kwargs}))
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def modernized(env: Any) -> gymnasium.Env:
    shimmy = require("shimmy.openai_gym_compatibility", "gym", "An env of the old gym package")
    if "seed" in inspect.signature(env.unwrapped.reset).parameters:
        return shimmy.GymV26CompatibilityV0(env=env)
    if not hasattr(env, "seed"):  # gym's base class once had one that did nothing
        env.seed = lambda seed: None
    return shimmy.GymV21CompatibilityV0(env=env)
