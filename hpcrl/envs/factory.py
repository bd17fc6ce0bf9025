"""Builds envs from the config's `env` section."""

import contextlib
import difflib
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from hpcrl.config import EnvConfig
from hpcrl.config.loading import CONFIG_MODULE
from hpcrl.config.references import resolve
from hpcrl.config.schema import is_atari
from hpcrl.core.errors import InputError
from hpcrl.envs import legacy
from hpcrl.envs.atari import AtariEnvs
from hpcrl.envs.base import Envs
from hpcrl.envs.gymnasium_vector import GymnasiumVectorEnvs
from hpcrl.envs.sync_vector import SyncVectorEnvs
from hpcrl.envs.workers import EnvWorkers


class IsAGame(InputError):
    """The error for a game of several players that is used where a single-agent env is needed."""

    def __init__(self, label: str) -> None:
        super().__init__(
            f"{label} is a game of several players. Add a league section, such as league=dict()."
        )


def make_envs(
    config: EnvConfig,
    count: int,
    *,
    training: bool = True,
    threads: int = 1,
    workers: int = 0,
    rendering: bool = False,
) -> Envs:
    """Returns a vector env of `count` envs, in `workers` subprocesses if that is not 0.

    If the user's factory returns a vector env, that env's own count applies.
    """
    if config.label.startswith(("OpenSpiel/", "PettingZoo/")):
        raise IsAGame(config.label)
    if workers:
        return EnvWorkers(lambda share: make_envs(config, share, training=training), count, workers)
    if config.id and is_atari(config.id):
        with _explaining_errors(config):
            return AtariEnvs(
                config.id, count, config.kwargs, training=training, threads=threads, rendering=rendering
            )
    first = make_one(config, count)
    if isinstance(first, VectorEnv):
        return GymnasiumVectorEnvs(first, config.log_info)
    if not isinstance(first, gymnasium.Env) and (
        hasattr(first, "possible_agents") or hasattr(first, "seats") or hasattr(first, "num_players")
    ):
        raise IsAGame(config.label)
    if not isinstance(first, gymnasium.Env):
        raise InputError(
            f"env.factory {config.factory} returned {first!r:.60}; it must return a gymnasium.Env, a "
            "Gymnasium vector env, or an env of the old gym package."
        )
    if rendering:  # set here, and not passed, as a factory need not take it
        first.unwrapped.render_mode = "rgb_array"
    return SyncVectorEnvs([first, *(make_one(config) for _ in range(count - 1))], config.log_info)


def make_one(config: EnvConfig, num_envs: int = 1) -> Any:
    """Returns whatever `env.id` or `env.factory` builds. A factory that accepts `num_envs` is given it."""
    kwargs: dict = config.model_dump()["kwargs"]  # a copy, which the env may change
    with _explaining_errors(config):
        if config.id:
            return _by_id(config.id, kwargs)
        factory = resolve(config.label, "env.factory")
        with contextlib.suppress(ValueError, TypeError):  # it has no signature
            if "num_envs" in inspect.signature(factory).parameters:
                kwargs.setdefault("num_envs", num_envs)
        env = factory(**kwargs)
    return legacy.modernized(env) if legacy.is_old(env) else env


def _by_id(env_id: str, kwargs: dict[str, Any]) -> Any:
    module, _, name = env_id.rpartition(":")
    if module:
        resolve(f"{module}:__name__", "env.id")
    elif name not in gymnasium.registry and importlib.util.find_spec(CONFIG_MODULE):
        importlib.import_module(CONFIG_MODULE)  # which may register it, or import what does
    if legacy.knows(name) and (module == "gym" or name not in gymnasium.registry):
        return legacy.make(name, kwargs)
    with warnings.catch_warnings():  # or each of hundreds of envs would warn about the chosen version
        warnings.filterwarnings("ignore", ".*is out of date")
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})


@contextlib.contextmanager
def _explaining_errors(config: EnvConfig) -> Iterator[None]:
    """Turns Gymnasium's errors about a missing package or an unknown id into InputErrors with advice."""
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"env {config.label} needs a package: {error}") from None
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        nearest = difflib.get_close_matches(config.label, gymnasium.registry, n=1, cutoff=0.8)
        hint = f"Did you mean {nearest[0]}?" if nearest else "If a module registers it, write module:Id."
        raise InputError(
            f"env.id {config.id!r} is unknown. {str(error).partition(' Did')[0]} {hint}"
        ) from None
