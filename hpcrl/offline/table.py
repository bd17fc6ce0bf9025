"""Defines `Table`, the arrays of one episode or of a flat file, which have a row for each step."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hpcrl.core.errors import HpcrlError, InputError, require
from hpcrl.envs import MASK, Arrays, Spec
from hpcrl.offline import layout
from hpcrl.offline.arrays import Array, ArrayFile, take
from hpcrl.offline.layout import Layout

MAX_STEPS = 10**9  # in all of a run's datasets
NOW, NEXT = "now/", "next/"  # prefixes of the observation fields among a step's arrays


class Table:
    """Reads rows as the file has them, and names the array that is at fault if it cannot."""

    def __init__(self, file: ArrayFile, its_layout: Layout, number: str, spec: Spec) -> None:
        self.layout = its_layout
        self.spec = spec
        self._file = file
        self._number = number
        self._found: dict[str, Array | None] = {}
        self.steps = self.array(layout.of_action(spec.actions.parts[0])).shape[0]

    def find(self, name: str) -> Array | None:
        if name not in self._found:
            self._found[name] = self._file.get(self.layout.path(name, self._number))
        return self._found[name]

    def array(self, name: str) -> Array:
        array = self.find(name)
        if array is None or not array.shape:
            group = self.layout.path(name, self._number)
            while group and not self._file.names(group):
                group = group.rpartition("/")[0]
            raise self.fault(name, f"is missing. There are: {', '.join(self._file.names(group)[:20])}")
        return array

    def fault(self, name: str, text: str) -> InputError:
        return self._file.fault(self.layout.path(name, self._number), text)

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, HpcrlError) as error:
            cause = str(error).replace("The env gave", "it has").partition(". Correct")[0]
            raise self.fault(name, f"is damaged or does not suit the env: {cause}") from None

    def check(self, *, needs_rewards: bool) -> None:
        """Checks the arrays' shapes against each other and the env, and reads no values."""
        if self.steps > MAX_STEPS:
            raise self.fault(
                "actions", f"has {self.steps:,} steps, and the limit is {MAX_STEPS:,}. Use fewer"
            )
        for part in self.spec.actions.parts:
            self._require_size(layout.of_action(part), part.shape)
        for key, field in self.spec.fields.items():
            name = self.layout.of_field(field)
            if key != MASK or self.find(name) is not None:
                self._require_field(name, key, extra=1)
            if self.find(next_name := self.layout.next_of(name)) is not None:
                self._require_field(next_name, key)
        for name in layout.WEIGHTS, *self.layout.flags:
            if (array := self.find(name)) is not None and array.shape:
                self._require_size(name, ())
        if needs_rewards:
            self._require_size("rewards", (self.spec.reward_channels,))
            flags = self.layout.among(layout.TERMINATIONS + layout.DONES) or layout.TERMINATIONS
            if self.find(flags[0]) is None:
                raise self.fault(
                    flags[0], "is missing. Offline RL must know which steps end the task, so add those flags"
                )
        elif self.find("rewards") is not None:
            self._shape_of_steps("rewards")

    def _shape_of_steps(self, name: str, extra: int = 0) -> tuple[int, ...]:
        shape = self.array(name).shape
        if not self.steps <= shape[0] <= self.steps + extra:
            raise self.fault(name, f"has {shape[0]:,} steps, but the actions have {self.steps:,}")
        return shape[1:]

    def _require_size(self, name: str, wanted: tuple[int, ...]) -> None:
        if math.prod(shape := self._shape_of_steps(name)) != math.prod(wanted):
            raise self.fault(name, f"has steps of shape {shape}, but the env's is {wanted}")

    def _require_field(self, name: str, key: str, extra: int = 0) -> None:
        field, array = self.spec.fields[key], self.array(name)
        if (shape := self._shape_of_steps(name, extra)) != field.shape and not _is_jpeg(array, field.shape):
            raise self.fault(name, f"has steps of shape {shape}, but the env's is {field.shape}")
        if field.dtype == "uint8" and array.dtype.kind == "f":
            raise self.fault(name, f"holds {array.dtype}, but the env's holds uint8")

    def values(self, name: str, rows: np.ndarray) -> np.ndarray:
        array = self.array(name)
        with self.blaming(name):
            return take(array, rows)

    def frames(self, name: str, key: str, rows: np.ndarray) -> np.ndarray:
        """Returns rows of an array that holds the observation field `key`, checked against its space."""
        values = self.values(name, rows)
        with self.blaming(name):
            is_encoded = values.shape[1:] != self.spec.fields[key].shape
            return self.spec.checked(key, _decoded(values) if is_encoded else values)

    def flagged(self, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """Returns whether any of some flags is set in each row."""
        found = np.zeros(len(rows), bool)
        for name in names:
            if (array := self.find(name)) is None:
                continue
            if array.shape:
                values = self.values(name, rows).reshape(-1)
                if len(others := values[(values != 0) & (values != 1)]):
                    raise self.fault(name, f"holds {others[0]}. Give 1 or True where it holds, and else 0")
                found |= values != 0
            else:  # d3rlpy has one flag for a whole episode
                found |= (rows == self.steps - 1) & bool(array[()])
        return found

    def observations(self, rows: np.ndarray, following: np.ndarray) -> Arrays:
        """Returns what some steps saw, what they led to, and whether the file `has_next` for them.

        `following` is the row of each step's successor, or its own if it has none.
        """
        read = {"has_next": np.ones(len(rows), bool)}
        for key, field in self.spec.fields.items():
            name = self.layout.of_field(field)
            if (array := self.find(name)) is None:  # only a mask may be missing
                read[NOW + key] = read[NEXT + key] = np.ones((len(rows), *field.shape), field.dtype)
            elif self.find(next_name := self.layout.next_of(name)) is not None:
                read[NOW + key] = self.frames(name, key, rows)
                read[NEXT + key] = self.frames(next_name, key, rows)
            else:
                after = np.where(rows == self.steps - 1, array.shape[0] - 1, following)
                both, places = np.unique(np.concatenate([rows, after]), return_inverse=True)
                frames = self.frames(name, key, both)[places]
                read[NOW + key], read[NEXT + key] = frames[: len(rows)], frames[len(rows) :]
                if key != MASK:
                    read["has_next"] &= after != rows
        return read


def _is_jpeg(array: Array, shape: tuple[int, ...]) -> bool:
    """Returns whether the array holds each image as the bytes of a JPEG file, as Minari's do."""
    return (
        len(shape) > 1
        and len(array.shape) <= 2
        and array.shape[0] > 0
        and np.asarray(array[0]).tobytes()[:2] == b"\xff\xd8"
    )


def _decoded(files: np.ndarray) -> np.ndarray:
    image = require("PIL.Image", "minari", "A Minari dataset of images")
    return np.stack([np.asarray(image.open(io.BytesIO(file.tobytes()), formats=["JPEG"])) for file in files])
