"""The adapter for Isaac Lab. It was written from that project's source, and has never run with it."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from hpcrl.core.errors import InputError, imported
from hpcrl.envs.simulators.lab_env import LabEnv, require_limits
from hpcrl.envs.simulators.overrides import override
from hpcrl.envs.simulators.tasks import registered_name

_INSTALL = "Install Isaac Lab by its own guide, and hpcrl into the same Python."
_RSL_RL = "rsl_rl_cfg_entry_point"
_launchers: list[Any] = []  # the one that has started Isaac Sim, which a process can do only once


def make(
    task: str,
    *,
    num_envs: int,
    device: str,
    seed: int,
    render_mode: str | None = None,
    enable_cameras: bool = False,
    actor_groups: Sequence[str] | None = None,
    clip_actions: float | None = None,
    action_bound: float | None = None,
    **changes: Any,
) -> LabEnv:
    require_limits(clip_actions=clip_actions, action_bound=action_bound)
    if not _launchers:  # nothing else of Isaac Lab can be imported before this
        launch = imported("isaaclab.app", "env.id", _INSTALL).AppLauncher
        cameras = enable_cameras or render_mode is not None
        _launchers.append(launch(headless=True, device=device, enable_cameras=cameras))
    registry = imported("isaaclab_tasks.utils", "env.id", _INSTALL)
    name = registered_name(task, lambda: gymnasium.registry)
    settings = registry.parse_env_cfg(name, device=device, num_envs=num_envs)
    if hasattr(settings, "possible_agents"):
        raise InputError(
            f"env.id: {name} has several agents, which a tensor env cannot. Choose another task."
        )
    if hasattr(settings, "compute_final_obs"):  # older releases lose the final observation
        settings.compute_final_obs = True
    override(settings, changes)
    settings.seed = seed
    has_training = _RSL_RL in gymnasium.spec(name).kwargs
    training = registry.load_cfg_from_registry(name, _RSL_RL) if has_training else None
    env = gymnasium.make(name, cfg=settings, render_mode=render_mode, disable_env_checker=True)
    clip_actions = clip_actions or getattr(training, "clip_actions", None)
    return LabEnv(env, actor_groups or _actor_groups(training), clip_actions, action_bound)


def _actor_groups(training: Any) -> Sequence[str]:
    sets = getattr(training, "obs_groups", None)
    if not isinstance(sets, dict):  # many tasks leave it unset
        return ["policy"]
    return sets.get("actor") or sets.get("policy") or ["policy"]  # its name before rsl_rl 4
