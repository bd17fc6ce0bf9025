"""Users' code that takes values of many types, and reports what it has got."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import hpcrl


class Wind(enum.IntFlag):
    NORTH = 1
    EAST = 2


class Cell(NamedTuple):
    row: object
    column: object = 0


@dataclasses.dataclass
class Room:
    width: int
    contents: object = None
    area: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.area = self.width**2


def halved(value):
    return value / 2


def described(value):
    """Text that tells any two values apart, by their types at every depth too."""
    if isinstance(value, Mapping):
        contents = [(described(key), described(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        contents = [described(item) for item in value]
    elif isinstance(value, set | frozenset):
        contents = sorted(map(described, value))
    elif hasattr(value, "tolist") and not isinstance(value, type):
        contents = [value.dtype, tuple(value.shape), value.tolist()]
    elif isinstance(value, Room):
        contents = [described(vars(value))]
    else:
        contents = [getattr(value, "__qualname__", None) or ascii(value)]
    return f"{type(value).__name__}({', '.join(map(str, contents))})"


def note(what, value):
    with Path(f"seen-{os.getpid()}").open("a") as file:
        print(what, described(value), file=file)


class Witness(gymnasium.Env):
    """Writes its argument and its attribute into a file that is named after its process."""

    observation_space, action_space = Box(0, 1, (1,), np.float32), Discrete(2)

    def __init__(self, given=None):
        note("given", given)
        self.attribute = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        if self.attribute is not None:
            note("set", self.attribute)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 0.0, self.steps == 64, False, {}


class Passing(hpcrl.Callback):
    def __init__(self, value=None):
        self.value = value

    def on_start(self, run):
        run.set_env(attribute=self.value)


class Noting(gymnasium.Wrapper):
    def __init__(self, env, value=None):
        super().__init__(env)
        self.value = value
