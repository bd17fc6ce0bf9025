"""This module computes exact payoffs and exploitability for OpenSpiel games whose whole tree is small."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hpcrl.config import EnvConfig
from hpcrl.envs import MASK
from hpcrl.games import pgx_leduc
from hpcrl.games.batch import Games
from hpcrl.games.host import HostGames
from hpcrl.games.spiel import SpielGame
from hpcrl.games.tensor import TensorGames
from hpcrl.league.state import Payoff
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.models import Memory
from hpcrl.rollout.actors import Actor, RandomActor

_MAX_HISTORIES = 50_000  # Leduc poker has 9,457
_MAX_DEPTH = 200


class _TooLarge(Exception):
    pass


class GameTree:
    """The fully enumerated tree of a turn-based, zero-sum OpenSpiel game for two players."""

    def __init__(self, game: SpielGame) -> None:
        self._game, self._histories = game, 0
        self._rows: dict[tuple[int, str], int] = {}  # (seat, information state) -> row of a policy table
        self._observations: list[Any] = []
        # Per terminal history: chance's probability, seat 0's return, and each seat's (row, action) pairs.
        self._ends: list[tuple[float, float, tuple[list[tuple[int, int]], ...]]] = []
        self._walk(game.game.new_initial_state(), 1.0, ([], []))

    @classmethod
    def of(cls, games: Games, config: EnvConfig) -> "GameTree | None":
        """Returns the game's tree, or None if the game is of another kind or too large."""
        game = games.games[0] if isinstance(games, HostGames) else None
        is_plain = isinstance(games, TensorGames) and not config.wrappers
        if is_plain and config.id == pgx_leduc.ENV_ID and importlib.util.find_spec("pyspiel"):
            game = pgx_leduc.PgxLeduc(games.rules.specs[0])
        if not (isinstance(game, SpielGame) and game.is_turn_based and len(game.seats) == 2):
            return None
        kind = game.game.get_type()
        if kind.utility != kind.Utility.ZERO_SUM or not kind.provides_information_state_string:
            return None
        try:
            return cls(game)
        except _TooLarge:
            return None

    def _walk(self, state: Any, chance: float, paths: tuple[list[tuple[int, int]], ...]) -> None:
        self._histories += 1
        if self._histories > _MAX_HISTORIES or state.move_number() > _MAX_DEPTH:
            raise _TooLarge
        if state.is_terminal():
            self._ends.append((chance, state.returns()[0], paths))
        elif state.is_chance_node():
            for action, its in state.chance_outcomes():
                self._walk(state.child(action), chance * its, paths)
        else:
            seat = state.current_player()
            row = self._rows.setdefault((seat, state.information_state_string()), len(self._rows))
            if row == len(self._observations):
                self._observations.append(self._game.observation(state, seat))
            for action in state.legal_actions():
                longer = tuple(
                    [*path, (row, action)] if whose == seat else path for whose, path in enumerate(paths)
                )
                self._walk(state.child(action), chance, longer)

    @torch.inference_mode()
    def table(self, actor: Actor) -> np.ndarray | None:
        """Returns the actor's action probabilities as [information states, actions].

        Returns None for a script or a recurrent network, which cannot be tabulated.
        """
        observation = self._game.spec.batch(self._observations)
        order = list(self._game.policy_options) or slice(None)
        if isinstance(actor, RandomActor):
            return observation[MASK][:, order] / observation[MASK].sum(1, keepdims=True)
        if not isinstance(actor, NetworkActor) or actor.state_size:
            return None
        tensors = {name: torch.from_numpy(array) for name, array in observation.items()}
        outputs = actor.algorithm.outputs(tensors, Memory(torch.zeros(len(self._rows), 0)))[0][
            :, order
        ].double()
        return np.eye(outputs.shape[1])[outputs.argmax(1)] if actor.greedy else outputs.softmax(1).numpy()

    def payoff(self, ours: np.ndarray, theirs: np.ndarray) -> Payoff:
        """Returns the exact payoff of one policy table against another, averaged over both seats."""
        outcome = margin = 0.0
        for chance, value, paths in self._ends:
            (a0, a1), (b0, b1) = (
                [np.prod([table[step] for step in path]) for path in paths] for table in (ours, theirs)
            )
            lead = chance * (a0 * b1 - b0 * a1) / 2
            outcome, margin = outcome + lead * np.sign(value), margin + lead * value
        return Payoff(outcome=float(outcome), margin=float(margin), settled=True)

    def exploitability(self, tables: Sequence[np.ndarray], chances: Sequence[float]) -> float:
        """Returns OpenSpiel's exploitability of a mixture that draws one table for each whole match."""
        from open_spiel.python.algorithms import exploitability, policy_aggregator
        from open_spiel.python.policy import TabularPolicy

        game, policies = self._game.game, []
        for table in tables:
            policies.append(policy := TabularPolicy(game))
            for (_, key), row in self._rows.items():
                policy.policy_for_key(key)[:] = table[row]
        mixed = policy_aggregator.PolicyAggregator(game).aggregate(
            [0, 1], [policies] * 2, [list(chances)] * 2
        )
        return float(exploitability.exploitability(game, mixed))
