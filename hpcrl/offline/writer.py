"""Writes episodes, each whole or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from hpcrl.core.errors import InputError
from hpcrl.envs import Arrays, Spec
from hpcrl.offline import layout
from hpcrl.spaces import trees

_CHUNK_STEPS = 16  # of images; a reader unpacks whole chunks for a window
_CHUNK_BYTES = 16 << 10  # of anything smaller


class EpisodeWriter:
    def __init__(self, file: h5py.File, spec: Spec) -> None:
        self._file, self._spec = file, spec
        self.episodes = self.steps = 0

    def add(
        self, observations: Arrays, actions: np.ndarray, rewards: np.ndarray, *, terminated: bool
    ) -> None:
        """T actions and rewards, with T + 1 observations."""
        spec, count = self._spec, len(actions)
        is_last, in_env = np.arange(count) == count - 1, spec.actions.for_env(actions)
        arrays = {
            **{layout.of_field(field): observations[name] for name, field in spec.fields.items()},
            **{layout.of_action(part): trees.pick(in_env, part.path) for part in spec.actions.parts},
            "rewards": rewards if spec.reward_channels > 1 else rewards[:, 0],
            "terminations": is_last & terminated,
            "truncations": is_last & (not terminated),
        }
        # Until it has a name, the group is out of every reader's sight. So a kill leaves no half episode.
        group = self._file.create_group(None)
        for name, array in arrays.items():
            group.create_dataset(name, data=array, **_compression(array))
        self._file.flush()
        self._file[f"episode_{self.episodes}"] = group
        self._file.flush()
        self.episodes, self.steps = self.episodes + 1, self.steps + count


def _compression(array: np.ndarray) -> dict[str, Any]:
    if array.nbytes < _CHUNK_BYTES // 4:  # an index of chunks would take more than it saves
        return {}
    steps = min(len(array), max(_CHUNK_STEPS, _CHUNK_BYTES // array[0].nbytes))
    return {"chunks": (steps, *array.shape[1:]), "compression": "gzip", "shuffle": array.itemsize > 1}


@contextlib.contextmanager
def writing(path: Path, spec: Spec, env: str) -> Iterator[EpisodeWriter]:
    if path.exists():
        raise InputError(f"{path} exists. Name another file: algo.dataset may be a list of several.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = h5py.File(path, "x", locking=False)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    with file:
        file.attrs.update(hpcrl_format=layout.FORMAT, env=env, spec=msgspec.json.encode(spec).decode())
        file.flush()
        yield EpisodeWriter(file, spec)
