"""Defines `Envs`, the vector env interface, and the results of stepping it."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from hpcrl.core.errors import InputError
from hpcrl.spaces.spec import Arrays, Spec


class Match(NamedTuple):
    """The result of one episode of a game, from the side of the policy being trained or evaluated."""

    opponent: str
    seat: int
    outcome: int  # 1 for a win, 0 for a draw, -1 for a loss
    margin: float  # half the difference between the two sides' returns


class Episode(NamedTuple):
    """A summary of one episode. Its score is the sum of the first channel of the env's own reward."""

    env: int
    score: float
    steps: int
    match: Match | None = None


class Step(NamedTuple):
    """The result of stepping E envs. An env whose episode ends is reset in the same step."""

    observation: Arrays  # [E, ...]: what to act on next
    reward: np.ndarray  # [E, channels]: as the learner should see it
    terminated: np.ndarray  # [E]
    truncated: np.ndarray  # [E]
    final: Arrays  # [ended, ...]: the true last observations, in the order of the envs
    episodes: list[Episode]
    logged: Sequence[tuple[str, float]] = ()  # the `info` values that env.log_info names
    # [E], only from vector envs with next-step autoreset: True where this call reset the env and ignored the
    # action, so that it is not an env step.
    skipped: np.ndarray | None = None

    @property
    def starting(self) -> np.ndarray:
        """Returns a mask, [E], of the envs whose recurrent state must be zeroed before the next action."""
        ended = self.terminated | self.truncated
        return ended if self.skipped is None else ended | self.skipped


class Envs(ABC):
    """A vector env: `count` envs that are stepped together and reset themselves when an episode ends."""

    spec: Spec
    observation_space: gymnasium.Space | None = None  # the env's own, where its bounds are worth checking
    steps_per_second = 30.0  # the frame rate of videos

    def __init__(self, count: int) -> None:
        self.count = count
        self.keep_alive: Callable[[], None] = lambda: None  # called between envs that are stepped one by one
        self.scores = np.zeros(count)  # of the episodes under way
        self._steps = np.zeros(count, np.int64)

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step: ...

    @abstractmethod
    def close(self) -> None: ...

    def render(self) -> np.ndarray:
        """Returns the first env's picture, [height, width, 3]. The envs must have been made for rendering."""
        raise InputError("This kind of env cannot be filmed.")

    def _start_scores(self) -> None:
        self.scores[:] = self._steps[:] = 0

    def _score(self, reward: np.ndarray, ended: Sequence[int]) -> list[Episode]:
        """Adds a step to the running scores, and returns the episodes of the envs listed in `ended`."""
        self.scores += reward[:, 0]
        self._steps += 1
        episodes = [Episode(i, float(self.scores[i]), int(self._steps[i])) for i in ended]
        for i in ended:
            self.scores[i] = self._steps[i] = 0
        return episodes


def logged(infos: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[tuple[str, float]]:
    """Returns a (key, value) pair for each finite number that the infos hold under one of `keys`.

    A key with dots reaches into nested dicts. An info that lacks a key is skipped.
    """
    found = []
    for key in keys:
        for info in infos:
            value: Any = info.get(key, info)
            for part in key.split(".") if value is info else ():
                value = value.get(part) if isinstance(value, Mapping) else None
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if isinstance(value, numbers.Real):
                found += [(key, float(value))] if np.isfinite(float(value)) else []
            elif value is not None:
                raise InputError(f"env.log_info names {key!r}, which is {value!r:.60}. It must be a number.")
    return found


def render_frame(render: Callable[[], Any]) -> np.ndarray:
    """Returns the frame that `render` gives as uint8, or raises InputError if it gives none."""
    try:
        frame = render()
    except NotImplementedError:
        frame = None
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"Rendering this env needs a package: {error}") from None
    if np.ndim(frame) != 3:
        raise InputError('The env gives no picture. With render_mode "rgb_array", render() must return one.')
    return np.asarray(frame, np.uint8)
