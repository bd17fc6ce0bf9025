"""Builds Atari envs with the standard preprocessing, natively vectorised where the config allows it."""

import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from hpcrl.config import EnvConfig
from hpcrl.config.arguments import restored
from hpcrl.core.errors import InputError, require
from hpcrl.envs.base import Envs, Step
from hpcrl.envs.info import step_numbers
from hpcrl.spaces.spec import Arrays, Spec

_INFO = ("lives", "frame_number", "episode_frame_number")
_OWN = ("episodic_life", "reward_clipping", "fire_on_life_loss")  # the options that this module applies
_PREPROCESSING = dict(
    frameskip=4, noop_max=30, img_height=84, img_width=84, grayscale=True, stack_num=4, use_fire_reset=True
)


def _vector_class(config: EnvConfig) -> Any:
    return require("ale_py.vector_env", "atari", config.label).AtariVectorEnv


def _registered(config: EnvConfig) -> dict[str, Any]:
    _vector_class(config)  # importing ale-py registers its ids
    return gymnasium.spec(config.label.removeprefix("ale_py:")).kwargs


def _given(config: EnvConfig) -> dict[str, Any]:
    return restored(config.kwargs, "env.kwargs")


def _options(config: EnvConfig) -> dict[str, Any]:
    unknown = [key for key in config.log_info + config.log_episode if key not in _INFO]
    if unknown and not config.wrappers + config.train_wrappers:
        raise InputError(f"The info of Atari has no {unknown[0]!r} to log. It has {', '.join(_INFO)}.")
    if refused := {"batch_size", "life_loss_info"} & config.kwargs.keys():
        raise InputError(f"env.kwargs.{refused.pop()} cannot be set for Atari. Use env.factory for that.")
    given = {key: value for key, value in _given(config).items() if key not in _OWN}
    return {"repeat_action_probability": _registered(config)["repeat_action_probability"], **given}


def clips_rewards(config: EnvConfig) -> bool:
    """Returns whether training learns from the sign of each reward."""
    return bool(_given(config).get("reward_clipping", True))


def _lives_end(config: EnvConfig) -> bool:
    """The protocol of the v5 ids (Machado et al., 2018) gives the learner no signal of a lost life."""
    return bool(_given(config).get("episodic_life", not config.label.endswith("-v5")))


def _fire_steps(config: EnvConfig) -> tuple[int, int]:
    """Returns how many of a policy's actions FIRE replaces at a game's start, and after a lost life.

    In games such as Breakout nothing happens until FIRE is pressed, which a policy may never do. Sticky
    actions swallow the reset's press of one frame in 1 game of 4, and a press of two steps in 1 of 65,536.
    """
    wanted = _given(config).get("fire_on_life_loss", _given(config).get("use_fire_reset", True))
    if not wanted or _given(config).get("continuous"):
        return 0, 0
    if not _options(config)["repeat_action_probability"]:
        return 0, 1
    return 2 if _given(config).get("use_fire_reset", True) else 0, 2


def is_native(config: EnvConfig) -> bool:
    """Returns whether ale-py's vector env can do all that the config asks for."""
    known = inspect.signature(_vector_class(config)).parameters.keys() - {"grayscale"}
    needs_each = config.wrappers or config.train_wrappers or config.max_episode_steps or config.log_episode
    return not needs_each and config.kwargs.keys() <= {*known, *_OWN}


def make_single(config: EnvConfig, *, rendering: bool) -> gymnasium.Env:
    """Returns one game with the same preprocessing as `AtariEnvs`, from Gymnasium's wrappers."""
    options: dict[str, Any] = _options(config) | ({"render_mode": "rgb_array"} if rendering else {})
    steps: dict[str, Any] = {key: options.pop(key, default) for key, default in _PREPROCESSING.items()}
    options.pop("num_threads", None)
    known = inspect.signature(require("ale_py.env", "atari", config.label).AtariEnv).parameters
    if unknown := options.keys() - known.keys():
        raise InputError(
            f"env.kwargs.{unknown.pop()} is unknown to this Atari env, which takes: "
            f"{', '.join(dict.fromkeys([*_PREPROCESSING, *_OWN, *known]))}."
        )
    name, is_ram = config.label.removeprefix("ale_py:"), options.get("obs_type") == "ram"
    env = gymnasium.make(
        name, disable_env_checker=True, frameskip=steps["frameskip"] if is_ram else 1, **options
    )
    meanings = env.get_wrapper_attr("get_action_meanings")()
    if steps["use_fire_reset"] and "FIRE" in meanings:
        env = _FireAtReset(env)  # beneath the frame skip, as ale-py holds the button for one frame
    if not is_ram:
        require("cv2", "atari", "Atari with wrappers or further options")
        size = steps["img_width"], steps["img_height"]
        env = AtariPreprocessing(
            env, steps["noop_max"], steps["frameskip"], size, grayscale_obs=steps["grayscale"]
        )
    if "FIRE" in meanings and any(_fire_steps(config)):
        env = _FireAfterLife(env, meanings.index("FIRE"), _fire_steps(config))
    env = FrameStackObservation(env, steps["stack_num"], padding_type="zero")
    env.metadata = env.metadata | {"render_fps": 60 / steps["frameskip"]}
    return env


