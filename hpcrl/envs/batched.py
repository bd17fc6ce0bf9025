"""A user's Gymnasium vector env, in any of its three ways to reset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from hpcrl.envs import trees
from hpcrl.envs.base import Envs, Step, logged, picture
from hpcrl.envs.spec import MASK, Arrays, Spec, reward_channels


class BatchedEnvs(Envs):
    def __init__(self, env: VectorEnv, log_info: Sequence[str]) -> None:
        super().__init__(env.num_envs)
        self._env, self._log_info = env, log_info
        # Envs of one class share their metadata, so the attribute is to be trusted more.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.spec = Spec.of(
            env.single_observation_space,
            env.single_action_space,
            masked=MASK in env.reset(seed=0)[1],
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
        episodes = self._score(reward, rows)
        return Step(
            observation,
            reward,
            terminated,
            truncated,
            final,
            episodes,
            logged(infos, self._log_info),
            skipped,
        )

    def _copied(self, tree: Any, info: Mapping[str, Any]) -> Arrays:
        batch = {}
        for name, field in self.spec.fields.items():
            found = (
                info.get(MASK, np.ones((self.count, *field.shape)))
                if field.path is None
                else trees.pick(tree, field.path)
            )
            batch[name] = self.spec.checked(name, np.array(found, field.dtype))
        return batch

    def render(self) -> np.ndarray:
        return picture(lambda: (self._env.render() or [None])[0])

    def close(self) -> None:
        self._env.close()


def _row(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """One env's part of a batched `info`, where `_key` says which envs gave `key`."""
    return {
        key: _row(value, env) if isinstance(value, Mapping) else value[env]
        for key, value in info.items()
        if (isinstance(value, Mapping) or np.ndim(value)) and (f"_{key}" not in info or info[f"_{key}"][env])
    }
