"""Writes episodes to an HDF5 file. Readers see each one completely or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from hpcrl.core.errors import InputError, RunError
from hpcrl.envs import Arrays, Spec
from hpcrl.offline import layout
from hpcrl.offline.journal import JournaledFile
from hpcrl.spaces import trees

_CHUNK_STEPS = 16  # the steps in a chunk of images; few, because a reader unpacks whole chunks
_CHUNK_BYTES = 16 << 10  # the size of a chunk of smaller steps


class EpisodeWriter:
    """A writer that appends episodes to an open file and counts them and their steps."""

    def __init__(self, path: Path, storage: JournaledFile, file: h5py.File, spec: Spec) -> None:
        self._path = path
        self._storage = storage
        self._file = file
        self._spec = spec
        self.episodes = self.steps = 0

    def add(
        self, observations: Arrays, actions: np.ndarray, rewards: np.ndarray, *, terminated: bool
    ) -> None:
        """Appends an episode of T actions, T rewards and T + 1 observations."""
        spec, count = self._spec, len(actions)
        is_last, in_env = np.arange(count) == count - 1, spec.actions.for_env(actions)
        arrays = {
            **{layout.MINARI.of_field(field): observations[name] for name, field in spec.fields.items()},
            **{layout.of_action(part): trees.pick(in_env, part.path) for part in spec.actions.parts},
            "rewards": rewards if spec.reward_channels > 1 else rewards[:, 0],
            "terminations": is_last & terminated,
            "truncations": is_last & (not terminated),
        }
        group = self._file.create_group(f"episode_{self.episodes}")
        for name, array in arrays.items():
            group.create_dataset(name, data=array, **_compression(array))
        self.commit()
        self.episodes += 1
        self.steps += count

    def commit(self) -> None:
        """Stores all that has been added to the file, or else none of it."""
        if self._file:  # it is open
            self._file.flush()
        try:
            self._storage.commit()
        except OSError as error:
            kept = f"It keeps the {self.episodes:,} episodes before that. " if self.episodes else ""
            raise RunError(
                f"Cannot write {self._path}: {error.strerror}. {kept}Free some space or choose another "
                "place, and record the rest to another file."
            ) from None


def _compression(array: np.ndarray) -> dict[str, Any]:
    if array.nbytes < _CHUNK_BYTES // 4:  # an index of chunks would take more than it saves
        return {}
    steps = min(len(array), max(_CHUNK_STEPS, _CHUNK_BYTES // array[0].nbytes))
    return {"chunks": (steps, *array.shape[1:]), "compression": "gzip", "shuffle": array.itemsize > 1}


@contextlib.contextmanager
def writing(path: Path, spec: Spec, env: str) -> Iterator[EpisodeWriter]:
    """Creates a dataset file and yields its writer. It refuses to overwrite an existing file."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Name another file: algo.dataset may be a list of several.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        storage = JournaledFile(path, "x+")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    with storage:
        with h5py.File(storage, "w") as file:
            file.attrs.update(hpcrl_format=layout.FORMAT, env=env, spec=msgspec.json.encode(spec).decode())
            writer = EpisodeWriter(path, storage, file, spec)
            try:
                writer.commit()
            except RunError:
                path.unlink()  # it is empty, and would stand in the way of another try
                raise
            yield writer
        writer.commit()