def stack_of(config: EnvConfig) -> int:
    """Returns `Spec.stack` for the env. It is 1 with wrappers, which may change the frames in any way."""
    return 1 if config.wrappers or config.train_wrappers else _options(config).get("stack_num", 4)


class _FireAtReset(gymnasium.Wrapper):
    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**options)
        observation, *_, info = self.env.step(self.get_wrapper_attr("get_action_meanings")().index("FIRE"))
        return observation, info


class _FireAfterLife(gymnasium.Wrapper):
    """Replaces the first actions of a life with FIRE."""

    def __init__(self, env: gymnasium.Env, fire: int, steps: tuple[int, int]) -> None:
        super().__init__(env)
        self._fire, (self._at_start, self._after_life) = fire, steps

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._lives, self._firing = info["lives"], self._at_start
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(self._fire if self._firing > 0 else action)
        lives = result[-1]["lives"]
        self._lives, self._firing = lives, self._after_life if lives < self._lives else self._firing - 1
        return result


class ForTraining(gymnasium.Wrapper):
    """Clips one game's rewards and ends its episodes at lost lives, unless env.kwargs turns that off."""

    def __init__(self, env: gymnasium.Env, config: EnvConfig) -> None:
        super().__init__(env)
        self._clip = clips_rewards(config)
        self._lives_end = _lives_end(config)
        self._paused: tuple[Any, dict[str, Any]] | None = None  # where the game stands after a lost life

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        start = self._paused if self._paused and seed is None else self.env.reset(seed=seed, options=options)
        self._paused, self._lives = None, start[1]["lives"]
        return start

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._lives_end and info["lives"] < self._lives and not (terminated or truncated):
            self._paused, terminated = (observation, info), True
        self._lives = info["lives"]
        return observation, np.sign(float(reward)) if self._clip else reward, terminated, truncated, info


class AtariEnvs(Envs):
    """Atari envs in ale-py's native vector env.

    By default frames are grey and 84x84, with a frame skip of 4 and a stack of 4, and a game starts with up
    to 30 no-ops and FIRE. In training, rewards are clipped and a lost life may end the episode. This class
    does both in place of ale-py, so that episodes are still scored as whole, unclipped games.
    """

    def __init__(
        self, config: EnvConfig, count: int, *, training: bool, threads: int, rendering: bool
    ) -> None:
        super().__init__(count, config)
        AtariVectorEnv, game, options = _vector_class(config), _registered(config)["game"], _options(config)
        self._clip = clips_rewards(config) and training
        self._lives_end = _lives_end(config) and training
        self._env = AtariVectorEnv(
            game,
            count,
            **{"num_threads": min(threads, count), **options},
            autoreset_mode="SameStep",
            reward_clipping=False,
        )
        self.steps_per_second = 60 / int(options.get("frameskip", 4))
        self._twin = None
        if rendering:  # ale-py's vector env cannot render, so a second env plays the same game in colour
            screen: dict[str, Any] = {
                "grayscale": False,
                "img_height": 210,
                "img_width": 160,
                "stack_num": 1,
                "num_threads": 1,
            }
            self._twin = AtariVectorEnv(game, 1, **options | screen, autoreset_mode="SameStep")
        space = self._env.single_observation_space
        self.spec = Spec.of(space, self._env.single_action_space, stack=options.get("stack_num", 4))
        self._lives = np.zeros(count, np.int32)
        self._firing = np.zeros(count, np.int64)  # the steps for which FIRE is still to be pressed
        self._at_start, self._after_life = _fire_steps(config)
        meanings = [action.name for action in self._env.ale.get_action_set()]
        self._fire = meanings.index("FIRE") if self._after_life and "FIRE" in meanings else None

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start_scores()
        frames, info = self._env.reset(seed=np.array(seeds))
        self._lives, self._firing = info["lives"], np.full(self.count, self._at_start)
        if self._twin:
            self._screen = self._twin.reset(seed=np.array(seeds[:1]))[0]
        return {"observation": np.asarray(frames)}

    def step(self, actions: np.ndarray, rows: np.ndarray | None = None) -> Step:
        if self._fire is not None:
            actions = np.where(self._firing > 0, self._fire, actions)
        frames, reward, terminated, truncated, info = self._env.step(self.spec.actions.for_env(actions))
        if self._twin:
            self._screen = self._twin.step(actions[:1])[0]
        reward, over = reward[:, None], terminated | truncated
        episodes = self._score(reward, over.nonzero()[0].tolist(), lambda _: {})
        # Where a game is over, `info` describes the next one.
        keys, playing = self._config.log_info, np.flatnonzero(~over)
        logged = step_numbers([{key: info[key][i] for key in _INFO} for i in playing], keys) if keys else ()
        self._lives, has_lost = info["lives"], ~over & (info["lives"] < self._lives)
        self._firing -= 1
        self._firing[over], self._firing[has_lost] = self._at_start, self._after_life
        if self._lives_end:
            terminated = terminated | has_lost
        ended = terminated | truncated
        last = frames[ended]  # after a lost life the game goes on, from its last observation
        if over.any():
            last[over[ended]] = info["final_obs"][over]
        seen, final = {"observation": frames}, {"observation": last}
        learned = np.sign(reward) if self._clip else reward
        return Step(seen, learned, terminated, truncated, final, episodes, logged, None, reward)

    def render(self) -> np.ndarray:
        return self._screen[0, 0]

    def close(self) -> None:
        self._env.close()
