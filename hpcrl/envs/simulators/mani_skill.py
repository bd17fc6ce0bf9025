"""The adapter for ManiSkill. Its path for a GPU has never run on one."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from hpcrl.core.errors import InputError, imported
from hpcrl.core.seeds import env_seeds
from hpcrl.envs.simulators.tasks import registered_name

_INSTALL = "Install it with: pip install mani-skill"
_MOST_ON_A_CPU = 256
# The words of SAPIEN's errors.
_NO_DRIVER = ("find a rendering device", "find a supported physical device", "ErrorIncompatibleDriver")


def make(
    task: str,
    *,
    num_envs: int,
    device: str,
    render_mode: str | None = None,
    ignore_terminations: bool = False,
    **kwargs: Any,
) -> "ManiSkillEnv":
    is_on_cpu = device == "cpu"
    if is_on_cpu and num_envs > _MOST_ON_A_CPU:
        raise InputError(
            f"On a CPU, each env of ManiSkill is a simulation of its own, and the limit is {_MOST_ON_A_CPU}. "
            f"Use a GPU for {num_envs}, or lower learner.envs."
        )
    imported("mani_skill.envs", "env.id", _INSTALL)
    name = registered_name(
        task, lambda: imported("mani_skill.utils.registration", "env.id", _INSTALL).REGISTERED_ENVS
    )
    resetting = imported("mani_skill.vector.wrappers.gymnasium", "env.id", _INSTALL).ManiSkillVectorEnv
    options: dict[str, Any] = {"sim_backend": device, "render_backend": device, "render_mode": render_mode}
    options |= kwargs
    try:
        scenes = [
            gymnasium.make(name, num_envs=count, **options)
            for count in ([1] * num_envs if is_on_cpu else [num_envs])
        ]
    except RuntimeError as error:
        if not any(words in str(error) for words in _NO_DRIVER):
            raise
        raise InputError(
            "ManiSkill needs a Vulkan driver even for tasks without cameras, and found none. Without a GPU, "
            "install Mesa's lavapipe 24.3 or later, such as conda-forge's mesa-lavapipe, and set "
            "VK_ICD_FILENAMES to its lvp_icd file."
        ) from None
    return ManiSkillEnv([resetting(scene, ignore_terminations=ignore_terminations) for scene in scenes])


class ManiSkillEnv:
    """Steps one simulation of all envs on a GPU, or one for each env on a CPU."""

    def __init__(self, simulations: Sequence[Any]) -> None:
        self._simulations = simulations
        first = simulations[0]
        self.num_envs = first.num_envs * len(simulations)
        self.device = first.device
        self.metadata = {"render_fps": first.base_env.control_freq}
        self.single_observation_space = first.single_observation_space
        self.single_action_space = first.single_action_space
        self._is_new = True

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        rng = np.random.default_rng(seed)
        torch.manual_seed(env_seeds(rng, 1)[0])  # later episodes draw from the global generator
        # Scenes are first built from fixed seeds, so that all ranks would have the same objects.
        options = {"reconfigure": self._is_new}
        self._is_new = False
        results = [
            simulation.reset(seed=env_seeds(rng, simulation.num_envs), options=options)
            for simulation in self._simulations
        ]
        return _joined([observation for observation, _ in results]), {}

    def step(self, action: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        shares = action.chunk(len(self._simulations))
        step = _joined([_step(*pair) for pair in zip(self._simulations, shares, strict=True)])
        terminated, extras = step["terminated"], step["info"] | {"final_obs": step["final"]}
        # Rewards are highest at the goal, so a success that forfeited later ones would be worth avoiding.
        has_failed = terminated & ~extras["success"] if "success" in extras else terminated
        is_cut = (terminated | step["truncated"]) & ~has_failed
        return step["observation"], step["reward"], has_failed, is_cut, extras

    def stagger(self) -> None:
        find_limit = imported("mani_skill.utils.gym_utils", "env.id", _INSTALL).find_max_episode_steps_value
        for simulation in self._simulations:
            if limit := find_limit(simulation):
                simulation.base_env.elapsed_steps.random_(limit)

    def render(self) -> Tensor:
        return self._simulations[0].render()[0]

    def close(self) -> None:
        for simulation in self._simulations:
            simulation.close()


def _step(simulation: Any, action: Tensor) -> dict[str, Any]:
    """Returns a step with the same keys whether or not an episode ended, and the info from before a reset."""
    observation, reward, terminated, truncated, info = simulation.step(action)
    return {
        "observation": observation,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "final": info.get("final_observation", observation),
        "info": {key: part for key, part in info.get("final_info", info).items() if isinstance(part, Tensor)},
    }


def _joined(trees: Sequence[Any]) -> Any:
    if not trees[1:]:
        return trees[0]
    if isinstance(trees[0], Mapping):
        return {key: _joined([tree[key] for tree in trees]) for key in trees[0]}
    return torch.cat([torch.atleast_1d(tree) for tree in trees])
