"""Flattens action spaces to discrete parts followed by continuous parts, and converts actions both ways."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from msgspec import Struct

from hpcrl.core.errors import InputError
from hpcrl.spaces import trees

MAX_BOX_OPTIONS = 1024  # for each element of a Box of integers, which is treated as a discrete choice


class Scaling(NamedTuple):
    """The env's value of each element is the policy's times `scale`, plus `offset`, within the limits."""

    scale: np.ndarray
    offset: np.ndarray
    low: np.ndarray  # infinite where there is no bound
    high: np.ndarray


class ActionPart(Struct, frozen=True, kw_only=True):
    """One leaf of an action space.

    A discrete leaf has each element's number of options in `choices` and its first value in `start`. A
    continuous leaf has each element's bounds in `low` and `high`.
    """

    path: trees.Path
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    low: tuple[float | None, ...] = ()  # None where the box is not bounded
    high: tuple[float | None, ...] = ()
    kind: str = ""  # the name of Gymnasium's class for the space; weights of format 1 may lack it

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low, float), np.array(self.high, float)  # None becomes NaN

    def scaling(self) -> Scaling:
        """Returns the numbers with which code in tensors does what `for_env` does."""
        if self.choices:
            start = np.array(self.start)
            return Scaling(np.ones_like(start), start, start, start + self.choices - 1)
        low, high = self.bounds()
        scale, offset = np.nan_to_num((high - low) / 2, nan=1), np.nan_to_num((high + low) / 2)
        return Scaling(scale, offset, np.fmax(low, -np.inf), np.fmin(high, np.inf))

    def for_env(self, values: np.ndarray) -> np.ndarray:
        """Converts a batch of the policy's values to the env's, scaling and clipping continuous ones."""
        if self.choices:
            values = values + self.start if any(self.start) else values
        else:
            low, high = self.bounds()
            values = np.where(np.isnan(low + high), values, low + (values + 1) / 2 * (high - low))
            values = np.fmin(np.fmax(values, low), high)
        return values.astype(self.dtype).reshape(len(values), *self.shape)

    def each(self, values: np.ndarray) -> list[Any]:
        """Splits a batch of the env's values into members of the type that the space's `sample` gives."""
        return list(values) if self.shape or self.choices else [np.array(value) for value in values]

    def matches(self, other: "ActionPart") -> bool:
        """Returns whether a policy's values mean the same action in both parts."""
        ours, theirs = (
            (trees.name_of("", one.path), one.shape, one.choices, one.start) for one in (self, other)
        )
        return ours == theirs and np.allclose(self.bounds(), other.bounds(), equal_nan=True)

    def from_env(self, values: np.ndarray) -> np.ndarray:
        """Converts a batch of the env's values to the policy's, [N, elements]."""
        values = np.asarray(values).reshape(len(values), math.prod(self.shape))
        if self.choices:
            return values - self.start
        low, high = self.bounds()
        return np.where(np.isnan(low + high), values, 2 * (values - low) / np.fmax(high - low, 1e-12) - 1)


class Link(Struct, frozen=True):
    """What one column of an action points at, and which earlier choice it depends on."""

    column: int
    after: int | None = None  # a discrete column. This one also depends on all that that one depends on.
    used_for: tuple[int, ...] | None = None  # the options of `after` with which it counts; None for all
    present: str | None = None  # a pointer's: the name of the field that flags its set's entities
    plain_options: int = 0  # a pointer's first options, which are not entities
    agent: int | None = None  # in a team: the row of that field

    def is_used_for(self, option: int) -> bool:
        return self.used_for is None or option in self.used_for


