"""The adapter for mjlab, whose tasks run in MuJoCo Warp on a GPU or a CPU."""

import ctypes.util
import logging
import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hpcrl.core.errors import InputError, imported
from hpcrl.envs.simulators.lab_env import LabEnv, require_limits
from hpcrl.envs.simulators.overrides import override
from hpcrl.envs.simulators.tasks import registered_name

_INSTALL = "It pins its own MuJoCo, so install it and hpcrl into a new virtual environment: pip install mjlab"


def task_settings(task: str) -> tuple[Any, Any]:
    """Returns copies of the settings with which a task is registered: the env's and rsl_rl's."""
    if not ctypes.util.find_library("EGL"):  # which mjlab asks for, so that MuJoCo could not be imported
        os.environ.setdefault("MUJOCO_GL", "disable")
    registry = imported("mjlab.tasks.registry", "env.id", _INSTALL)
    name = registered_name(task, registry.list_tasks)
    return registry.load_env_cfg(name), registry.load_rl_cfg(name)


def make(
    task: str,
    *,
    num_envs: int,
    device: str,
    seed: int,
    render_mode: str | None = None,
    actor_groups: Sequence[str] | None = None,
    clip_actions: float | None = None,
    action_bound: float | None = None,
    **changes: Any,
) -> LabEnv:
    require_limits(clip_actions=clip_actions, action_bound=action_bound)
    settings, training = task_settings(task)
    if render_mode and os.environ.get("MUJOCO_GL") == "disable":
        raise InputError(
            "mjlab cannot draw with MUJOCO_GL=disable, which is also the default without the EGL library. "
            "Install that (Debian's libegl1), or set MUJOCO_GL=osmesa."
        )
    override(settings, changes)
    settings.scene.num_envs = num_envs
    settings.seed = seed
    settings.auto_reset = True
    module = imported("mjlab.envs.manager_based_rl_env", "env.id", _INSTALL)
    if os.environ.get("MJLAB_WARP_QUIET") != "0":
        # Each env would print pages of tables, for which mjlab has no switch, and a line for each kernel.
        # Warnings, and what the task's own code prints, still show.
        module.print_info = lambda *_, **__: None
        imported("warp", "env.id", _INSTALL).config.log_level = logging.WARNING
    env = module.ManagerBasedRlEnv(settings, device, render_mode)
    groups = actor_groups or training.obs_groups.get("actor") or ["actor"]
    return MjlabEnv(env, groups, clip_actions or training.clip_actions, action_bound)


class MjlabEnv(LabEnv):
    """Adds the final observations, which mjlab's own reset within a step would lose."""

    def _step_task(self, action: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        task, ended = self._task, []

        # With auto_reset off all along, mjlab would wait for the GPU once more in each step, and so would
        # this method, to find the envs that ended. So it goes off only when mjlab has found them.
        def put_off_reset(env_ids: Tensor) -> None:
            ended.append(env_ids)
            task.cfg.auto_reset = False

        task._reset_idx = put_off_reset
        try:
            observation, reward, terminated, truncated, extras = super()._step_task(action)
        finally:
            del task._reset_idx
            task.cfg.auto_reset = True
        if ended:
            extras["final_obs"] = _copied(observation)
            observation, of_reset = task.reset(env_ids=ended[0])
            extras["log"] |= of_reset["log"]
        return observation, reward, terminated, truncated, extras


def _copied(tree: Any) -> Any:
    return tree.clone() if isinstance(tree, Tensor) else {key: _copied(part) for key, part in tree.items()}
