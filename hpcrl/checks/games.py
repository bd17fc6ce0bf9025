"""This module holds the checks of a game: its rewards, its waiting matches and its scripted opponents."""

import numpy as np

from hpcrl.config import Config
from hpcrl.config.fields import is_script
from hpcrl.core.errors import InputError, explain
from hpcrl.envs import Arrays, Envs
from hpcrl.games.batch import Move
from hpcrl.games.factory import TakesNoWorkers
from hpcrl.games.match_env import MatchEnv
from hpcrl.games.teams import TeamGames
from hpcrl.rollout.actors import Acting, ScriptedActor, script_actor

MATCHES_TO_COMPARE = 8
_DEPTHS = 4  # waiting matches are watched after 0 to 3 moves, as a first move may change nothing in sight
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


def require_sound_game(config: Config, envs: Envs) -> None:
    """Refuses what would otherwise fail only when collectors start, or when an opponent is first met."""
    if not isinstance(envs, MatchEnv):
        return
    if envs.parts and config.collector.workers:
        raise TakesNoWorkers(config.env.label)
    for key, source in config.policies.items():
        if key.startswith("league.") and is_script(source):
            _try_script(envs, source, key)


def _try_script(envs: MatchEnv, source: str, key: str) -> None:
    actor = script_actor(source, envs.spec, key)
    if not isinstance(actor, ScriptedActor):
        return
    observation = envs.reset([0] * envs.count)
    try:
        actor.act(observation, np.zeros((envs.count, 0), np.float32), Acting(np.random.default_rng(0)))
    except InputError:
        raise
    except Exception as error:
        form = (
            "A player is a whole team here, so a script takes and returns dicts by agent."
            if envs.spec.groups
            else "A player is one seat here, so a script takes one observation and returns one action."
        )
        raise InputError(f"{explain(error).rstrip()}\n{key} ({source}) failed at once. {form}") from None


def may_ignore_rows(envs: Envs) -> bool:
    """Returns whether the env is a tensor game with a part that is not sure to keep to `rows`."""
    # The class is asked, as a wrapper may pass on the attributes of what it wraps.
    return isinstance(envs, MatchEnv) and not all(
        getattr(type(part), "keeps_to_rows", False) for part in envs.parts
    )


def require_matches_to_wait(envs: Envs) -> None:
    """Steps and resets every other match, and raises InputError if the rest then look different."""
    assert isinstance(envs, MatchEnv)
    matches, place, spec, rng = envs.matches, envs.games.place, envs.spec, np.random.default_rng(0)
    moving, waiting = np.arange(0, envs.count, 2), np.arange(1, envs.count, 2)

    def require_same(before: Arrays, method: str) -> None:
        for name, array in place.read(envs.games.observe(waiting, matches.seat[waiting])).items():
            if not np.allclose(array, before[name][waiting], atol=1e-6):
                raise InputError(
                    f"The game's {method}() changed {name} in a match outside `rows`, which would spoil the "
                    "matches that wait. Keep their state, and any noise in their observations, as with "
                    "torch.where(rows, new, old)."
                )

    for depth in range(_DEPTHS if len(waiting) else 0):
        observation = envs.reset([depth] * envs.count)
        for _ in range(depth):
            observation = envs.step(
                spec.actions.random(rng, envs.count, spec.allowed(observation))
            ).observation
        action = spec.actions.random(rng, envs.count, spec.allowed(observation))
        matches.play(moving, Move(moving, matches.seat[moving], place.put(action[moving])))
        require_same(observation, "step")
        matches.start(moving, matches.draw(len(moving)))
        require_same(observation, "reset")