class Actions(Struct, frozen=True, dict=True):
    """An action space, flattened to K discrete parts (`choices`) and then D continuous ones (`numbers`).

    A discrete part counts its options from 0. For a bounded continuous part, [-1, 1] spans the env's range. A
    batch of N actions is int64 [N] if K is 1 and D is 0, int64 [N, K] for other K if D is 0, and otherwise
    float32 [N, K + D].

    A part that depends on earlier ones has a context for each series of their options. Masks and a policy's
    outputs then have its options, or its mean, once for each context.
    """

    parts: tuple[ActionPart, ...]
    links: tuple[Link, ...] = ()  # each comes later than that of its `after`

    @classmethod
    def of(cls, space: spaces.Space) -> "Actions":
        actions = cls(tuple(_part(path, leaf) for path, leaf in trees.leaves(space, "action")))
        if not actions.outputs:
            raise InputError(f"The env's action is {space}, which leaves nothing to choose.")
        return actions

    def matches(self, other: "Actions") -> bool:
        return len(self.parts) == len(other.parts) and all(map(ActionPart.matches, self.parts, other.parts))

    @functools.cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of options of each of the K discrete parts."""
        return tuple(count for part in self.parts for count in part.choices)

    @functools.cached_property
    def numbers(self) -> int:
        """D, the number of continuous dimensions."""
        return sum(len(part.low) for part in self.parts)

    def link(self, column: int) -> Link:
        return next((link for link in self.links if link.column == column), Link(column))

    @functools.cached_property
    def is_dependent(self) -> bool:
        return any(link.after is not None for link in self.links)

    @functools.cached_property
    def contexts(self) -> tuple[int, ...]:
        """Returns the number of contexts of each of the K + D parts."""
        counts = [1] * (len(self.choices) + self.numbers)
        for link in self.links:
            if link.after is not None:
                counts[link.column] = counts[link.after] * self.choices[link.after]
        return tuple(counts)

    @functools.cached_property
    def widths(self) -> tuple[int, ...]:
        """Returns the number of flags that each discrete part has in a mask."""
        return tuple(options * self.contexts[column] for column, options in enumerate(self.choices))

    @functools.cached_property
    def options(self) -> int:
        """Returns the size of a mask."""
        return sum(self.widths)

    @functools.cached_property
    def means(self) -> int:
        """Returns the number of a policy's outputs that are for continuous parts."""
        return sum(self.contexts[len(self.choices) :])

    @property
    def outputs(self) -> int:
        """The width of a policy's output: a logit for each option, and a mean for each dimension."""
        return self.options + self.means

    @functools.cached_property
    def is_discrete(self) -> bool:
        """Whether an action is a single discrete choice, as in Gymnasium's `Discrete`."""
        return len(self.choices) == 1 and not self.numbers

    @property
    def is_bounded(self) -> bool:
        """Whether every continuous dimension has a lower and an upper bound."""
        return all(None not in (*part.low, *part.high) for part in self.parts)

    @functools.cached_property
    def columns(self) -> list[slice]:
        """Returns the slice of the K + D columns that each of `parts` occupies."""
        next_free, found = {True: 0, False: len(self.choices)}, []
        for part in self.parts:
            start = next_free[bool(part.choices)]
            next_free[bool(part.choices)] = stop = start + math.prod(part.shape)
            found.append(slice(start, stop))
        return found

    def __str__(self) -> str:
        choices = f"choices among {', '.join(map(str, self.choices))}" if self.choices else ""
        low, high = np.hstack([part.bounds() for part in self.parts])
        span = (
            f"from {low.min():g} to {high.max():g}" if self.numbers and self.is_bounded else "and unbounded"
        )
        numbers = f"{self.numbers} continuous {span}"
        return " and ".join(filter(None, [choices, numbers if self.numbers else ""]))

    def joined(self, choices: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Returns a batch of actions from its discrete parts, [N, K], and continuous parts, [N, D]."""
        if self.numbers:
            return np.concatenate([choices, numbers], 1, dtype=np.float32)
        return (choices[:, 0] if self.is_discrete else choices).astype(np.int64, copy=False)

    def _leaves(self, actions: np.ndarray) -> list[tuple[trees.Path, np.ndarray]]:
        table = actions.reshape(len(actions), -1)
        return [
            (part.path, part.for_env(table[:, at])) for part, at in zip(self.parts, self.columns, strict=True)
        ]

    def for_env(self, actions: np.ndarray) -> Any:
        """Converts a batch of actions to the nested batches that a Gymnasium vector env takes."""
        return trees.nest(self._leaves(actions))

    def each(self, actions: np.ndarray) -> list[Any]:
        """Converts a batch of actions to a list with one action for each env, in the env's own format."""
        found = [
            (path, part.each(leaf))
            for part, (path, leaf) in zip(self.parts, self._leaves(actions), strict=True)
        ]
        if not found[0][0]:
            return found[0][1]
        return [trees.nest((path, leaf[row]) for path, leaf in found) for row in range(len(actions))]

    def from_env(self, leaves: list[np.ndarray]) -> np.ndarray:
        """Returns a batch of actions from a batch of the env's values for each of `parts`.

        It raises ValueError if a discrete value is outside the space or any value is not finite.
        """
        table = np.empty((len(leaves[0]), len(self.choices) + self.numbers))
        for part, at, values in zip(self.parts, self.columns, leaves, strict=True):
            table[:, at] = part.from_env(values)
        choices, numbers = np.split(table, [len(self.choices)], 1)
        if ((choices < 0) | (choices >= self.choices) | (choices % 1 != 0)).any() or not np.isfinite(
            table
        ).all():
            raise ValueError("an action is outside the space")
        return self.joined(choices, numbers)

    def allows(self, actions: np.ndarray, mask: np.ndarray) -> bool:
        """Returns whether the mask, [N, options], allows every discrete part of every action."""
        choices = actions.reshape(len(actions), -1)[:, : len(self.choices)].astype(np.int64)
        if self.is_dependent:  # a part without any allowed option is unused, and may have any value
            flags = (self._in_context(mask, choices, column) for column in range(len(self.choices)))
            rows = np.arange(len(actions))
            return all((own[rows, choices[:, at]] | ~own.any(1)).all() for at, own in enumerate(flags))
        return bool(np.take_along_axis(mask, choices + np.cumsum((0, *self.choices[:-1])), 1).all())

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None = None) -> np.ndarray:
        """Returns `count` uniformly random actions among those that the mask, [count, options], allows."""
        if self.is_dependent:
            return self._random_in_turn(rng, np.ones((count, self.options), bool) if mask is None else mask)
        noise = rng.random((count, sum(self.choices))) + (0 if mask is None else mask)
        options = np.split(noise, np.cumsum(self.choices, dtype=int), 1)[:-1]
        choices = np.array([part.argmax(1) for part in options], np.int64).reshape(-1, count).T
        return self.joined(choices, rng.uniform(-1, 1, (count, self.numbers)))

    def _random_in_turn(self, rng: np.random.Generator, mask: np.ndarray) -> np.ndarray:
        choices = np.zeros((len(mask), len(self.choices)), np.int64)
        # A part has more contexts than its `after`, unless that has one option, which is 0 already.
        for column in sorted(range(len(self.choices)), key=self.contexts.__getitem__):
            flags = self._in_context(mask, choices, column)
            choices[:, column] = ((1 + rng.random(flags.shape)) * flags).argmax(1)
        return self.joined(choices, rng.uniform(-1, 1, (len(mask), self.numbers)))

    def _in_context(self, mask: np.ndarray, choices: np.ndarray, column: int) -> np.ndarray:
        """Returns a discrete part's flags, [N, its options], after the earlier choices."""
        context, stride, after = np.zeros(len(mask), np.int64), 1, self.link(column).after
        while after is not None:
            context += stride * choices[:, after]
            stride *= self.choices[after]
            after = self.link(after).after
        start = sum(self.widths[:column])
        table = mask[:, start : start + self.widths[column]].reshape(len(mask), -1, self.choices[column])
        return table[np.arange(len(mask)), context] != 0


