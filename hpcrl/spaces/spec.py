"""Defines `Spec`, which describes an env's observations, actions and rewards, and checks what it gives."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec import Struct

from hpcrl.core.errors import InputError, RunError, SpaceError
from hpcrl.spaces import trees
from hpcrl.spaces.actions import Actions

Arrays = dict[str, np.ndarray]  # a tree of arrays, flattened to names

MASK = "action_mask"  # the field that says which options are allowed: uint8, [sum(actions.choices)]


class Field(Struct, frozen=True):
    """One leaf of an observation space."""

    path: trees.Path | None  # None: a mask that the env gives beside its observation
    shape: tuple[int, ...]
    dtype: str
    categories: int = 0  # the number of values in a Discrete or MultiDiscrete space, and otherwise 0
    start: int = 0  # the lowest of those values
    # A bound for each element, or a single one for all. None where there is no bound.
    low: tuple[float | None, ...] = (0,)
    high: tuple[float | None, ...] = (1,)

    @property
    def is_image(self) -> bool:
        is_picture = len(self.shape) == 3 or (len(self.shape) == 2 and self.dtype == "uint8")
        return is_picture and not self.categories and sorted(self.shape)[-2] >= 36

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def space(self) -> spaces.Space:
        """Returns the field's Gymnasium space, in the dtype that hpcrl stores."""
        low, high = (
            np.resize(np.array([missing if one is None else one for one in bound], float), self.shape)
            for bound, missing in ((self.low, -np.inf), (self.high, np.inf))
        )
        if self.categories and not self.shape:
            return spaces.Discrete(self.categories, start=self.start)
        if self.categories:
            return spaces.MultiDiscrete((high - low + 1).astype(int), start=low.astype(int))
        return spaces.Box(low.astype(self.dtype), high.astype(self.dtype), dtype=np.dtype(self.dtype).type)


