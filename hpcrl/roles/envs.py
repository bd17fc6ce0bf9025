"""Makes a run's envs, without importing torch."""

from typing import Any

from hpcrl.config import Config
from hpcrl.envs import Envs, make_envs
from hpcrl.envs.factory import IsAGame
from hpcrl.games.factory import make_game
from hpcrl.league.match_env import MatchEnv


def make_run_envs(config: Config, count: int, **options: Any) -> Envs:
    """Returns a vector env of `count` envs for the run.

    A game becomes a `MatchEnv`, whose other seats play at random until they are given players.
    """
    env = config.env
    if not config.league:
        try:
            return make_envs(env, count, **options)
        except IsAGame:
            if config.algo.name != "bc":  # behaviour cloning learns from its expert, whoever else plays
                raise
    return MatchEnv([make_game(env) for _ in range(count)], config.league.teams if config.league else None)
