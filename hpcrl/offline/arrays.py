"""Gives the arrays of an HDF5 or .npz file by their names, without reading more than is asked for."""

import contextlib
import functools
import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from hpcrl.core.errors import InputError
from hpcrl.offline.journal import JournaledFile
from hpcrl.store.datasets import minari_folder

_GAP_BYTES = 32 << 10  # reading through a gap of this size takes no longer than a second read
_SMALL_BYTES = 16 << 10  # an array of up to this size is read whole


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any) -> Any: ...


class ArrayFile(ABC):
    """A file of arrays, whose names may have slashes. It opens again if it is used after `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def get(self, name: str) -> Array | None: ...

    @abstractmethod
    def names(self, group: str = "") -> list[str]:
        """Returns the names of the arrays and groups in a group, or none if there is no such group."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {}

    def fault(self, name: str, text: str) -> InputError:
        return InputError(f"algo.dataset: in {self.path}, {name} {text}.")


class _Hdf5Array:
    """An array of an HDF5 file. h5py's own class takes longer to set up than a small one to read."""

    def __init__(self, identifier: h5py.h5d.DatasetID) -> None:
        self._identifier = identifier
        self.shape = identifier.shape or ()

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return self._identifier.dtype

    @functools.cached_property
    def _values(self) -> Any:
        if self.dtype.hasobject or math.prod(self.shape) * self.dtype.itemsize > _SMALL_BYTES:
            return h5py.Dataset(self._identifier, readonly=True)
        values = np.empty(self.shape, self.dtype)
        self._identifier.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        return values

    def __getitem__(self, rows: Any) -> Any:
        return self._values[rows]


class _Hdf5File(ArrayFile):
    @functools.cached_property
    def _file(self) -> h5py.File:
        try:
            storage = JournaledFile(self.path, "r")
            if storage.changes:  # its recording was killed while it added an episode
                return h5py.File(storage, "r")
            storage.close()
            return h5py.File(self.path, "r", locking=False)  # cluster file systems may lack locks
        except OSError as error:
            text = f"cannot be read as HDF5 or .npz ({error}). Pickles are never read"
            if "truncated" in str(error):
                text = "is truncated. Copy it again"
            raise InputError(f"algo.dataset: {self.path} {text}.") from None

    def get(self, name: str) -> Array | None:
        try:
            return _Hdf5Array(h5py.h5d.open(self._file.id, name.encode()))
        except (KeyError, ValueError):
            return None

    def names(self, group: str = "") -> list[str]:
        try:
            found = self._file.get(group or "/")
            return list(found) if isinstance(found, h5py.Group) else []
        except RuntimeError as error:
            raise self.fault(
                "the list of episodes", f"is damaged ({error}). Copy or record it again"
            ) from None

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._file.attrs

    def close(self) -> None:
        if "_file" in vars(self):
            self._file.close()
            del self._file


class _NpzArray:
    """An array of a .npz file. Its header gives its shape, and its first use loads all of it."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._path = str(archive.filename)
        self._member = member
        self.values: np.ndarray | None = None
        with archive.open(member) as file:
            is_first_format = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_first_format
                else np.lib.format.read_array_header_2_0
            )
            self.shape, _, self.dtype = read(file)

    def __getitem__(self, rows: Any) -> Any:
        if self.values is None:
            try:
                with np.load(self._path, allow_pickle=False) as archive:
                    self.values = archive[self._member]
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise OSError(error) from None
            except MemoryError:
                raise OSError("it does not fit in memory. Store it as HDF5, which is read in parts") from None
        return self.values[rows]


class _NpzFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.namelist() if member.endswith(".npy")]
                self._arrays = {member.removesuffix(".npy"): _NpzArray(archive, member) for member in members}
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"algo.dataset: {path} is damaged ({error}). Copy it again.") from None

    def get(self, name: str) -> Array | None:
        array = self._arrays.get(name)
        if array and array.dtype.hasobject:
            raise self.fault(
                name,
                "holds pickled objects, which are never read. Store one array of numbers with a row for each "
                f"step, or one for each key of a dict, as {name}/KEY",
            )
        return array

    def names(self, group: str = "") -> list[str]:
        prefix = f"{group}/" if group else ""
        within = [name.removeprefix(prefix) for name in self._arrays if name.startswith(prefix)]
        return sorted({name.partition("/")[0] for name in within})

    def close(self) -> None:
        for array in self._arrays.values():
            array.values = None


def open_arrays(path: Path) -> ArrayFile:
    """Opens a file, or the HDF5 file in a Minari dataset's folder."""
    for file in path, path / "main_data.hdf5", path / "data/main_data.hdf5":
        with contextlib.suppress(PermissionError):
            if file.is_file():
                return _NpzFile(file) if file.suffix == ".npz" else _Hdf5File(file)
    if path.is_dir():
        raise InputError(
            f"algo.dataset: {path} has no main_data.hdf5, as a Minari dataset in HDF5 would. For the files "
            f"in a folder, give a glob such as {path.name}/*.h5."
        )
    raise InputError(
        f"algo.dataset: {path} does not exist, matches no file, and is not the id of a Minari dataset in "
        f"{minari_folder()}. Check the path, or download the dataset."
    )


def take(array: Array, rows: np.ndarray) -> np.ndarray:
    """Returns `array[rows]`, from one read for each run of rows that lie close together."""
    gap = _GAP_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    low, high = int(rows.min()), int(rows.max()) + 1
    if high - low <= len(rows) + gap:
        return array[low:high][rows - low]
    wanted, places = np.unique(rows, return_inverse=True)
    # A run also ends at each multiple of its longest span, which bounds the memory that it takes.
    breaks = (np.diff(wanted) > gap + 1) | (np.diff(wanted // (1024 * (gap + 1))) > 0)
    runs = np.split(wanted, 1 + np.flatnonzero(breaks))
    return np.concatenate([array[int(run[0]) : int(run[-1]) + 1][run - run[0]] for run in runs])[places]
