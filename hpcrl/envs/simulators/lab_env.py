"""Makes a tensor env of a task of Isaac Lab, or of mjlab, which has the same interface."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from hpcrl.core.errors import InputError


class LabEnv:
    """A task with Gymnasium's spaces, in which the actor can read only the groups that are meant for it."""

    starts_whole_episodes = True

    def __init__(
        self, env: Any, actor_groups: Collection[str], clip_actions: float | None, action_bound: float | None
    ) -> None:
        """`clip_actions` clips without bounding the space, since hpcrl would scale the policy to bounds."""
        self.env = env
        self._task = env.unwrapped
        self.num_envs = self._task.num_envs
        self.device = self._task.device
        self.metadata = {"render_fps": 1 / self._task.step_dt}
        self._clip_actions = clip_actions
        groups = self._task.single_observation_space.spaces
        if missing := [name for name in actor_groups if name not in groups]:
            raise InputError(
                f"The task's actor reads the observation group {missing[0]!r}, but it has only: "
                f"{', '.join(groups)}. Name the actor's groups in env.kwargs.actor_groups."
            )
        self._others = [name for name in groups if name not in actor_groups and name != "critic"]
        # By such a name hpcrl keeps a key from the actor. A teacher's task may have taken the plain one.
        self._hidden = "privileged_others" if "privileged" in actor_groups else "privileged"
        self.single_observation_space = _space(self._grouped(groups))
        self.single_action_space = _space(self._task.single_action_space)
        if action_bound is not None:
            self.single_action_space = spaces.Box(-action_bound, action_bound, self.single_action_space.shape)

    def _grouped(self, groups: Mapping[str, Any]) -> dict[str, Any]:
        grouped = {name: group for name, group in groups.items() if name not in self._others}
        if self._others:
            grouped[self._hidden] = {name: groups[name] for name in self._others}
        return grouped

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        # A terrain's curriculum takes each reset for an episode's end, and would move every robot a level.
        if terrain := self._terrain():
            terrain.update_env_origins = lambda *_, **__: None
        try:
            observation, _ = self.env.reset(seed=seed)
        finally:
            if terrain:
                del terrain.update_env_origins
        self._task.episode_length_buf.zero_()  # some tasks stagger whenever all their envs are reset
        return self._grouped(observation), {}

    def step(self, action: Tensor) -> tuple[dict[str, Any], Tensor, Tensor, Tensor, dict[str, Any]]:
        if self._clip_actions is not None:
            action = action.clamp(-self._clip_actions, self._clip_actions)
        observation, reward, terminated, truncated, extras = self._step_task(action)
        if self._task.cfg.is_finite_horizon:  # the time limit is part of the task, so no value lies beyond it
            terminated = terminated | truncated
        if "final_obs" in extras:
            extras["final_obs"] = self._grouped(extras["final_obs"])
        return self._grouped(observation), reward, terminated, truncated & ~terminated, extras

    def _step_task(self, action: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        """Returns the task's own step, with a copy of its extras."""
        observation, reward, terminated, truncated, kept = self.env.step(action)
        extras = dict(kept)
        # Isaac Lab renews these only when an episode ends, and would repeat them until the next does.
        kept.pop("final_obs", None)
        if "log" in kept:
            kept["log"] = {}
        return observation, reward, terminated, truncated, extras

    def stagger(self) -> None:
        self._task.episode_length_buf.random_(int(self._task.max_episode_length))

    def state_dict(self) -> dict[str, Any]:
        state = {"steps": int(self._task.common_step_counter)}
        terrain = self._terrain()
        # In one row, which comes back whole: with a row for each env, it would be dealt out in another order.
        return state | {"terrain_levels": terrain.terrain_levels[None].clone()} if terrain else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the curriculum, from any number of envs. It takes effect with the next reset."""
        self._task.common_step_counter = int(state["steps"])
        if not (terrain := self._terrain()) or "terrain_levels" not in state:
            return
        saved = torch.as_tensor(state["terrain_levels"], device=self.device)[0]
        # Envs are in the order of their kinds of terrain, so each takes a level from the same place in it.
        places = torch.arange(self.num_envs, device=self.device) * len(saved) // self.num_envs
        terrain.terrain_levels[:] = saved[places].clamp(max=terrain.max_terrain_level - 1)
        terrain.env_origins[:] = terrain.terrain_origins[terrain.terrain_levels, terrain.terrain_types]

    def _terrain(self) -> Any:
        """Returns the terrain if it has levels."""
        terrain = self._task.scene.terrain
        return terrain if getattr(terrain, "terrain_origins", None) is not None else None

    def render(self) -> np.ndarray | None:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def require_limits(**limits: Any) -> None:
    """Refuses a limit on actions that is neither None nor a positive number."""
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise InputError(f"env.kwargs.{name} must be a positive number, not {limit!r:.60}.")


def _space(space: Any) -> Any:
    """Returns Gymnasium's space for one of mjlab's, or for a dict of spaces."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", space), Mapping):
        return spaces.Dict({name: _space(part) for name, part in parts.items()})
    return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)
