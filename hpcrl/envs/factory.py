"""Builds envs from the config's `env` section."""

import contextlib
import difflib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import SyncVectorEnv, VectorEnv

from hpcrl.config import EnvConfig
from hpcrl.config.arguments import restored
from hpcrl.config.env import is_atari
from hpcrl.config.references import resolve
from hpcrl.config.simulators import SUITES, suite_of
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import env_seeds, stream
from hpcrl.envs import atari, legacy
from hpcrl.envs.base import Envs
from hpcrl.envs.gymnasium_vector import GymnasiumVectorEnvs
from hpcrl.envs.joined import JoinedEnvs
from hpcrl.envs.scoring import scored_layer
from hpcrl.envs.simulators import envpool
from hpcrl.envs.sync_vector import SyncVectorEnvs
from hpcrl.envs.workers import EnvWorkers
from hpcrl.envs.wrappers import layers, outermost, wrapped

_TENSOR_INTERFACE = ("num_envs", "device", "single_observation_space", "single_action_space")
_made_alone: set[str] = set()  # the labels of the envs of env.allows_one_env that this process has made


class IsAGame(InputError):
    """The error for a game of several players that is used where a single-agent env is needed."""

    def __init__(self, label: str) -> None:
        super().__init__(
            f"{label} is a game of several players. If they compete, add a league section, such as "
            'league=dict(). If they cooperate, use algo.name="mappo" or "qmix".'
        )


