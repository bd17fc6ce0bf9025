"""This module holds the check that a game's rewards suit a league, or a team."""

import numpy as np

from hpcrl.envs import Envs
from hpcrl.games.match_env import MatchEnv
from hpcrl.games.teams import TeamGames

_SAME = 0.1  # returns count as the same if they differ by less than this share of their size


class GameReturns:
    """A record of each seat's returns in the first game of a vector env. For other envs it does nothing."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self._returns = envs, list[np.ndarray]()
        self._has_rivals = isinstance(envs, MatchEnv) and envs.matches.side_count > 1
        envs.on_frame = self._add  # which is called before a finished game is reset

    def _add(self) -> None:
        if isinstance(self._envs, MatchEnv):
            games = self._envs.games
            if isinstance(games, TeamGames) and not self._has_rivals:
                games = games.games
            self._returns.append(games.standing.returns[0, :, 0].copy())

    def warnings(self) -> list[str]:
        """Returns a warning if a league's rivals share their reward, or if a team's rewards cancel."""
        self._add()
        if not np.any(self._returns):
            return []
        spread, mean = np.ptp(self._returns, 1).sum(), np.abs(np.mean(self._returns, 1)).sum()
        if self._has_rivals and spread < _SAME * mean:
            return [
                "In random play, the league's rivals always got the same reward, or nearly so. If the agents "
                'cooperate, use algo.name="mappo" and no league section.'
            ]
        if not self._has_rivals and mean < 1e-6 * spread:
            return [
                "In random play, the agents' rewards always added up to 0, so the team has nothing to learn. "
                "If they compete, add a league section."
            ]
        return []
