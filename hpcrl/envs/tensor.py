"""Adapts a tensor env: one object that steps a batch of envs in torch tensors, by Isaac Lab's conventions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.envs.attributes import Attributes
from hpcrl.envs.base import Envs, Step, render_frame
from hpcrl.envs.info import step_numbers
from hpcrl.envs.wrappers import layers, outermost
from hpcrl.spaces import trees
from hpcrl.spaces.actions import ActionPart
from hpcrl.spaces.spec import MASK, Arrays, Spec, require_finite, reward_channels

Tensors = dict[str, Tensor]


class TensorStep(NamedTuple):
    """The result of stepping E envs. Its tensors are copies, which the env does not change later."""

    observation: Tensors  # [E, ...]: what to act on next
    reward: Tensor  # [E, channels]
    terminated: Tensor  # [E]
    truncated: Tensor  # [E]
    # [E, ...]: valid where an episode ended. If the env gives none, it is the observation before the step.
    final: Tensors
    extras: Mapping[str, Any]


class TensorEnvs(Envs):
    """An adapter whose `step_tensors` stays on the device, and whose `step` serves users of NumPy arrays."""

    may_start_midway = True

    def __init__(self, env: Any, config: EnvConfig, device: str) -> None:
        super().__init__(int(outermost(env, "num_envs")), config)
        self._env, self.device, self._attributes = env, torch.device(device), Attributes([env])
        self.layers = layers(env)
        spaces = (outermost(env, f"single_{kind}_space") for kind in ("observation", "action"))
        spec = Spec.of(next(spaces), next(spaces), reward_channels=reward_channels(layers(env)[-1]))
        groups = {field.path[0] for field in spec.inputs.values() if field.path}
        self.spec = replace(spec, critic_only=("critic",)) if {"policy", "critic"} <= groups else spec
        if any(field.path is None for field in spec.fields.values()):
            raise InputError(
                f"A tensor env's {MASK} must be one tensor in the observation, with a flag per option."
            )
        self._conversions = [
            torch.tensor(_conversion(part), device=self.device) for part in spec.actions.parts
        ]

    def reset_tensors(self, seed: int) -> Tensors:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise SpaceError(f"The env's reset() must return (observation, extras), not {result!r:.200}.")
        self._observation = self._fields(result[0])
        return self._observation

    def step_tensors(self, action: Tensor) -> TensorStep:
        """Steps all envs with the policy's actions. It never waits for a GPU."""
        result = self._env.step(self._for_env(action))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            came = ", ".join(
                type(one).__name__ for one in (result if isinstance(result, tuple) else [result])
            )
            raise SpaceError(
                "The env's step() must return (observation, reward, terminated, truncated, extras), with a "
                f"dict of extras, but it returned ({came})."
            )
        tree, reward, terminated, truncated, extras = result
        given = extras.get("final_obs", extras.get("final_observation"))
        final, self._observation = (
            self._observation if given is None else self._fields(given),
            self._fields(tree),
        )
        return TensorStep(
            self._observation,
            self._copy("reward", reward, (self.spec.reward_channels,), torch.float32),
            self._copy("terminated", terminated, (), torch.bool),
            self._copy("truncated", truncated, (), torch.bool),
            final,
            extras,
        )

    def _for_env(self, action: Tensor) -> Any:
        actions, table, leaves = self.spec.actions, action.reshape(self.count, -1), []
        for part, at, (scale, offset, low, high) in zip(
            actions.parts, actions.columns, self._conversions, strict=True
        ):
            values = (table[:, at] * scale + offset).clamp(low, high).to(getattr(torch, part.dtype))
            leaves.append((part.path, values.reshape(self.count, *part.shape)))
        return trees.nest(leaves)

    def _fields(self, tree: Any) -> Tensors:
        found = {}
        for name, field in self.spec.fields.items():
            try:
                value = trees.pick(tree, field.path or ())
            except (LookupError, TypeError):
                raise self.spec.mismatch(name, tree) from None
            found[name] = self._copy(name, value, field.shape, getattr(torch, field.dtype))
        return found

    def _copy(self, name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        wanted = (self.count, *shape)
        if not isinstance(value, Tensor) or value.squeeze().shape != tuple(
            size for size in wanted if size != 1
        ):
            came = f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
            plain = (self.count,) if shape == (1,) else wanted
            raise SpaceError(
                f"With num_envs={self.count}, the env's {name} must be a torch tensor of shape {plain}, but "
                f"it gave {came}."
            )
        return value.detach().to(self.device, dtype, copy=True).reshape(wanted)

    @torch.no_grad()
    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        return self._arrays(self.reset_tensors(seeds[0]))

    @torch.no_grad()  # or an env with parameters, such as a learned model, chains all its steps in one graph
    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        result = self.step_tensors(torch.from_numpy(actions).to(self.device))
        reward, terminated, truncated = (one.numpy(force=True) for one in result[1:4])
        require_finite("reward", reward)
        ended, extras = terminated | truncated, _on_host(result.extras)
        last = extras.get("final_info", extras)
        episodes = self._score(reward, ended.nonzero()[0].tolist(), lambda env: self._row(last, env))
        keys = self._config.log_info
        logged = step_numbers([self._row(extras, env) for env in range(self.count)], keys) if keys else ()
        final = self._arrays(
            {name: one[result.terminated | result.truncated] for name, one in result.final.items()}
        )
        return Step(self._arrays(result.observation), reward, terminated, truncated, final, episodes, logged)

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
        return render_frame(lambda: _on_host(self._env.render()) if hasattr(self._env, "render") else None)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _conversion(part: ActionPart) -> np.ndarray:
    """Returns the scale, offset and limits, [4, elements], that do what `ActionPart.for_env` does."""
    if part.choices:
        start = np.array(part.start)
        return np.array([np.ones_like(start), start, start, start + part.choices - 1], np.float32)
    low, high = part.bounds()
    scale, offset = np.nan_to_num((high - low) / 2, nan=1), np.nan_to_num((high + low) / 2)
    return np.array([scale, offset, np.fmax(low, -np.inf), np.fmin(high, np.inf)], np.float32)


def _on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _on_host(one) for key, one in value.items() if key not in ("final_obs", "final_observation")
        }
    return value.numpy(force=True) if isinstance(value, Tensor) else value
