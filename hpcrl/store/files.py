"""Holds atomic writes that only a run's current owner can make, and reads that check a file's format."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hpcrl.core.errors import InputError, RunError
from hpcrl.core.retry import Retry

T = TypeVar("T")

FORMAT = 1  # of every file in a run directory but the manifests of checkpoints
_NFS_DELAY = 150.0  # seconds; NFS may hide a new file for a minute


class Superseded(RunError):
    """The error for a process whose run has been taken over by a newer generation."""

    def __init__(self) -> None:
        super().__init__("Another coordinator has taken this run over.")


class DiskFull(RunError):
    """The error for a write that fails because the disk is full or a quota is reached."""

    pass


class Fence:
    """The right to change a run directory, which ends when a newer generation takes the run over.

    Every change is a rename into or out of a private folder, which the next owner removes. So a stale writer,
    such as one that was paused, fails, and there is no gap between checking and writing.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def check(self) -> None:
        """Raises `Superseded` if the fence has been revoked."""
        if not self.folder.is_dir():
            raise Superseded

    def write(self, path: Path, data: bytes | memoryview, *, durable: bool = True) -> None:
        """Replaces the file atomically. With `durable`, it also waits until the data is on disk."""
        draft = self.folder / uuid.uuid4().hex
        try:
            with self.guarding(path):
                with draft.open("wb") as file:
                    file.write(data)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
                if durable:
                    _sync_folder(path.parent)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def move_in(self, path: Path) -> Path:
        """Moves a file or folder into the fence's private folder, and returns its new path."""
        with self.guarding(path):
            return path.rename(self.folder / uuid.uuid4().hex)

    def remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            seized = self.move_in(path)
            if seized.is_dir():
                shutil.rmtree(seized, ignore_errors=True)
            else:
                seized.unlink()

    def delegate(self, name: str) -> "Fence":
        """Returns a fence for one attempt of a unit, which is revoked together with this fence.

        `name` has the form UNIT.ATTEMPT. The fences of the unit's earlier attempts are revoked.
        """
        for earlier in self.folder.glob(f"{name.rpartition('.')[0]}.*"):
            self.remove(earlier)
        with self.guarding(self.folder):
            (self.folder / name).mkdir()
        return Fence(self.folder / name)

    @contextlib.contextmanager
    def guarding(self, path: Path) -> Iterator[None]:
        """Turns an `OSError` in the block into `Superseded` or `DiskFull`, if one of those is the cause."""
        try:
            yield
        except OSError as error:
            self.check()
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DiskFull(
                    f"The disk is full: cannot write {path} ({error.strerror}). "
                    "The last checkpoint is intact. Free some space, then `hpcrl resume`."
                ) from None
            raise


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


class _Versioned(msgspec.Struct):
    format: int


def require_known_format(version: int, path: Path, newest: int = FORMAT) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format {version}, but this hpcrl reads formats up to {newest}. Upgrade hpcrl."
        )


def read_json(path: Path, kind: type[T], newest: int = FORMAT) -> T:
    """Reads a JSON file as `kind`.

    Raises `msgspec.DecodeError` if the file is damaged, and `InputError` if its format is above `newest`.
    """
    data = path.read_bytes()
    try:
        require_known_format(msgspec.json.decode(data, type=_Versioned).format, path, newest)
        return msgspec.json.decode(data, type=kind)
    except UnicodeDecodeError as error:
        raise msgspec.DecodeError(str(error)) from None


def await_path(path: Path) -> Path:
    """Waits until a file that another node has written is visible here, and returns its path."""
    for _ in Retry(0.2).attempts(_NFS_DELAY):
        if path.exists():
            return path
        for folder in reversed(path.parents[:4]):  # listing makes NFS ask the server again
            with contextlib.suppress(OSError):
                list(folder.iterdir())
    raise RunError(f"{path} did not appear. Put the run directory where every node can see it.")