def _part(path: trees.Path, space: Any) -> ActionPart:
    known = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box
    kind, name = next((one for one in known if isinstance(space, one)), None), trees.name_of("action", path)
    if kind is None:
        raise InputError(
            f"The env's {name} is {space}. Wrap it so that it is Discrete, MultiDiscrete, MultiBinary or a "
            "Box, or a Dict or Tuple with one or more of these."
        )
    part = functools.partial(
        ActionPart, path=path, shape=space.shape, dtype=str(space.dtype), kind=kind.__name__
    )
    if kind is spaces.Box and np.issubdtype(space.dtype, np.floating):
        low, high = (
            tuple(float(x) if abs(float(x)) < 1e30 else None for x in bound.flat)
            for bound in (space.low, space.high)
        )
        return part(low=low, high=high)
    if kind is spaces.Box:
        counts, start = space.high.astype(float) - space.low.astype(float) + 1, space.low
        if (counts > MAX_BOX_OPTIONS).any():
            raise InputError(
                f"The env's {name} is {space}. An element of a Box of integers may take at most "
                f"{MAX_BOX_OPTIONS:,} values. Narrow its bounds, or make it a Box of floats."
            )
    elif kind is spaces.MultiBinary:
        counts, start = np.full(space.shape, 2), np.zeros(space.shape)
    else:
        counts, start = space.n if kind is spaces.Discrete else space.nvec, space.start
    return part(choices=tuple(map(int, np.ravel(counts))), start=tuple(map(int, np.ravel(start))))
