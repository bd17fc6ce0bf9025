"""Builds games from the config's `env` section."""

import contextlib
import functools
import sys
from typing import Any

from hpcrl.config import EnvConfig
from hpcrl.config.arguments import restored
from hpcrl.config.env import is_atari
from hpcrl.core.errors import InputError, require
from hpcrl.envs.factory import for_rendering, make_one, missing_for_tensors, wrapped_parts
from hpcrl.envs.wrappers import outermost, wrapped
from hpcrl.games import spiel
from hpcrl.games.base import Game
from hpcrl.games.batch import Games
from hpcrl.games.host import HostGames
from hpcrl.games.tuples import TupleGame, has_agent_tuples
from hpcrl.games.workers import GameWorkers
from hpcrl.games.zoo import ParallelGame, TurnBasedGame


def make_games(
    config: EnvConfig,
    count: int,
    *,
    first_index: int = 0,
    seed: int = 0,
    workers: int = 0,
    rendering: bool = False,
    device: str | None = None,
    global_state: bool = False,
) -> Games:
    """Returns `count` matches of the configured game. Raises InputError if it is not a multi-player env.

    The options are those of `make_envs`. With `global_state`, the game's state is read if it has one.
    """
    if config.train_wrappers:
        raise InputError("A game of several players takes no env.train_wrappers. Use env.wrappers.")
    if workers:

        def share(size: int, before: int) -> Games:
            games = make_games(
                config, size, first_index=first_index + before, seed=seed, global_state=global_state
            )
            if not isinstance(games, HostGames):
                raise InputError(
                    f"{config.label} is a tensor game, which plays all its matches at once. Leave out "
                    "collector.workers, and set learner.envs or collector.count."
                )
            return games

        return GameWorkers(share, count, workers)
    build = functools.partial(_built, config, count, seed=seed, rendering=rendering, device=device)
    first = build(first_index)
    if not missing_for_tensors(first) and outermost(first, "seats"):
        from hpcrl.games.tensor import TensorGames  # which imports torch

        return TensorGames(wrapped_parts(first, config), config, device or "cpu", global_state=global_state)
    games = [_single(first, config), *(_single(build(first_index + row), config) for row in range(1, count))]
    return HostGames(games, config, global_state=global_state)


def _single(built: Any, config: EnvConfig) -> Game:
    game = _adapted(wrapped(built, config.wrappers, "env.wrappers"), config)
    if (config.log_info or config.log_episode) and not game.has_info:
        game.close()
        raise InputError(f"{config.label} gives no info. Leave out env.log_info and env.log_episode.")
    return game


def _built(
    config: EnvConfig, count: int, env_index: int, *, seed: int, rendering: bool, device: str | None
) -> Any:
    if is_atari(config.id):
        return None
    library, _, name = (config.id or "").partition("/")
    kwargs = restored(config.kwargs, "env.kwargs")
    if library == "OpenSpiel":
        return spiel.load(name, kwargs)
    if library != "PettingZoo":
        return make_one(config, count, env_index, seed=seed, rendering=rendering, device=device)
    zoo = require("pettingzoo", "games", config.label)
    if name.startswith("mpe/"):
        require("mpe2", "teams", config.label)  # which registers its envs
    if name not in zoo.aec_registry:
        raise InputError(f"PettingZoo has no env {name!r}. It has: {', '.join(zoo.aec_registry)}.")
    is_classic = name.startswith("classic/")
    build = functools.partial(
        zoo.make, "parallel" if name in zoo.parallel_registry and not is_classic else "aec", name
    )
    made = for_rendering(build, kwargs) if rendering else build(**kwargs)
    # The classic games' wrappers only catch illegal moves, and they halve the speed.
    return made.unwrapped if is_classic else made


def _adapted(made: Any, config: EnvConfig) -> Game:
    zoo, pyspiel = sys.modules.get("pettingzoo"), sys.modules.get("pyspiel")
    if isinstance(made, Game):
        return made
    if zoo and isinstance(made, zoo.ParallelEnv | zoo.AECEnv):
        kind = ParallelGame if isinstance(made, zoo.ParallelEnv) else TurnBasedGame
        return kind(made, config.masks, config.structure)
    if pyspiel and isinstance(made, pyspiel.Game):
        return spiel.SpielGame(made)
    if has_agent_tuples(made):
        return TupleGame(made, config.masks, config.structure)
    with contextlib.suppress(AttributeError):
        made.close()
    raise InputError(
        "A league or a team needs a game of several players, such as a subclass of PettingZoo's "
        f"ParallelEnv, but {config.label} is none. Choose one, or train a single agent, with "
        'algo.name="ppo" and no league section.'
    )