class Spec(Struct, frozen=True):
    """A description of an env's observation fields, actions and rewards that can be sent and stored."""

    fields: Mapping[str, Field]
    actions: Actions
    # Above 1, each observation is the latest `stack` frames along its first axis, oldest first.
    stack: int = 1
    reward_channels: int = 1

    @classmethod
    def of(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        stack: int = 1,
        *,
        masked: bool = False,
        reward_channels: int = 1,
    ) -> "Spec":
        """Builds a spec from Gymnasium spaces. `masked` says that the env gives a separate action mask."""
        actions, fields = Actions.of(action_space), {}
        mask = Field(None, (sum(actions.choices),), "uint8")
        for path, space in trees.leaves(observation_space):
            if path == (MASK,) and actions.choices:
                if space.shape is None or math.prod(space.shape) != mask.shape[0]:
                    raise SpaceError(
                        f"The env's {MASK} is {space}, but its actions have {mask.shape[0]} options. "
                        "It must have one element for each."
                    )
                fields[MASK] = Field(path, mask.shape, mask.dtype)
            else:
                fields[trees.name_of("observation", path)] = _field(path, space)
        if masked and actions.choices:
            fields.setdefault(MASK, mask)
        return cls(fields, actions, stack, reward_channels)

    @property
    def inputs(self) -> dict[str, Field]:
        """Returns the fields that networks read, which are all but the action mask."""
        return {name: field for name, field in self.fields.items() if name != MASK}

    @property
    def has_outside_mask(self) -> bool:
        """Returns whether the env gives an action mask that is not part of its observation."""
        return MASK in self.fields and self.fields[MASK].path is None

    def suits(self, other: "Spec") -> bool:
        """Returns whether a network built for this spec also fits the other's observations and actions."""
        ours, theirs = (
            {
                name: (field.shape, field.dtype, field.categories, field.start)
                for name, field in spec.fields.items()
            }
            for spec in (self, other)
        )
        return (list(ours.items()), self.actions) == (list(theirs.items()), other.actions)

    def __str__(self) -> str:
        fields = ", ".join(f"{name} {field.dtype} {field.shape}" for name, field in self.fields.items())
        return f"{fields}; actions: {self.actions}"

    def tree(self, leaves: Mapping[str, Any]) -> Any:
        """Nests the named fields in dicts and tuples as the env's own observation does."""
        return trees.nest(
            (field.path, leaves[name]) for name, field in self.fields.items() if field.path is not None
        )

    def observation_space(self) -> spaces.Space:
        found = [(field.path, field.space()) for field in self.fields.values() if field.path is not None]
        return trees.nest(found, spaces.Dict, spaces.Tuple)

    def batch(self, observations: Sequence[Any], masks: Sequence[Any] = ()) -> Arrays:
        """Copies several envs' observations, and any separate action masks, into one checked batch."""
        batch = {}
        for name, field in self.fields.items():
            try:
                if field.path is None:
                    found: Any = [np.hstack(mask) if isinstance(mask, tuple) else mask for mask in masks]
                else:
                    found = (
                        [trees.pick(one, field.path) for one in observations] if field.path else observations
                    )
                batch[name] = self.checked(name, np.array(found, field.dtype))
            except (LookupError, TypeError, ValueError, OverflowError):
                raise self.mismatch(name, (masks if field.path is None else observations)[0]) from None
        return batch

    def mismatch(self, name: str, given: Any) -> SpaceError:
        """Returns the error for an env that gave a value which does not suit that field."""
        field = self.fields[name]
        return SpaceError(
            f"The env's spaces declare an {name} of {field.dtype} with shape {field.shape}, but it gave "
            f"{' '.join(repr(given).split()):.200}. Correct one of them."
        )

    def checked(self, name: str, array: np.ndarray) -> np.ndarray:
        """Returns a batch of one field after checking its shape, finiteness and categories.

        An action mask is converted to zeros and ones. The bounds of a Box are not checked.
        """
        field = self.fields[name]
        if name == MASK and array.size == len(array) * field.shape[0]:
            array = array.reshape(-1, *field.shape) != 0
            # A finished game may allow no option. The networks need at least one, so all are allowed then.
            return (array | ~array.any(1, keepdims=True)).view(np.uint8)
        if array.shape[1:] != field.shape:
            raise SpaceError(
                f"The env gave an {name} of shape {array.shape[1:]}, but its spaces say {field.shape}. "
                "Correct one of them."
            )
        if field.dtype == "float32":
            require_finite(name, array)
        elif field.categories:
            last = field.start + field.categories - 1
            if len(outside := array[(array < field.start) | (array > last)]):
                raise SpaceError(
                    f"The env gave an {name} of {outside[0]}, but its space has {field.start} to {last}. "
                    "Correct one of them."
                )
        return array

    def rewards(self, rewards: Any) -> np.ndarray:
        """Returns the rewards as float64 [envs, channels], after checking their size and finiteness."""
        try:
            array = np.array(rewards, np.float64).reshape(len(rewards), self.reward_channels)
        except (TypeError, ValueError):
            raise SpaceError(
                f"The env gave the reward {rewards[0]!r:.100}, where {self.reward_channels} number(s) were "
                "expected. An env with a vector reward declares its shape in `reward_space`, a Box."
            ) from None
        require_finite("reward", array)
        return array


def reward_channels(env: Any) -> int:
    space = getattr(getattr(env, "unwrapped", env), "reward_space", None)
    return math.prod(space.shape) if isinstance(space, spaces.Box) else 1


def require_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        value = values[~np.isfinite(values)][0]
        raise RunError(
            f"The env gave a non-finite {name} ({value}). Correct the env, or clip it in a wrapper."
        )


def _bound(values: np.ndarray) -> tuple[float | None, ...]:
    flat = values.astype(float).ravel()
    flat = flat[:1] if (flat == flat[:1]).all() else flat
    return tuple(value if abs(value) < 1e30 else None for value in flat.tolist())


def _field(path: trees.Path, space: Any) -> Field:
    if isinstance(space, spaces.Discrete):
        return Field(path, (), "int64", int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        start = int(space.start.min())
        return Field(
            path,
            space.shape,
            "int64",
            int((space.start + space.nvec).max()) - start,
            start,
            _bound(space.start),
            _bound(space.start + space.nvec - 1),
        )
    if isinstance(space, spaces.MultiBinary):
        return Field(path, space.shape, "float32")
    if isinstance(space, spaces.Box):
        dtype = "uint8" if space.dtype == np.uint8 else "float32"
        return Field(path, space.shape, dtype, low=_bound(space.low), high=_bound(space.high))
    raise InputError(
        f"The env's {trees.name_of('observation', path)} is {space}, which hpcrl cannot learn from. Wrap the "
        "env so that it is a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of these."
    )
