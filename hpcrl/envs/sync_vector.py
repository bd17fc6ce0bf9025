"""Implements `Envs` for a list of Gymnasium envs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from hpcrl.core.errors import SpaceError
from hpcrl.envs.base import Envs, Step, logged, render_frame
from hpcrl.spaces.spec import MASK, Arrays, Spec, reward_channels


class SyncVectorEnvs(Envs):
    """A vector env that steps its envs one after another in this process.

    Unlike Gymnasium's SyncVectorEnv, it copies a final observation before the reset, which may overwrite it.
    It also does not batch `info`, which costs as much as a cheap env's step.
    """

    def __init__(self, envs: Sequence[gymnasium.Env], log_info: Sequence[str] = ()) -> None:
        super().__init__(len(envs))
        self._envs, self._log_info, first = envs, log_info, envs[0]
        self._asks_for_masks = first.has_wrapper_attr("action_masks")
        self.spec = Spec.of(
            first.observation_space,
            first.action_space,
            masked=self._asks_for_masks or MASK in _reset(first, 0)[1],
            reward_channels=reward_channels(first),
        )
        self.observation_space = first.observation_space
        self.steps_per_second = float(first.metadata.get("render_fps") or 30)

    def _each(self) -> Iterator[gymnasium.Env]:
        for env in self._envs:
            self.keep_alive()
            yield env

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        observations, infos = zip(*map(_reset, self._each(), seeds), strict=True)
        return self._batch(observations, infos, range(self.count))

    def step(self, actions: np.ndarray) -> Step:
        each = self.spec.actions.each(actions)
        results = [env.step(action) for env, action in zip(self._each(), each, strict=True)]
        try:
            observations, rewards, terminations, truncations, infos = map(list, zip(*results, strict=True))
            terminated = np.array(terminations, bool).reshape(self.count)
            truncated = np.array(truncations, bool).reshape(self.count)
        except (TypeError, ValueError):
            raise SpaceError(
                "The env's step() must return (observation, reward, terminated, truncated, info), but it "
                f"returned {results[0]!r:.200}."
            ) from None
        reward, numbers = self.spec.rewards(rewards), logged(infos, self._log_info)
        ended = (terminated | truncated).nonzero()[0].tolist()
        final = self._batch([observations[i] for i in ended], infos, ended) if ended else {}
        for i in ended:
            self.keep_alive()
            observations[i], infos[i] = _reset(self._envs[i], None)
        observation = self._batch(observations, infos, range(self.count))
        return Step(observation, reward, terminated, truncated, final, self._score(reward, ended), numbers)

    def render(self) -> np.ndarray:
        return render_frame(self._envs[0].render)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _batch(self, observations: Sequence[Any], infos: Sequence[Any], which: Sequence[int]) -> Arrays:
        if not self.spec.has_outside_mask:
            return self.spec.batch(observations)
        if self._asks_for_masks:
            return self.spec.batch(
                observations, [self._envs[i].get_wrapper_attr("action_masks")() for i in which]
            )
        anything = np.ones(self.spec.fields[MASK].shape)
        return self.spec.batch(observations, [infos[i].get(MASK, anything) for i in which])


def _reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
    result: Any = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise SpaceError(
            f"The env's reset() must return (observation, info), but it returned {result!r:.200}."
        )
    return result
