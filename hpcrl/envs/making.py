"""Builds envs from their config."""

import difflib
import importlib
import importlib.util
import pkgutil

import gymnasium

from hpcrl.config import EnvConfig
from hpcrl.config.loading import CONFIG_MODULE
from hpcrl.config.schema import is_atari
from hpcrl.envs.atari import AtariEnvs
from hpcrl.envs.vector import EnvList, Envs
from hpcrl.errors import InputError


def make_envs(
    config: EnvConfig, count: int, *, training: bool = True, threads: int = 1, rendering: bool = False
) -> Envs:
    try:
        if config.id and is_atari(config.id):
            return AtariEnvs(
                config.id, count, config.kwargs, training=training, threads=threads, rendering=rendering
            )
        envs = [_make_one(config) for _ in range(count)]
        if rendering:  # set here, and not passed, as a factory need not take it
            envs[0].unwrapped.render_mode = "rgb_array"
        return EnvList(envs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"env {config.label} needs a package: {error}") from None
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        nearest = difflib.get_close_matches(config.label, gymnasium.registry, n=1, cutoff=0.8)
        hint = f"Did you mean {nearest[0]}?" if nearest else "If a module registers it, write module:Id."
        raise InputError(
            f"env.id {config.id!r} is unknown. {str(error).partition(' Did')[0]} {hint}"
        ) from None


def _make_one(config: EnvConfig) -> gymnasium.Env:
    kwargs: dict = config.model_dump()["kwargs"]  # a copy, which the env may change
    if config.id:
        unknown = config.id not in gymnasium.registry and ":" not in config.id
        if unknown and importlib.util.find_spec(CONFIG_MODULE):
            importlib.import_module(CONFIG_MODULE)  # which may register it, or import what does
        return gymnasium.make(config.id, **{"disable_env_checker": True, **kwargs})
    module = config.label.partition(":")[0]
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"env.factory: there is no module {module}. Put it beside the config, or install it."
        ) from None
    try:
        factory = pkgutil.resolve_name(config.label)
    except AttributeError as error:
        raise InputError(f"env.factory: {error}. Correct the name after the colon.") from None
    env = factory(**kwargs)
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            f"env.factory {config.factory} returned {env!r:.60}; it must return a gymnasium.Env."
        )
    return env
