"""Adapts a tensor game: one object that plays a batch of matches in torch tensors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError, SpaceError
from hpcrl.envs.attributes import Attributes
from hpcrl.envs.info import SUCCESS_KEYS, expanded, value_at
from hpcrl.envs.tensor import on_host
from hpcrl.envs.tensor_fields import TensorFields
from hpcrl.envs.wrappers import outermost
from hpcrl.games.batch import Fields, Games, Move, Numbers, Place, Rules
from hpcrl.learning.teaching import decide
from hpcrl.models import to_arrays, to_device
from hpcrl.rollout.actors import Acting, Actor
from hpcrl.spaces.spec import MASK, Arrays, Spec, is_within, require_finite, reward_channels
from hpcrl.spaces.teams import STATE


class DevicePlace(Place):
    """A torch device, as the place of observations and actions."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def from_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def read(self, fields: Fields) -> Arrays:
        arrays = to_arrays(fields)
        for name, array in arrays.items():
            require_finite(name, array)
        return arrays

    def take(self, values: Tensor, rows: np.ndarray) -> Tensor:
        return values.index_select(0, self.put(rows))

    def act(self, actor: Actor, observation: Fields, state: Tensor, acting: Acting) -> tuple[Tensor, Tensor]:
        decision, state = decide(actor, observation, state, acting)
        return decision["action"], state


class _Kind:
    """The seats that have one spec. Their observations and actions are stacked, seat after seat."""

    def __init__(self, seats: list[int], fields: TensorFields) -> None:
        self.seats = seats
        self.fields = fields
        self.seen: dict[str, Tensor] = {}  # each [seats * E, ...]; read when first needed
        actions = fields.spec.actions
        shape = len(seats) * fields.count, len(actions.choices) + actions.numbers
        self.actions = torch.zeros(shape, device=fields.device)


