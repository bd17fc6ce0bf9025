"""Adapts a tensor env: one object that steps a batch of envs in torch tensors, by Isaac Lab's conventions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.envs.attributes import Attributes
from hpcrl.envs.base import Envs, Step, render_frame
from hpcrl.envs.info import step_numbers, value_at
from hpcrl.envs.resets import ResetWatch
from hpcrl.envs.scoring import problems_of, scored_layer
from hpcrl.envs.tensor_fields import TensorFields, Tensors
from hpcrl.envs.wrappers import layers, outermost
from hpcrl.spaces.spec import MASK, Arrays, Spec, require_finite, reward_channels


class TensorStep(NamedTuple):
    """The result of stepping E envs. Its tensors are copies, which the env does not change later."""

    observation: Tensors  # [E, ...]: what to act on next
    reward: Tensor  # [E, channels]
    terminated: Tensor  # [E]
    truncated: Tensor  # [E]
    # [E, ...]: valid where an episode ended. If the env gives none, it is the observation before the step.
    final: Tensors
    extras: Mapping[str, Any]
    task_reward: Tensor  # [E, channels]: from beneath the wrappers that only aid learning


class TensorEnvs(Envs):
    """An adapter whose `step_tensors` stays on the device, and whose `step` serves users of NumPy arrays."""

    may_start_midway = True

    def __init__(self, env: Any, config: EnvConfig, device: str) -> None:
        super().__init__(int(outermost(env, "num_envs")), config)
        self._env, self.device, self._attributes = env, torch.device(device), Attributes([env])
        self.layers, self.problems = layers(env), problems_of(env)
        self._paid: list[Tensor] = []  # by the scored level in this step, if that is not the outermost
        if (scored := scored_layer(env)) is not env:
            scored.step = functools.partial(self._scored_step, scored.step)
        _require_same_step_resets(env)
        # Then an evaluation scores the first episodes, which no curriculum has moved yet.
        if outermost(env, "starts_whole_episodes"):
            self.may_start_midway = False
        self._resets = ResetWatch(self.count, self.device)
        self._ask_for_masks = outermost(env, "action_masks")
        self.spec = self._find_spec()
        self._fields = TensorFields(self.spec, self.count, self.device)

    def _find_spec(self) -> Spec:
        spaces = [outermost(self._env, f"single_{kind}_space") for kind in ("observation", "action")]
        channels = reward_channels(layers(self._env)[-1])
        build = functools.partial(
            Spec.of, *spaces, reward_channels=channels, structure=self._config.structure
        )
        spec, masked = build(), self._config.masks
        # A simulator's reset is slow, so it is tried only where a mask could come of it.
        if masked is None and spec.actions.choices and MASK not in spec.fields:
            masked = self._ask_for_masks is not None or MASK in self._reset(0)[1]
        return build(masked=True) if masked else spec

    def reset_tensors(self, seed: int) -> Tensors:
        tree, extras = self._reset(seed)
        self._resets.restart()
        self._observation = self._fields.read(tree, self._outside_mask(extras))
        return self._observation

    @torch.no_grad()
    def _reset(self, seed: int) -> tuple[Any, Mapping[str, Any]]:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise SpaceError(f"The env's reset() must return (observation, extras), not {result!r:.200}.")
        return result[0], result[1] or {}

    def stagger(self) -> None:
        super().stagger()
        self._may_be_partial = [True] * self.count

    def _scored_step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = step(*arguments, **options)
        self._paid.append(self._reward(torch.as_tensor(result[1])))  # a wrapper above may make the tensors
        return result

    def _reward(self, reward: Any) -> Tensor:
        return self._fields.shaped("reward", reward, (self.spec.reward_channels,)).to(
            torch.float32, copy=True
        )

    def step_tensors(self, action: Tensor) -> TensorStep:
        """Steps all envs with the policy's actions. It never waits for a GPU, so the caller must `check`."""
        self._paid.clear()
        result = self._env.step(self._fields.for_env(action))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            came = ", ".join(
                type(one).__name__ for one in (result if isinstance(result, tuple) else [result])
            )
            raise SpaceError(
                "The env's step() must return (observation, reward, terminated, truncated, extras), with a "
                f"dict of extras, but it returned ({came})."
            )
        tree, reward, terminated, truncated, extras = result
        reward = self._reward(reward)
        own = torch.stack(self._paid).sum(0) if self._paid else reward
        terminated = self._fields.shaped("terminated", terminated, ()).to(torch.bool, copy=True)
        truncated = self._fields.shaped("truncated", truncated, ()).to(torch.bool, copy=True)
        final = self._observation
        if (given := extras.get("final_obs", extras.get("final_observation"))) is not None:
            final = self._fields.read(given, value_at(extras, f"final_info.{MASK}"), terminated | truncated)
        self._observation = self._fields.read(tree, self._outside_mask(extras))
        return TensorStep(self._observation, reward, terminated, truncated, final, extras, own)

    def check(self, flags: Tensor | np.ndarray) -> None:
        """Raises SpaceError for the slips that `step_tensors` cannot see without waiting for a GPU.

        `flags` has `terminated` and `truncated` of the steps since the last call, [2, steps, envs].
        """
        self._fields.check()
        self._resets.add(torch.as_tensor(flags, device=self.device))

    def _outside_mask(self, extras: Mapping[str, Any]) -> Any:
        if self._config.masks is False:
            return None
        if self._ask_for_masks is not None and self.spec.has_outside_mask:
            return self._ask_for_masks()
        self.spec.require_expected([extras.get(MASK)])
        return extras.get(MASK)

    @torch.no_grad()
    def reset(self, seeds: Sequence[int]) -> Arrays:
        self.before_reset()
        self._start_scores()
        return self._arrays(self.reset_tensors(seeds[0]))

    @torch.no_grad()  # or an env with parameters, such as a learned model, chains all its steps in one graph
    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        result = self.step_tensors(torch.from_numpy(actions).to(self.device))
        reward, terminated, truncated = (one.numpy(force=True) for one in result[1:4])
        require_finite("reward", reward)
        self.check(np.stack([terminated, truncated])[:, None])
        ended, extras = terminated | truncated, on_host(result.extras)
        last = extras.get("final_info", extras)
        own = result.task_reward.numpy(force=True)
        episodes = self._score(own, ended.nonzero()[0].tolist(), lambda env: self._row(last, env))
        keys = self._config.log_info
        logged = step_numbers([self._row(extras, env) for env in range(self.count)], keys) if keys else ()
        final = self._arrays(
            {name: one[result.terminated | result.truncated] for name, one in result.final.items()}
        )
        observation = self._arrays(result.observation)
        return Step(observation, reward, terminated, truncated, final, episodes, logged, None, own)

    def _arrays(self, tensors: Tensors) -> Arrays:
        arrays = {name: one.numpy(force=True) for name, one in tensors.items()}
        return {name: self.spec.checked(name, one) if len(one) else one for name, one in arrays.items()}

    def _row(self, extras: Any, env: int) -> Any:
        """Returns one env's part of the extras. A single number is every env's."""
        if isinstance(extras, Mapping):
            return {key: self._row(value, env) for key, value in extras.items()}
        return extras[env] if isinstance(extras, np.ndarray) and extras.shape[:1] == (self.count,) else extras

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self._attributes.set(values)

    def render(self) -> np.ndarray:
        return render_frame(lambda: on_host(self._env.render()) if hasattr(self._env, "render") else None)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _require_same_step_resets(env: Any) -> None:
    """Refuses a Gymnasium vector env that says that it resets in a later step, or never."""
    # Envs of one class share their metadata, so the instance's attribute is more reliable.
    mode = outermost(env, "autoreset_mode") or (outermost(env, "metadata") or {}).get("autoreset_mode")
    if mode and AutoresetMode(mode) != AutoresetMode.SAME_STEP:
        raise InputError(
            "A tensor env must reset itself in the step that ends an episode, but this one's "
            f"autoreset_mode is {AutoresetMode(mode).name}. Make it with SAME_STEP."
        )


def on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: on_host(one) for key, one in value.items() if key not in ("final_obs", "final_observation")
        }
    return value.numpy(force=True) if isinstance(value, Tensor) else value
