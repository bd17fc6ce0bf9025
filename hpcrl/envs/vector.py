"""The vector env interface, and its implementation over a list of Gymnasium envs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from hpcrl.envs.spec import Arrays, Spec
from hpcrl.errors import InputError, RunError


class Episode(NamedTuple):
    """A whole episode, scored as the env scores it."""

    env: int
    score: float
    steps: int


class Step(NamedTuple):
    """The result of stepping E envs. An env whose episode ends is reset in the same step."""

    observation: Arrays  # [E, ...]: what to act on next
    reward: np.ndarray  # [E]: as the learner should see it
    terminated: np.ndarray  # [E]
    truncated: np.ndarray  # [E]
    final: Arrays  # [ended, ...]: the true last observations, in the order of the envs
    episodes: list[Episode]


class Envs(Protocol):
    spec: Spec
    count: int
    steps_per_second: float  # at which a video looks natural
    pulse: Callable[[], None]  # called between envs, where they are stepped one by one
    scores: np.ndarray  # [E]: of the episodes under way

    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    def step(self, actions: np.ndarray) -> Step: ...

    def render(self) -> np.ndarray:
        """The first env's picture, [height, width, 3]. Only of envs that were made for rendering."""

    def close(self) -> None: ...


class Scorekeeper:
    """Adds up rewards into episodes."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.pulse: Callable[[], None] = lambda: None
        self.scores = np.zeros(count)
        self._steps = np.zeros(count, np.int64)

    def _start_scores(self) -> None:
        self.scores[:] = self._steps[:] = 0

    def _score(self, reward: np.ndarray, ended: Sequence[int]) -> list[Episode]:
        self.scores += reward
        self._steps += 1
        episodes = [Episode(i, float(self.scores[i]), int(self._steps[i])) for i in ended]
        for i in ended:
            self.scores[i] = self._steps[i] = 0
        return episodes


class EnvList(Scorekeeper):
    """Steps envs one after another in this process.

    Unlike Gymnasium's SyncVectorEnv it copies a last observation before the reset, which may overwrite
    it, and does not batch `info`, which costs as much as a cheap env's step.
    """

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        super().__init__(len(envs))
        self._envs = envs
        self.spec = Spec.of(envs[0].observation_space, envs[0].action_space)
        self.steps_per_second = float(envs[0].metadata.get("render_fps") or 30)

    def _each(self) -> Iterator[gymnasium.Env]:
        for env in self._envs:
            self.pulse()
            yield env

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        return self._batch([env.reset(seed=seed)[0] for env, seed in zip(self._each(), seeds, strict=True)])

    def step(self, actions: np.ndarray) -> Step:
        actions = self.spec.actions.for_env(actions)
        each = actions.tolist() if self.spec.actions.choices else actions
        results = [env.step(action) for env, action in zip(self._each(), each, strict=True)]
        observations, rewards, terminations, truncations, _ = map(list, zip(*results, strict=True))
        reward = np.array(rewards, np.float64).reshape(self.count)
        terminated = np.array(terminations, bool).reshape(self.count)
        truncated = np.array(truncations, bool).reshape(self.count)
        _require_finite("reward", reward)
        ended = (terminated | truncated).nonzero()[0].tolist()
        final = self._batch([observations[i] for i in ended]) if ended else {}
        for i in ended:
            self.pulse()
            observations[i] = self._envs[i].reset()[0]
        episodes = self._score(reward, ended)
        return Step(self._batch(observations), reward, terminated, truncated, final, episodes)

    def render(self) -> np.ndarray:
        try:
            frame: Any = self._envs[0].render()
        except NotImplementedError:
            frame = None
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"Rendering this env needs a package: {error}") from None
        if np.ndim(frame) != 3:
            raise InputError(
                'The env gives no picture. With render_mode "rgb_array", render() must return one.'
            )
        return np.asarray(frame, np.uint8)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _batch(self, observations: list[Any]) -> Arrays:
        batch = {}
        for name, field in self.spec.fields.items():
            leaves = [field.pick(item) for item in observations] if field.path else observations
            batch[name] = array = np.array(leaves, field.dtype)
            if array.shape[1:] != field.shape:
                raise RunError(
                    f"The env gave an {name} of shape {array.shape[1:]}, but its observation_space "
                    f"says {field.shape}. Correct one of them."
                )
            if field.dtype == "float32":
                _require_finite(name, array)
        return batch


def _require_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        value = values[~np.isfinite(values)][0]
        raise RunError(
            f"The env gave a non-finite {name} ({value}). Correct the env, or clip it in a wrapper."
        )
