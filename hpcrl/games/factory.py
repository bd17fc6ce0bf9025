"""This module builds a game from the config's `env` section."""

import contextlib
import sys

from hpcrl.config import EnvConfig
from hpcrl.config.schema import is_atari
from hpcrl.core.errors import InputError, require
from hpcrl.envs.factory import make_one
from hpcrl.games import spiel
from hpcrl.games.base import Game
from hpcrl.games.zoo import ParallelGame, TurnBasedGame


def make_game(config: EnvConfig) -> Game:
    """Returns the configured env as a `Game`. Raises InputError if it is not a multi-player env."""
    library, _, name = (config.id or "").partition("/")
    kwargs = config.model_dump()["kwargs"]
    if library == "OpenSpiel":
        made = spiel.load(name, kwargs)
    elif library == "PettingZoo":
        zoo = require("pettingzoo", "games", config.label)
        if name not in zoo.aec_registry:
            raise InputError(f"PettingZoo has no env {name!r}. It has: {', '.join(zoo.aec_registry)}.")
        is_classic = name.startswith("classic/")
        made = zoo.make(
            "parallel" if name in zoo.parallel_registry and not is_classic else "aec", name, **kwargs
        )
        # The classic games' wrappers only catch illegal moves, and they halve the speed.
        made = made.unwrapped if is_classic else made
    else:
        made = None if is_atari(config.id) else make_one(config)
    zoo, pyspiel = sys.modules.get("pettingzoo"), sys.modules.get("pyspiel")
    if isinstance(made, Game):
        return made
    if zoo and isinstance(made, zoo.ParallelEnv | zoo.AECEnv):
        return ParallelGame(made) if isinstance(made, zoo.ParallelEnv) else TurnBasedGame(made)
    if pyspiel and isinstance(made, pyspiel.Game):
        return spiel.SpielGame(made)
    with contextlib.suppress(AttributeError):
        made.close()
    raise InputError(
        f"A league needs a game of several players, from PettingZoo or OpenSpiel, but {config.label} is "
        "none. Choose one, or leave out the league section."
    )
