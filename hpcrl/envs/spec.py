"""What an env observes and accepts, as plain data that can be sent and stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec import Struct

from hpcrl.errors import InputError

Arrays = dict[str, np.ndarray]  # a tree of arrays, flattened to names


class Field(Struct, frozen=True):
    """One leaf of the observation."""

    path: tuple[str | int, ...]  # how to index the env's observation to reach it
    shape: tuple[int, ...]
    dtype: str
    categories: int = 0  # of a Discrete space
    start: int = 0

    @property
    def is_image(self) -> bool:
        return self.dtype == "uint8" and len(self.shape) in (2, 3) and sorted(self.shape)[-2] >= 36

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class Actions(Struct, frozen=True):
    """Either `choices` discrete actions, or a box. Policies give 0..choices-1, or flat vectors in [-1, 1]."""

    choices: int = 0
    start: int = 0
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    # Per dimension, or None where the box is not bounded.
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()

    @property
    def size(self) -> int:
        return self.choices or len(self.low)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        if self.choices:
            return actions + self.start
        low, high = np.array(self.low, float), np.array(self.high, float)  # None becomes NaN
        scaled = np.where(np.isnan(low + high), actions, low + (actions + 1) / 2 * (high - low))
        return np.fmin(np.fmax(scaled, low), high).astype(self.dtype).reshape(-1, *self.shape)


class Spec(Struct, frozen=True):
    fields: Mapping[str, Field]
    actions: Actions
    # Above 1, each observation is the latest so many frames along its first axis, oldest first.
    stack: int = 1

    @classmethod
    def of(cls, observation_space: spaces.Space, action_space: spaces.Space, stack: int = 1) -> "Spec":
        return cls(_fields(observation_space, ()), _actions(action_space), stack)


def _fields(space: spaces.Space, path: tuple[str | int, ...]) -> dict[str, Field]:
    name = ".".join(map(str, ("observation", *path)))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return {leaf: field for key, part in parts for leaf, field in _fields(part, (*path, key)).items()}
    if isinstance(space, spaces.Discrete):
        return {name: Field(path, (), "int64", int(space.n), int(space.start))}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return {name: Field(path, space.shape, "uint8" if space.dtype == np.uint8 else "float32")}
    raise InputError(
        f"The env's {name} is {space}, which hpcrl cannot learn from. "
        "Wrap the env so that it is a Box, Discrete or MultiBinary, or a Dict or Tuple of these."
    )


def _actions(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return Actions(choices=int(space.n), start=int(space.start))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = (
            tuple(float(x) if abs(float(x)) < 1e30 else None for x in bound.flat)
            for bound in (space.low, space.high)
        )
        return Actions(shape=space.shape, dtype=str(space.dtype), low=low, high=high)
    raise InputError(f"The env's actions are {space}. Wrap it so that they are Discrete or a Box of floats.")