def make_envs(
    config: EnvConfig,
    count: int,
    *,
    first_index: int = 0,
    seed: int = 0,
    training: bool = True,
    threads: int = 1,
    workers: int = 0,
    unit: int | None = None,
    rendering: bool = False,
    device: str | None = None,
) -> Envs:
    """Returns a vector env of `count` envs, in `workers` subprocesses if that is not 0.

    The envs' `env_index` counts up from `first_index`. `unit` says how few envs the caller wants to step at a
    time. If the user's factory returns a vector env, that env's own count and unit apply. With a
    `device`, the env must be a tensor env, and is made there.
    """
    if config.label.startswith(("OpenSpiel/", "PettingZoo/")):
        raise IsAGame(config.label)
    if workers:

        def share(size: int, before: int) -> Envs:
            return make_envs(config, size, first_index=first_index + before, seed=seed, training=training)

        return EnvWorkers(share, count, workers, config)
    with _explaining_errors(config):
        if is_atari(config.id) and atari.is_native(config) and not device:
            parts = [
                atari.AtariEnvs(
                    config, unit or count, training=training, threads=threads, rendering=rendering
                )
                for _ in range(count // (unit or count))
            ]
            return JoinedEnvs(parts, config) if parts[1:] else parts[0]
    bare = make_one(config, count, first_index, seed=seed, rendering=rendering, device=device)
    if _is_game(bare):
        with contextlib.suppress(AttributeError):
            bare.close()  # it may hold a port, which the game that is made next needs
        raise IsAGame(config.label)
    bare = envpool.adopted(bare, stream(seed, "env", first_index), threads=threads, training=training)
    if device or not (missing_for_tensors(bare) or isinstance(bare, VectorEnv)):
        return _tensor_envs(bare, config, device or "cpu", training=training)
    first, scored = _wrapped(bare, config, training=training)
    if isinstance(first, VectorEnv):
        return GymnasiumVectorEnvs(first, scored, config)
    others = [
        _wrapped(make_one(config, 1, first_index + i, seed=seed), config, training=training)
        for i in range(1, count)
    ]
    envs, levels = zip((first, scored), *others, strict=True)
    return SyncVectorEnvs(envs, levels, config, atari.stack_of(config) if is_atari(config.id) else 1)


def _is_game(env: Any) -> bool:
    if not missing_for_tensors(env):
        return isinstance(outermost(env, "seats"), list | tuple)
    has_seats = any(hasattr(env, name) for name in ("possible_agents", "seats", "num_players"))
    return has_seats and not isinstance(env, gymnasium.Env | VectorEnv)


def missing_for_tensors(env: Any) -> list[str]:
    """Returns the attributes of a tensor env that the env and its wrappers lack."""
    return [name for name in _TENSOR_INTERFACE if outermost(env, name) is None]


def _tensor_envs(env: Any, config: EnvConfig, device: str, *, training: bool) -> Envs:
    if missing := missing_for_tensors(env):
        raise InputError(
            f"learner.envs needs a tensor env, but that of {config.label} has no {', '.join(missing)}. "
            "Add that to it or, if it does not step a batch of tensors, leave out learner.envs."
        )
    if config.max_episode_steps or config.train_wrappers:
        key = "max_episode_steps" if config.max_episode_steps else "train_wrappers"
        raise InputError(
            f"env.{key} does not apply to a tensor env, which ends and scores its episodes itself. Give the "
            "env that setting through env.kwargs."
        )
    from hpcrl.envs.state import EnvState  # both import torch
    from hpcrl.envs.tensor import TensorEnvs

    parts = wrapped_parts(env, config)
    envs = TensorEnvs(parts[-1], config, device)
    envs.parts = parts
    if not training:
        EnvState(envs).restore_at_resets()
    return envs


def wrapped_parts(env: Any, config: EnvConfig) -> list[Any]:
    """Returns a tensor env or game and then each of its wrappers, even those that hide what they wrap."""
    made = [env]
    for wrapper in config.wrappers:
        made.append(wrapped(made[-1], [wrapper], "env.wrappers"))
    return list({id(layer): layer for outer in made for layer in layers(outer)[::-1]}.values())


def _wrapped(env: Any, config: EnvConfig, *, training: bool) -> tuple[Any, Any]:
    """Returns an env or a vector env in all its wrappers, and the level whose rewards are reported."""
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise InputError(
            f"env.factory {config.factory} returned {env!r:.60}; it must return a gymnasium.Env, a "
            "Gymnasium vector env, an env of the old gym package, or a tensor env with "
            f"{', '.join(_TENSOR_INTERFACE)}."
        )
    env = wrapped(env, config.wrappers, "env.wrappers")
    # A vector env's adapter counts the steps itself.
    if config.max_episode_steps and isinstance(env, gymnasium.Env):
        env = gymnasium.wrappers.TimeLimit(env, config.max_episode_steps)
    scored = scored_layer(env)
    if training:
        env = atari.ForTraining(env, config) if is_atari(config.id) else env
        env = wrapped(env, config.train_wrappers, "env.train_wrappers")
    return env, scored


def make_one(
    config: EnvConfig,
    num_envs: int = 1,
    env_index: int = 0,
    *,
    seed: int = 0,
    rendering: bool = False,
    device: str | None = None,
) -> Any:
    """Returns whatever `env.id` or `env.factory` builds, without the config's wrappers."""
    if config.is_alone:
        if _made_alone:
            raise InputError(
                f"{config.label} allows one env in a process, and this one has made {min(_made_alone)} "
                "already. Start a new Python process, or train without `serial`."
            )
        _made_alone.add(config.label)
    with _explaining_errors(config):
        if is_atari(config.id):
            return atari.make_single(config, rendering=rendering)
        build: Callable[..., Any]
        own: Any
        if suite := suite_of(config.id):
            adapter = importlib.import_module(f"hpcrl.envs.simulators.{suite.adapter}")
            build = own = functools.partial(adapter.make, config.label.partition("/")[2])
        elif config.id:
            build, own = _by_id(config.id, has_own_limit=bool(config.max_episode_steps))
        else:
            build = own = resolve(config.label, "env.factory")
        offered: dict[str, Any] = {"env_index": env_index}
        if device or suite or not config.id:
            offered |= {"num_envs": num_envs, "device": device or "cpu"}
            if suite or config.gets_seed:
                [offered["seed"]] = env_seeds(stream(seed, "env", env_index), 1)
        kwargs = {name: offered[name] for name in offered.keys() & _parameters(own)}
        kwargs |= restored(config.kwargs, "env.kwargs")
        try:
            env = for_rendering(build, kwargs) if rendering else build(**kwargs)
        except TypeError as error:
            unknown = [key for key in config.kwargs if f"unexpected keyword argument {key!r}" in str(error)]
            if not unknown:
                raise
            raise InputError(
                f"env.kwargs: {config.label} got an unexpected keyword argument {unknown[0]!r}. "
                f"Its parameters are: {', '.join(sorted(_parameters(own))) or 'none'}."
            ) from None
    return legacy.modernized(env) if legacy.is_old(env) else env


def _parameters(function: Any) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except (ValueError, TypeError):  # it has no signature
        return set()


def for_rendering(build: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Builds an env with render_mode="rgb_array". If `build` takes no such argument, it is set afterwards."""
    try:
        env = build(**kwargs | {"render_mode": "rgb_array"})
    except TypeError as error:
        if "render_mode" not in str(error):
            raise
        env = build(**kwargs)
    bare = getattr(env, "unwrapped", env)
    for one in [one.unwrapped for one in bare.envs] if isinstance(bare, SyncVectorEnv) else [bare]:
        with contextlib.suppress(AttributeError):
            one.render_mode = "rgb_array"
    return env


def _by_id(env_id: str, *, has_own_limit: bool) -> tuple[Callable[..., Any], Any]:
    """Returns the function that builds a registered env, and the entry point that it calls."""
    module, _, name = env_id.rpartition(":")
    if module:
        resolve(f"{module}:__name__", "env.id")
    limit = {"max_episode_steps": -1} if has_own_limit else {}  # -1 leaves the registered limit out
    if legacy.knows(name) and (module == "gym" or name not in gymnasium.registry):
        return lambda **kwargs: legacy.make(name, limit | kwargs), None

    def build(**kwargs: Any) -> gymnasium.Env:
        with warnings.catch_warnings():  # or each of hundreds of envs would warn about the chosen version
            warnings.filterwarnings("ignore", ".*is out of date")
            options: dict[str, Any] = {"disable_env_checker": True} | limit | kwargs
            return gymnasium.make(name, **options)

    entry = gymnasium.registry[name].entry_point if name in gymnasium.registry else None
    return build, load_env_creator(entry) if isinstance(entry, str) else entry


@contextlib.contextmanager
def _explaining_errors(config: EnvConfig) -> Iterator[None]:
    """Turns Gymnasium's errors about a missing package or an unknown id into InputErrors with advice."""
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"env {config.label} needs a package: {error}") from None
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"env.id {config.id!r} is unknown. {_advice_for_id(config.label, error)}") from None


def _advice_for_id(env_id: str, error: Exception) -> str:
    prefix, slash, task = env_id.partition("/")
    suites = {name.lower(): name for name in SUITES}
    if slash and (nearest := difflib.get_close_matches(prefix.lower(), suites, n=1, cutoff=0.75)):
        return f"Did you mean {suites[nearest[0]]}/{task}?"
    reason = str(error).partition(" Did")[0]
    if nearest := difflib.get_close_matches(env_id, gymnasium.registry, n=1, cutoff=0.8):
        return f"{reason} Did you mean {nearest[0]}?"
    return (
        f"{reason} If a module registers it, write module:Id. A simulator's task is written SUITE/TASK, and "
        f"the suites are {', '.join(SUITES)}."
    )
