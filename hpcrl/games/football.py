"""This module adapts EnvPool's Google Research Football: env=dict(factory="hpcrl.games.football:make").

The agent controls the active player, with 19 actions. The observation is the minimap: 72x96 cells, with one
plane each for the agent's team, the other team, the ball and the active player.
"""

import numpy as np
from gymnasium.vector import VectorEnv

from hpcrl.core.errors import InputError, require

_RIGHT, _TOP_RIGHT, _BOTTOM_RIGHT, _SHOOT = 5, 4, 6, 12
_GOAL_ROW, _GOAL_HALF_WIDTH, _SHOOTING_COLUMN = 36, 2, 78


def make(
    num_envs: int, scenario: str = "academy_empty_goal", max_episode_steps: int | None = None, seed: int = 0
) -> VectorEnv:
    """Returns `num_envs` envs of a scenario of Google Research Football, through EnvPool."""
    options = {"max_episode_steps": max_episode_steps} if max_episode_steps else {}
    envpool, name = require("envpool", "football", "Google Football"), f"gfootball/{scenario}-v1"
    known = [one for one in envpool.list_all_envs() if one.startswith("gfootball/")]
    if name not in known:
        names = ", ".join(one.removeprefix("gfootball/").removesuffix("-v1") for one in known)
        raise InputError(f"Football has no scenario {scenario!r}. It has: {names}.")
    return envpool.make(name, "gymnasium", num_envs=num_envs, num_threads=1, seed=seed, **options)


def run_and_shoot(minimap: np.ndarray) -> int:
    """Runs at the goal and shoots from close by. It is a scripted expert for scenarios with no goalkeeper."""
    balls = np.argwhere(minimap[..., 2])
    row, column = balls[0] if len(balls) else (_GOAL_ROW, 0)
    if column >= _SHOOTING_COLUMN:
        return _SHOOT
    return (
        _RIGHT
        if abs(row - _GOAL_ROW) <= _GOAL_HALF_WIDTH
        else _TOP_RIGHT
        if row > _GOAL_ROW
        else _BOTTOM_RIGHT
    )
