"""Implements `Envs` for a user's Gymnasium vector env."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from hpcrl.envs.base import Envs, Step, logged, render_frame
from hpcrl.spaces import trees
from hpcrl.spaces.spec import MASK, Arrays, Spec, reward_channels


class GymnasiumVectorEnvs(Envs):
    """An adapter for a Gymnasium vector env in any autoreset mode: next-step, same-step or disabled."""

    def __init__(self, env: VectorEnv, log_info: Sequence[str]) -> None:
        super().__init__(env.num_envs)
        self._env, self._log_info = env, log_info
        # Envs of one class share their metadata, so the instance's attribute is more reliable.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        is_of_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._asks_each = is_of_envs and all(env.unwrapped.call("has_wrapper_attr", "action_masks"))  # type: ignore[attr-defined]
        self.spec = Spec.of(
            env.single_observation_space,
            env.single_action_space,
            masked=self._masks(env.reset(seed=0)[1]) is not None,
            reward_channels=reward_channels(env),
        )
        self.observation_space = env.single_observation_space
        self._resetting = np.zeros(self.count, bool)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        self._resetting = np.zeros(self.count, bool)
        return self._copied(*self._env.reset(seed=seeds[0]))  # not every vector env takes a list

    def step(self, actions: np.ndarray) -> Step:
        tree, rewards, terminations, truncations, info = self._env.step(self.spec.actions.for_env(actions))
        observation, reward = self._copied(tree, info), self.spec.rewards(rewards)
        terminated, truncated = np.array(terminations, bool), np.array(truncations, bool)
        ended, skipped = terminated | truncated, None
        final, rows = {name: array[ended] for name, array in observation.items()}, ended.nonzero()[0].tolist()
        infos = [_row(info, i) for i in range(self.count)] if self._log_info else []
        if self._mode == AutoresetMode.NEXT_STEP:
            skipped, self._resetting = self._resetting, ended
            self._steps -= skipped
            reward[skipped] = 0
            infos = [one for one, is_skipped in zip(infos, skipped, strict=False) if not is_skipped]
        elif rows and self._mode == AutoresetMode.SAME_STEP:
            last = [_row(info.get("final_info", {}), i) for i in range(self.count)]
            masks = [last[i].get(MASK, final[MASK][n]) for n, i in enumerate(rows)] if MASK in final else []
            final = self.spec.batch([info["final_obs"][i] for i in rows], masks)
            infos = [last[i] if ended[i] else one for i, one in enumerate(infos)]
        elif rows:
            fresh = self._copied(*self._env.reset(options={"reset_mask": ended}))
            for name, array in observation.items():
                array[ended] = fresh[name][ended]
        episodes, logs = self._score(reward, rows), logged(infos, self._log_info)
        return Step(observation, reward, terminated, truncated, final, episodes, logs, skipped)

    def _masks(self, info: Mapping[str, Any]) -> Any:
        """Returns an action mask for each env, or None if the envs give none."""
        env: Any = self._env
        if hasattr(env, "action_masks"):
            return env.action_masks()
        return env.unwrapped.call("action_masks") if self._asks_each else info.get(MASK)

    def _copied(self, tree: Any, info: Mapping[str, Any]) -> Arrays:
        """Returns a checked copy of a batched observation and its action masks, by field name."""
        batch = {}
        for name, field in self.spec.fields.items():
            try:
                if field.path is None:
                    masks = self._masks(info)
                    found = np.ones((self.count, *field.shape)) if masks is None else list(masks)
                else:
                    found = trees.pick(tree, field.path)
                batch[name] = self.spec.checked(name, np.array(found, field.dtype))
            except (LookupError, TypeError, ValueError):
                raise self.spec.mismatch(name, tree) from None
        return batch

    def render(self) -> np.ndarray:
        return render_frame(lambda: (self._env.render() or [None])[0])

    def close(self) -> None:
        self._env.close()


def _row(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """Returns one env's part of a batched `info`, in which `_key` says which envs gave `key`."""
    return {
        key: _row(value, env) if isinstance(value, Mapping) else value[env]
        for key, value in info.items()
        if (isinstance(value, Mapping) or np.ndim(value)) and (f"_{key}" not in info or info[f"_{key}"][env])
    }
