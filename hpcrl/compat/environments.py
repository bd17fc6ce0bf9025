"""This module holds the translation of DI-engine's env types, and the wrappers that some of them need."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from hpcrl.compat.keys import Keys
from hpcrl.config import EnvConfig
from hpcrl.config.arguments import stored
from hpcrl.core.errors import InputError
from hpcrl.envs.factory import make_one

_FIXED_IDS = {
    "cartpole": "CartPole-v0",  # DI-engine's stop_value of 195 assumes v0's limit of 200 steps
    "pendulum": "Pendulum-v1",
    "bipedalwalker": "BipedalWalker-v3",
    "acrobot": "Acrobot-v1",
    "mountain_car": "MountainCar-v0",
}
_TYPES = (
    *_FIXED_IDS,
    "lunarlander",
    "frozen_lake",
    "atari",
    "mujoco",
    "d4rl",
    "gfootball",
    "bitflip",
    "taxi",
    "carracing",
)
_NEVER_TERMINATE = ("Pendulum-v1", "HalfCheetah-v4", "Swimmer-v4")
_D4RL_IDS = {"halfcheetah": "HalfCheetah-v4", "hopper": "Hopper-v4", "walker2d": "Walker2d-v4"}
_TAXI = "Taxi-v4"
_PENDULUM_ACTIONS = 11
_REWARD_FLOOR = -10.0


def env_section(keys: Keys, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], list[float] | None]:
    """Returns the native `env` section, and the `algo.reward_weights` that the env needs or else None."""
    kind, modules = keys.use("create.env.type", ""), keys.peek("create.env.import_names") or []
    own_modules = [name for name in modules if not str(name).startswith(("ding.", "dizoo."))]
    if kind not in _TYPES or own_modules:
        if overrides.get("env.id") or overrides.get("env.factory"):
            keys.ignore("env.env_id", "the env is given with --set")
            return {}, None
        env_id = keys.peek("env.env_id") or keys.peek("env.env_name") or "MyEnv-v0"
        module = own_modules[0] if own_modules else "my_module"
        raise InputError(
            f"DI-engine's env type {kind!r}{f' from {module}' * bool(own_modules)} is not supported. "
            f"These of DI-engine's own are: {', '.join(_TYPES)}. For a Gym or Gymnasium env, add one of "
            f"these to the command, with the module that registers or builds it:\n"
            f"  --set {shlex.quote(f'env.id={module}:{env_id}')}\n"
            f"  --set {shlex.quote(f'env.factory={module}:make_env')}"
        )
    if kind == "gfootball":
        scenario = keys.use("env.env_name", "11_vs_11_easy_stochastic", "seen as the minimap")
        return {"factory": "hpcrl.games.football:make", "kwargs": {"scenario": scenario}}, None
    if kind == "bitflip":
        return {
            "factory": "hpcrl.games.bit_flipping:BitFlipping",
            "kwargs": {"bits": keys.count("env.n_bits", None)},
        }, None
    if kind == "taxi":
        keys.use("env.env_id", note=f"as {_TAXI}")
        return {
            "factory": f"{__name__}:make_taxi",
            "max_episode_steps": keys.count("env.max_episode_steps", 200),
        }, None
    env_id, kwargs = _gymnasium_id(kind, keys)
    keys.only("env.act_scale", True, "actions are always scaled to the env's bounds")
    keys.only("env.action_clip", True, "actions are always clipped to the env's bounds")
    keys.only("env.delay_reward_step", 0, "rewards are not delayed")
    for key in "env.norm_obs.use_norm", "env.norm_reward.use_norm":
        keys.only(key, False, "the env is not normalised; see algo.normalize_observations")
    changes = {
        "actions": _PENDULUM_ACTIONS if kind == "pendulum" and not keys.use("env.continuous", True) else None,
        "reward_floor": _REWARD_FLOOR
        if kind == "bipedalwalker" and keys.use("env.rew_clip", False)
        else None,
        "ignore_done": keys.use("policy.learn.ignore_done", False) and env_id not in _NEVER_TERMINATE,
    }
    if kind == "atari" and changes["ignore_done"]:
        keys.only("policy.learn.ignore_done", False, "on Atari a lost life stops the bootstrap")
    elif given := {name: value for name, value in changes.items() if value}:
        section = {"factory": f"{__name__}:make", "kwargs": {"env_id": env_id, **given, **kwargs}}
        if "reward_floor" in given:  # the second channel is the clipped reward
            return section | {"return_weights": "first"}, [0.0, 1.0]
        return section, None
    return {"id": env_id, "kwargs": kwargs}, None


def _gymnasium_id(kind: str, keys: Keys) -> tuple[str, dict[str, Any]]:
    """Returns the Gymnasium id and the keyword arguments for the DI-engine env type `kind`."""
    if kind in _FIXED_IDS:
        keys.ignore("env.env_id", f"this type is always {_FIXED_IDS[kind]}")
        return _FIXED_IDS[kind], {}
    if not (given := keys.peek("env.env_id")) or not isinstance(given, str):
        raise InputError(f"env.env_id is {given!r}, but the env type {kind} needs an id.")
    kwargs: dict[str, Any] = {}
    if kind == "atari" and (stack := keys.count("env.frame_stack", 4)) != 4:
        kwargs = {"stack_num": stack}
    if kind == "atari" and given.endswith("-v5") and "r2d2" not in keys.peek("create.policy.type"):
        kwargs["episodic_life"] = True  # as for every id in DI-engine
    if kind == "frozen_lake":
        kwargs = {
            key: keys.use(f"env.{key}") for key in ("desc", "map_name", "is_slippery") if f"env.{key}" in keys
        }
    if kind == "carracing":
        kwargs = {"continuous": bool(keys.use("env.continuous", False))}
    if kind == "d4rl" and given.partition("-")[0] not in _D4RL_IDS:
        raise InputError(
            f"Of the env type d4rl, {given} is not supported. These are: {', '.join(_D4RL_IDS)}."
        )
    # The nearest versions that Gymnasium can still run. Ant lost its contact forces in v4.
    env_id = {
        "lunarlander": given.replace("-v2", "-v3"),
        "carracing": given.replace("-v2", "-v3"),
        "d4rl": _D4RL_IDS.get(given.partition("-")[0], given),
        "mujoco": given.replace("-v3", "-v4").replace("-v2", "-v4"),
    }.get(kind, given)
    if env_id == "Ant-v4" != given:
        kwargs = {"use_contact_forces": True}
    keys.use("env.env_id", note="" if env_id == given else f"as {env_id}, so scores may shift")
    return env_id, kwargs


class _Altered(gymnasium.Wrapper):
    """This wrapper can add a reward channel that is clipped from below, and report ends as truncations."""

    def __init__(self, env: gymnasium.Env, reward_floor: float | None, ignore_done: bool) -> None:
        super().__init__(env)
        self._floor, self._ignore_done = reward_floor, ignore_done
        if reward_floor is not None:  # the first channel is scored, and the second is learned from
            vars(env.unwrapped)["reward_space"] = spaces.Box(-np.inf, np.inf, (2,))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        rewards = reward if self._floor is None else [reward, max(float(reward), self._floor)]
        if self._ignore_done:
            terminated, truncated = False, terminated or truncated
        return observation, rewards, terminated, truncated, info


def make(
    env_id: str,
    actions: int | None = None,
    reward_floor: float | None = None,
    ignore_done: bool = False,
    **kwargs: Any,
) -> gymnasium.Env:
    """Makes a Gymnasium env with DI-engine's changes. Translated configs name this function as a factory.

    `actions` is the number of evenly spaced discrete actions that replace a Box. `reward_floor` is the lowest
    reward that is learned from. `ignore_done` makes the learner bootstrap at every episode's end.
    """
    env: Any = make_one(EnvConfig(id=env_id, kwargs=stored(kwargs, "env.kwargs")))
    if actions:
        levels = np.linspace(env.action_space.low, env.action_space.high, actions)
        pick: Callable[[Any], Any] = levels.__getitem__
        env = gymnasium.wrappers.TransformAction(env, pick, spaces.Discrete(actions))
    return _Altered(env, reward_floor, ignore_done)


def make_taxi(**kwargs: Any) -> gymnasium.Env:
    """Makes Taxi as DI-engine shows it: the taxi's square, the passenger's place and the destination."""
    env: Any = gymnasium.make(_TAXI, max_episode_steps=-1, **kwargs)

    def parts(state: int) -> tuple[int, ...]:
        row, column, *places = env.unwrapped.decode(state)
        return 5 * row + column, *places

    space = spaces.Tuple([spaces.Discrete(count) for count in (25, 5, 4)])
    return gymnasium.wrappers.TransformObservation(env, parts, space)
