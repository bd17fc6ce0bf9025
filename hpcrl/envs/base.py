"""Defines `Envs`, the vector env interface, and the results of stepping it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs.info import episode_numbers
from hpcrl.envs.stagger import stagger
from hpcrl.spaces.spec import Arrays, Spec

Result = TypeVar("Result")
InfoOf = Callable[[int], Mapping[str, Any]]  # gives the `info` of one env's latest step


class Match(NamedTuple):
    """The result of one episode of a game, from the side of the policy being trained or evaluated."""

    opponent: str
    seat: int
    outcome: int  # 1 for a win, 0 for a draw, -1 for a loss
    margin: float  # half the difference between the two sides' returns


class Episode(NamedTuple):
    """A summary of one episode. Its score is its return, or NaN if it was given up before its end."""

    env: int
    score: float
    steps: int
    match: Match | None = None
    numbers: Mapping[str, float] = {}  # from the last step's `info`: env.log_episode and success
    channels: Sequence[float] = ()  # the sums of a vector reward's channels
    may_be_partial: bool = False  # it is the first after a reset, which the env may have started part-way
    so_far: float = 0.0  # the reward of an episode that was given up

    def metrics(self) -> dict[str, float]:
        own = {f"episode/{key}": value for key, value in self.numbers.items()}
        own |= {f"episode/return_{channel}": total for channel, total in enumerate(self.channels)}
        return {"return": self.score, "episode_steps": self.steps, **own}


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
    raw_reward: np.ndarray | None = (
        None  # [E, channels]: the task's own reward, where the learner sees another
    )

    @property
    def task_reward(self) -> np.ndarray:
        """Returns the reward that returns are made of, [E, channels]."""
        return self.reward if self.raw_reward is None else self.raw_reward

    @property
    def starting(self) -> np.ndarray:
        """Returns a mask, [E], of the envs whose recurrent state must be zeroed before the next action."""
        ended = self.terminated | self.truncated
        return ended if self.skipped is None else ended | self.skipped


class Problem(NamedTuple):
    """A way in which a run's envs would mislead. A run that has begun is only warned of it."""

    text: str
    refuses_new_run: bool = False


class Envs(ABC):
    """A vector env: `count` envs that are stepped together and reset themselves when an episode ends."""

    spec: Spec
    device: Any = "cpu"  # of a tensor env or game
    steps_per_second = 30.0  # the frame rate of videos
    # Batched simulators often start their envs' clocks at random, so that they do not all end together.
    may_start_midway = False
    env_steps = 0  # as in `Acting`, for a game whose other seats explore as the policy does
    layers: Sequence[Any] = ()  # one env's wrappers, outermost first, and then the bare env
    parts: Sequence[
        Any
    ] = ()  # a tensor env and then each of its wrappers, even those that hide what they wrap

    def __init__(self, count: int, config: EnvConfig, *, unit: int | None = None) -> None:
        """`unit` is the fewest envs that can be stepped while the others wait, by default all."""
        self.count, self.unit, self._config = count, unit or count, config
        self.problems: list[Problem] = []
        self.keep_alive: Callable[[], None] = lambda: None  # called between envs that are stepped one by one
        # Called when there is a picture to film: before each step of an evaluation, and before a reset.
        self.on_frame: Callable[[], None] = lambda: None
        self.before_reset: Callable[[], object] = lambda: None  # called by a tensor env's `reset`

    @functools.cached_property
    def return_weights(self) -> np.ndarray:
        """Returns the weight of each of the reward's channels in a return."""
        channels, weights = self.spec.reward_channels, self._config.return_weights
        if weights == "first":
            return np.eye(channels)[0]
        if weights and len(weights) != channels:
            raise InputError(
                f"env.return_weights has {len(weights)} weights, but the env's reward has {channels} "
                "channel(s). Give one for each."
            )
        return np.array(weights or [1.0] * channels)

    @property
    def step_limit(self) -> int:
        """Returns the time limit of an episode, or 0 if none is known."""
        limits = [vars(layer).get("_max_episode_steps") for layer in self.layers[:-1]]  # of TimeLimit
        return int(min(filter(None, [self._config.max_episode_steps, *limits]), default=0))

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    @abstractmethod
    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        """Steps all envs, or only those in `rows`, which lists whole units in ascending order."""

    @abstractmethod
    def close(self) -> None: ...

    def apply(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `function(envs, *arguments)`, called in the process that holds the envs' `layers`."""
        return function(self, *arguments)

    def summary(self) -> tuple[Any, ...]:
        """Returns what a `JoinedEnvs` must know of a part, as plain data."""
        return self.spec, self.count, self.unit, self.problems, self.may_start_midway

    def stagger(self) -> None:
        """Gives a tensor env's episodes random ages. Only training calls it, right after a reset."""
        stagger(self.parts)

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        """Sets attributes of all envs. Any that an earlier call set, and this one does not, are restored."""
        raise InputError("run.set_env cannot reach into Atari's native envs. Add env.wrappers, which it can.")

    def render(self) -> np.ndarray:
        """Returns the first env's picture, [height, width, 3]. The envs must have been made for rendering."""
        raise InputError("This kind of env cannot be filmed.")

    def episode_so_far(self, env: int, info: Mapping[str, Any] | None = None) -> Episode:
        """Returns the env's episode as if it ended now. `info` is needed after a step with `rows`."""
        numbers = episode_numbers(self._info_of(env) if info is None else info, self._config.log_episode)
        sums, steps = self._scores[env], int(self._steps[env])
        channels = sums.tolist() if len(sums) > 1 else ()
        score = float(sums.dot(self.return_weights))
        return Episode(env, score, steps, None, numbers, channels, self._may_be_partial[env])

    def _start_scores(self) -> None:
        self._scores = np.zeros((self.count, self.spec.reward_channels))
        self._steps = np.zeros(self.count, np.int64)
        self._may_be_partial = [self.may_start_midway] * self.count
        self._info_of: InfoOf = lambda _: {}

    def _score(
        self, reward: np.ndarray, ended: Sequence[int], info_of: InfoOf, rows: np.ndarray | None = None
    ) -> list[Episode]:
        """Adds a step's reward, [envs, channels], to the running sums. Returns the episodes that it ended.

        `reward`, `ended` and `info_of` count within `rows`, if that is given.
        """
        stepped, self._info_of = slice(None) if rows is None else rows, info_of
        self._scores[stepped] += reward
        self._steps[stepped] += 1
        episodes = [self.episode_so_far(i if rows is None else int(rows[i]), info_of(i)) for i in ended]
        for episode in episodes:
            self._scores[episode.env] = self._steps[episode.env] = 0
            self._may_be_partial[episode.env] = False
        return episodes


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
