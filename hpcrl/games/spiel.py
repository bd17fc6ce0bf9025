"""This module adapts OpenSpiel's games. It uses pyspiel directly, as shimmy's wrapper is 25 times as slow."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError, require
from hpcrl.games.base import Game
from hpcrl.spaces.spec import MASK, Spec


def load(name: str, parameters: Mapping[str, Any]) -> Any:
    pyspiel = require("pyspiel", "games", "OpenSpiel")
    if (short := name.partition("(")[0]) not in pyspiel.registered_names():
        nearest = difflib.get_close_matches(short, pyspiel.registered_names(), n=1)
        raise InputError(
            f"OpenSpiel has no game {name!r}." + "".join(f" Did you mean {one}?" for one in nearest)
        )
    try:
        return pyspiel.load_game(name, dict(parameters)) if parameters else pyspiel.load_game(name)
    except pyspiel.SpielError as error:
        raise InputError(f"OpenSpiel refuses env.kwargs: {error}") from None


class SpielGame(Game):
    """An OpenSpiel game. A seat sees its information state if information is hidden, or else the position."""

    shows_all_seats = False  # some games have no tensors for their terminal states
    policy_options: tuple[int, ...] = ()  # a policy's number for each action, if not OpenSpiel's own

    def __init__(self, game: Any) -> None:
        self.game, kind = game, game.get_type()
        hides = kind.information != kind.Information.PERFECT_INFORMATION
        self._has_info_state = kind.provides_information_state_tensor and (
            hides or not kind.provides_observation_tensor
        )
        if (
            not (self._has_info_state or kind.provides_observation_tensor)
            or kind.dynamics == kind.Dynamics.MEAN_FIELD
        ):
            raise InputError(
                f"OpenSpiel's {kind.short_name} gives no tensors to learn from. Choose another game."
            )
        self.is_turn_based = kind.dynamics == kind.Dynamics.SEQUENTIAL
        self.seats = [f"player_{seat}" for seat in range(game.num_players())]
        self._shape = (
            game.information_state_tensor_shape() if self._has_info_state else game.observation_tensor_shape()
        )
        self._options = game.num_distinct_actions()
        # Many games show the same position to all, so a player is also told its seat.
        space = {
            "observation": spaces.Box(-np.inf, np.inf, self._shape),
            "seat": spaces.Discrete(len(self.seats)),
            MASK: spaces.MultiBinary(self._options),
        }
        self.spec = Spec.of(spaces.Dict(space), spaces.Discrete(self._options))
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None) -> None:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._start_returns()
        self._state = self.game.new_initial_state()
        self._resolve_chance()

    def observation(self, state: Any, seat: int) -> dict[str, Any]:
        values = (
            state.information_state_tensor(seat) if self._has_info_state else state.observation_tensor(seat)
        )
        mask = np.zeros(self._options, np.uint8)
        mask[state.legal_actions(seat)] = 1
        return {"observation": np.array(values, np.float32).reshape(self._shape), "seat": seat, MASK: mask}

    def observe(self, seat: int) -> tuple[Any, Any]:
        return self.observation(self._state, seat), None

    def play(self, moves: Mapping[int, Any]) -> None:
        if self._state.is_simultaneous_node():
            self._state.apply_actions([moves.get(seat, -1) for seat in range(len(self.seats))])
        else:
            self._state.apply_action(moves[self.to_move[0]])
        self._resolve_chance()

    def _resolve_chance(self) -> None:
        """Samples outcomes until the state is not a chance node, then updates `returns` and `to_move`."""
        state = self._state
        while state.is_chance_node():
            left = self._rng.random()
            for action, chance in state.chance_outcomes():  # noqa: B007
                if (left := left - chance) < 0:
                    break
            state.apply_action(action)
        self.returns[:, 0] = state.returns()
        if state.is_simultaneous_node():
            self.to_move = [seat for seat in range(len(self.seats)) if state.legal_actions(seat)]
        else:
            self.to_move = [] if state.is_terminal() else [state.current_player()]

    def describe(self, seat: int) -> str:
        kind = self.game.get_type()
        if self._has_info_state and kind.provides_information_state_string:
            return self._state.information_state_string(seat)
        return self._state.observation_string(seat)

    def action_name(self, seat: int, action: int) -> str:
        return self._state.action_to_string(seat, action)
