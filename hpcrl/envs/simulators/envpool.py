"""Adapts EnvPool's envs, whether env.id="EnvPool/Pendulum-v1" names them or a user's factory makes them."""

import difflib
import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from hpcrl.core.errors import InputError, require
from hpcrl.core.seeds import env_seeds
from hpcrl.envs.wrappers import layers

_AIDS = ("episodic_life", "reward_clip")  # Atari's settings that only aid learning
_MAKE_OPTIONS = ("from_pixels", "render_camera_id", "render_height", "render_width")


class Pool(VectorEnv):
    """An EnvPool that obeys `reset(seed=...)`. EnvPool itself takes a seed only when it is made."""

    def __init__(self, pool: Any, seed: int, *, threads: int, training: bool) -> None:
        config = pool.config
        if pool.is_async or config["max_num_players"] > 1:
            raise InputError(
                "hpcrl steps all envs of an EnvPool together, each with one player. Leave out batch_size, "
                "and choose a task for one player."
            )
        self._pool, self._first_seed = pool, seed
        threads = config["num_threads"] or min(threads, len(pool))
        self._changes: dict[str, Any] = {"env_seed": [], "num_threads": threads}
        self._changes |= {name: False for name in _AIDS if name in config and not training}
        self.max_episode_steps = config["max_episode_steps"]  # a new value holds from the next seeded reset
        self.num_envs, self.render_mode = len(pool), pool.render_mode
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        with warnings.catch_warnings():  # EnvPool gives the bounds of its float32 spaces as float64
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.single_observation_space = pool.observation_space
            self.single_action_space = pool.action_space
        self.observation_space = batch_space(self.single_observation_space, len(pool))
        self.action_space = batch_space(self.single_action_space, len(pool))
        self._aids: list[str] | None = None  # those in use, from the first reset on

    def __getattr__(self, name: str) -> Any:
        """Gives users' wrappers the rest of EnvPool's interface."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._pool, name)

    def reset(self, *arguments: Any, seed: int | None = None, **options: Any) -> Any:
        if seed is not None and "Gfootball" not in type(self._pool).__name__:
            self._start_from(seed)
        elif self._aids is None:  # a wrapper holds seeds back, or it is football, whose pools leak memory
            self._start_from(self._first_seed)
        return self._pool.reset(*arguments, **options)

    def _start_from(self, seed: int) -> None:
        """Makes the pool anew, unless it is unused and already has this seed and these settings."""
        kind, spec = type(self._pool), self._pool.spec
        # The options for rendering and the spaces are outside the config.
        kept = {name: one for name, one in vars(self._pool).items() if name.startswith(("_render_", "_gym_"))}
        # Env i gets seed + i, which must fit in 31 bits.
        own = {"seed": seed % (2**31 - self.num_envs), "max_episode_steps": self.max_episode_steps}
        config = spec.config._replace(**self._changes | own)
        if self._aids is not None or config != spec.config:
            self._pool.close()
            del self._pool  # so that two are never in memory
            self._pool = kind(type(spec)(config))
            vars(self._pool).update(kept)
        self._aids = [name for name in _AIDS if getattr(config, name, False)]

    def step(self, *arguments: Any, **options: Any) -> Any:
        self._latest = self._pool.step(*arguments, **options)
        return self._latest

    def as_played(self, reward: np.ndarray | None, ended: list[int]) -> tuple[np.ndarray | None, list[int]]:
        """Returns the latest step's rewards and ended envs, with Atari's clipping and lost lives undone."""
        if not self._aids:
            return reward, ended
        *_, truncated, info = self._latest
        return info["reward"][:, None], [env for env in ended if info["terminated"][env] or truncated[env]]

    def render(self, *arguments: Any, **options: Any) -> Any:
        return self._pool.render(*arguments, **options) if self.render_mode else None

    def close_extras(self, **options: Any) -> None:
        self._pool.close()


def adopted(env: Any, rng: np.random.Generator, *, threads: int, training: bool) -> Any:
    """Returns the env, in which a `Pool` takes the place of an EnvPool, also beneath wrappers."""
    *wrappers, bare = layers(env)
    if not any(kind.__name__ == "GymnasiumEnvPoolMixin" for kind in type(bare).__mro__):
        return env
    pool = Pool(bare, env_seeds(rng, 1)[0], threads=threads, training=training)
    if not wrappers:
        return pool
    wrappers[-1].env = pool
    return env


def make(task: str, *, num_envs: int, seed: int, render_mode: str | None = None, **kwargs: Any) -> Any:
    envpool = require("envpool", "envpool", f"EnvPool/{task}")
    if task not in (tasks := envpool.list_all_envs()):
        nearest = difflib.get_close_matches(task, tasks, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "envpool.list_all_envs() names those it has."
        raise InputError(f"EnvPool has no task {task!r}. {hint}")
    known = {*envpool.make_spec(task).config._fields, *_MAKE_OPTIONS}
    if unknown := sorted(kwargs.keys() - known):
        raise InputError(
            f"env.kwargs: EnvPool/{task} has no setting {unknown[0]!r}. It has: {', '.join(sorted(known))}."
        )
    return envpool.make(task, "gymnasium", num_envs=num_envs, seed=seed, render_mode=render_mode, **kwargs)