class TensorGames(Games):
    """A game whose matches all move at once, on a device. Who is to move is read back after each move."""

    place: DevicePlace

    def __init__(
        self, parts: Sequence[Any], config: EnvConfig, device: str, *, global_state: bool = False
    ) -> None:
        """`parts` are the game and then its wrappers."""
        self.parts = parts
        self.place = DevicePlace(torch.device(device))
        self._env = parts[-1]
        _require_parameters(self._env, "reset", "rows", seed=None)
        _require_parameters(self._env, "step", "actions", "rows")
        self._config = config
        self._wants_state = global_state
        self._attributes = Attributes([self._env])
        self._seats = list(outermost(self._env, "seats"))
        super().__init__(int(outermost(self._env, "num_envs")), self._find_rules(global_state))
        specs = self.rules.specs
        if self.rules.is_turn_based and any(spec != specs[0] for spec in specs):
            raise InputError(
                "A tensor game with is_turn_based gives one observation for all seats, so they need the same "
                "spaces. Leave that attribute out, and give a dict by seat."
            )
        # In a game of turns, all seats share the first one's rows, as only one of them is to move.
        shown = range(1 if self.rules.is_turn_based else len(specs))
        firsts = [specs.index(spec) for spec in specs]
        kinds = {
            first: _Kind([seat for seat in shown if firsts[seat] == first], self._fields(specs[first]))
            for first in firsts
        }
        self._kinds = list(kinds.values())
        self._kind_of = [kinds[first] for first in firsts]
        self._first_row = np.array(
            [
                kind.seats.index(seat) * self.count if seat in shown else 0
                for seat, kind in enumerate(self._kind_of)
            ]
        )
        self._extras: Mapping[str, Any] = {}
        self._states: dict[str, Tensor] = {}  # each [E, ...] or [seats * E, ...]; read when first needed
        self._state_fields: TensorFields | None = None
        self._numbers: Numbers = {}  # each [E, seats]: of the extras, as of each match's latest move

    def _fields(self, spec: Spec) -> TensorFields:
        return TensorFields(spec, self.count, self.place.device)

    def _find_rules(self, global_state: bool) -> Rules:
        env = self._env
        channels = reward_channels(self.parts[0])
        observation_spaces = self._by_seat(outermost(env, "single_observation_space"))
        action_spaces = self._by_seat(outermost(env, "single_action_space"))
        specs = [
            Spec.of(observations, actions, reward_channels=channels, structure=self._config.structure)
            for observations, actions in zip(observation_spaces, action_spaces, strict=True)
        ]
        is_turn_based = bool(outermost(env, "is_turn_based"))
        state_space = outermost(env, "state_space") if global_state else None
        names = list(map(str, self._seats))
        return Rules(names, specs, outermost(env, "teams"), state_space, is_turn_based, not is_turn_based)

    def _is_by_seat(self, value: Any) -> bool:
        return isinstance(value, dict) and value.keys() == set(self._seats)

    def _by_seat(self, value: Any) -> list[Any]:
        """Returns each seat's value, from a dict by seat or from one value for all."""
        return (
            [value[seat] for seat in self._seats] if self._is_by_seat(value) else [value] * len(self._seats)
        )

    def _flags(self, rows: np.ndarray) -> Tensor:
        flags = np.zeros(self.count, bool)
        flags[rows] = True
        return self.place.put(flags)

    @torch.no_grad()
    def reset(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        result = self._env.reset(self._flags(rows), seed=None if seeds is None else seeds[0])
        observation, to_move, extras = _named(result, "reset", "observation, to_move, extras")
        self.standing.to_move[rows] = self._array("to_move", to_move, len(self._seats))[rows]
        self.standing.returns[rows] = self.standing.truncated[rows] = self.standing.interrupted[rows] = 0
        for values in self._numbers.values():
            values[rows] = np.nan
        self._read(observation, extras)

    @torch.no_grad()
    def play(self, rows: np.ndarray, moves: Sequence[Move]) -> None:
        for move in moves:
            table = self._kind_of[move.seats[0]].actions
            index = self.place.put(self._first_row[move.seats] + move.rows)
            table.index_copy_(0, index, move.action.reshape(len(index), -1).to(table.dtype))
        actions = {
            self._seats[seat]: kind.fields.for_env(action)
            for kind in self._kinds
            for seat, action in zip(kind.seats, kind.actions.split(self.count), strict=True)
        }
        result = self._env.step(
            actions[self._seats[0]] if self.rules.is_turn_based else actions, self._flags(rows)
        )
        observation, to_move, reward, truncated, extras = _named(
            result, "step", "observation, to_move, reward, truncated, extras"
        )
        standing, (seats, channels) = self.standing, self.standing.returns.shape[1:]
        to_move = self._array("to_move", to_move, seats)[rows] != 0
        is_cut = self._array("truncated", truncated, 1)[rows] != 0
        standing.returns[rows] += self._rewards(reward, seats, channels)[rows]
        standing.to_move[rows] = to_move & ~is_cut
        standing.interrupted[rows] = to_move & is_cut
        standing.truncated[rows] = to_move.any(1, keepdims=True) if self.rules.is_turn_based else to_move
        self._read(observation, extras)
        self._read_numbers(rows)

    def _array(self, name: str, value: Any, *shape: int) -> np.ndarray:
        return self._kinds[0].fields.shaped(name, value, shape).numpy(force=True)

    def _rewards(self, reward: Any, seats: int, channels: int) -> np.ndarray:
        shape = (seats, channels) if channels > 1 else (seats,)
        return self._array("reward", reward, *shape).reshape(self.count, seats, channels)

    def _read(self, observation: Any, extras: Mapping[str, Any]) -> None:
        if not (self.rules.is_turn_based or self._is_by_seat(observation)):
            raise SpaceError(
                f"The game's observation must be a dict with an entry for each of its seats, {self._seats}. "
                "If it is that of the one seat that is to move, give the game is_turn_based = True."
            )
        if self.rules.is_turn_based and (
            self._is_by_seat(observation) or self.standing.to_move.sum(1).max() > 1
        ):
            raise SpaceError(
                "With is_turn_based, one seat at most is to move in a match, and the observation is that "
                "seat's alone. Leave that attribute out to give observations, and take actions, by seat."
            )
        self._observations = self._by_seat(observation)
        self._require_declared(extras)
        self._extras = extras
        self._states = {}
        for kind in self._kinds:
            kind.seen = {}

    def _require_declared(self, extras: Mapping[str, Any]) -> None:
        """Refuses a mask or a state that the game gives, but that would never be read."""
        for seen, spec in zip(self._observations, self.rules.specs, strict=True):
            is_beside = MASK in extras and self._config.masks is not False
            if MASK not in spec.fields and (is_beside or (isinstance(seen, Mapping) and MASK in seen)):
                raise SpaceError(
                    f"The game gives an {MASK} that its single_observation_space lacks. Put the mask in the "
                    f"observation, and add {MASK}=MultiBinary(number of actions) to that Dict."
                )
        if self._wants_state and STATE in extras and self.rules.state_space is None:
            raise SpaceError(
                f'The game gives extras["{STATE}"], but has no state_space. Add that or, to do without the '
                "state, set algo.global_state=False."
            )

    def _read_numbers(self, rows: np.ndarray) -> None:
        """Keeps the extras' numbers of these rows, as the game's next call may not give them again."""
        asked = list(expanded(self._extras, [*self._config.log_info, *self._config.log_episode]))
        seats = len(self._seats)
        for key in dict.fromkeys([*SUCCESS_KEYS, *asked, *self._numbers]):
            value = np.asarray(on_host(value_at(self._extras, key)))
            if value.dtype.kind in "biuf" and value.size in (1, self.count, self.count * seats):
                table = value.reshape(self.count, -1)[rows] if value.size > 1 else value.item()
                if key not in self._numbers:
                    self._numbers[key] = np.full((self.count, seats), np.nan)
                self._numbers[key][rows] = table
            elif value.ndim and key in asked:
                raise InputError(
                    f"The config asks to log {key!r}, which has the shape {value.shape}. It must be one "
                    "number, one for each match, or one for each seat of each match."
                )
            elif key in self._numbers:
                self._numbers[key][rows] = np.nan

    def observe(self, rows: np.ndarray, seats: np.ndarray) -> Fields:
        kind = self._kind_of[seats[0]]
        if not kind.seen:
            kind.seen = _stacked([kind.fields.read(self._observations[seat]) for seat in kind.seats])
            kind.fields.check()
        index = self.place.put(self._first_row[seats] + rows)
        return {name: field.index_select(0, index) for name, field in kind.seen.items()}

    def state(self, rows: np.ndarray, seats: np.ndarray, spec: Spec) -> Fields:
        if STATE not in self._extras:
            raise SpaceError(
                f'The game has a state_space, so its reset() and step() must give extras["{STATE}"]. To do '
                "without it, set algo.global_state=False."
            )
        given = self._extras[STATE]
        is_by_seat = self._is_by_seat(given)
        if not self._states:
            fields = self._state_fields = self._state_fields or self._fields(spec)
            states = self._by_seat(given) if is_by_seat else [given]
            self._states = _stacked([fields.read({STATE: state}) for state in states])
            fields.check()
        index = self.place.put(rows + seats * self.count * is_by_seat)
        return {name: field.index_select(0, index) for name, field in self._states.items()}

    def _numbers_under(self, keys: Sequence[str], rows: np.ndarray, seats: np.ndarray) -> Numbers:
        found = {key: table[rows, seats] for key, table in self._numbers.items() if is_within(key, *keys)}
        return {key: np.where(np.isfinite(values), values, np.nan) for key, values in found.items()}

    def step_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        return self._numbers_under(self._config.log_info, rows, seats)

    def episode_numbers(self, rows: np.ndarray, seats: np.ndarray) -> Numbers:
        return self._numbers_under([*SUCCESS_KEYS, *self._config.log_episode], rows, seats)

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        self._attributes.set(values)

    def render(self) -> Any:
        return on_host(self._env.render()) if hasattr(self._env, "render") else None

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _stacked(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]


def _require_parameters(game: Any, method: str, *names: str, **keywords: None) -> None:
    try:
        inspect.signature(getattr(game, method)).bind(*names, **keywords)
    except (AttributeError, TypeError):
        form = ", ".join([*names, *(f"{name}=None" for name in keywords)])
        raise InputError(
            f"A tensor game needs the method {method}({form}), which leaves the matches outside `rows` as "
            "they are."
        ) from None


def _named(result: Any, method: str, names: str) -> Any:
    if not (
        isinstance(result, tuple) and len(result) == len(names.split(",")) and isinstance(result[-1], Mapping)
    ):
        raise SpaceError(f"A tensor game's {method}() must return ({names}), with a dict of extras.")
    return result
