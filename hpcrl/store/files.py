"""Holds atomic writes that only a run's current owner can make, and reads that check a file's format."""

import contextlib
import errno
import os
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from hpcrl.core.errors import InputError, RunError, SiteError, Superseded
from hpcrl.core.failures import PATIENCE, is_storage_fault, patiently
from hpcrl.core.retry import Retry

T = TypeVar("T")

FORMAT = 1  # of every file in a run directory but the manifests of checkpoints
_NFS_DELAY = 150.0  # seconds; NFS may hide a new file for a minute


class DiskFull(RunError):
    """The error for a write that fails because the disk is full or a quota is reached."""


class Fence:
    """The right to change a run directory, which ends when a newer generation takes the run over.

    Every change is a rename of something that the next owner removes. So a stale writer, such as one that was
    paused, fails, and there is no gap between checking and writing.
    """

    def __init__(
        self, folder: Path, draft: Path | None = None, revoked: Callable[[], Superseded] = Superseded
    ) -> None:
        """Files are drafted in the private `folder`, except that those beside `draft` are drafted there.

        That is for files that change often, because on Lustre a rename between folders takes a global lock.
        `revoked` returns the error to raise once `folder` is gone.
        """
        self.folder, self._draft, self._revoked = folder, draft, revoked
        self._patience = 0.0
        self._keep_alive: Callable[[], None] = lambda: None

    def be_patient(self, keep_alive: Callable[[], None] = lambda: None) -> Self:
        """Makes each change wait for a fault of the file system to pass, and call `keep_alive` meanwhile."""
        self._patience, self._keep_alive = PATIENCE, keep_alive
        return self

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Makes a fault of the file system in the block raise `SiteError` without any wait."""
        before, self._patience = self._patience, 0.0
        try:
            with self.guarding(self.folder):
                yield
        finally:
            self._patience = before

    def do(self, path: Path, work: Callable[[], T]) -> T:
        """Returns the result of `work`, which uses `path` and can be repeated, with this fence's patience."""

        def guarded() -> T:
            with self.guarding(path):
                return work()

        return patiently(guarded, self._patience, lambda _: self._keep_alive())

    @property
    def is_revoked(self) -> bool:
        """Returns whether the fence is known to be gone. A file system that fails does not show that."""
        try:
            self.folder.stat()
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def check(self) -> None:
        """Raises `Superseded` if the fence has been revoked."""
        if self.is_revoked:
            raise self._revoked()

    def write(
        self, path: Path, data: bytes | memoryview, *, durable: bool = True, private: bool = False
    ) -> None:
        """Replaces the file atomically.

        With `durable`, it also waits until the data is on disk. With `private`, only this user can read it.
        """
        self.do(path, lambda: self._write(path, data, durable, private))

    def _write(self, path: Path, data: bytes | memoryview, durable: bool, private: bool) -> None:
        beside = self._draft if self._draft and self._draft.parent == path.parent else None
        draft = beside or self.folder / uuid.uuid4().hex
        try:
            if private:
                draft.unlink(missing_ok=True)  # a killed writer may have left one that others can read
                draft.touch(0o600)
            with draft.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if beside:
                self.folder.stat()  # the next owner removes this folder first, and then the draft
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
            if durable:
                _sync_folder(path.parent)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def copy(self, source: Path, path: Path) -> None:
        """Replaces the file atomically with a copy of `source`, which is never in memory as a whole."""

        def copy() -> None:
            draft = self.folder / "copy"
            shutil.copyfile(source, draft)
            with draft.open("ab") as file:
                os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)

        self.do(path, copy)

    def move_in(self, path: Path) -> Path:
        """Moves a file or folder into the fence's private folder, and returns its new path."""
        return self.do(path, lambda: path.rename(self.folder / uuid.uuid4().hex))

    def remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            seized = self.move_in(path)
            with contextlib.suppress(OSError):  # what is left goes with the fence
                shutil.rmtree(seized) if seized.is_dir() else seized.unlink()

    def delegate(self, name: str) -> "Fence":
        """Returns a fence for one attempt of a unit, which is revoked together with this fence.

        `name` has the form UNIT.ATTEMPT. The fences of the unit's earlier attempts are revoked.
        """
        for earlier in self.do(self.folder, lambda: names_in(self.folder)):
            if earlier.rpartition(".")[0] == name.rpartition(".")[0]:
                self.remove(self.folder / earlier)
        self.do(self.folder, lambda: (self.folder / name).mkdir(exist_ok=True))
        return Fence(self.folder / name)

    @contextlib.contextmanager
    def guarding(self, path: Path) -> Iterator[None]:
        """Turns an `OSError` in the block into `Superseded`, `DiskFull` or `SiteError`, if it is one."""
        try:
            yield
        except OSError as error:
            self.check()
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DiskFull(
                    f"The disk is full: cannot write {path} ({error.strerror}). "
                    "The last checkpoint is intact. Free some space, then `hpcrl resume`."
                ) from None
            if is_storage_fault(error):
                raise SiteError(f"The run directory could not be written ({error.strerror}).") from error
            raise


def names_in(folder: Path) -> list[str]:
    """Returns the names in a folder, or none if it is missing.

    Unlike `Path.glob`, it raises if the folder cannot be read, which must not look like an empty one.
    """
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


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


def read_private(path: Path) -> bytes:
    """Returns a file's bytes. Raises `InputError` if the file is private to another user."""
    try:
        return path.read_bytes()
    except PermissionError:
        if path.stat().st_uid == os.geteuid():  # then it is a fault of the site, which may pass
            raise
        raise InputError(
            f"{path} is private to its owner, as a config may hold credentials. The owner can share it with "
            f"`chmod a+r {shlex.quote(str(path.parent))}/*.json`, once the run has ended, if it holds none."
        ) from None


def read_json(path: Path, kind: type[T], newest: int = FORMAT) -> T:
    """Reads a JSON file as `kind`.

    Raises `msgspec.DecodeError` if the file is damaged, and `InputError` if its format is above `newest`.
    """
    data = read_private(path)
    try:
        require_known_format(msgspec.json.decode(data, type=_Versioned).format, path, newest)
        return msgspec.json.decode(data, type=kind)
    except UnicodeDecodeError as error:
        raise msgspec.DecodeError(str(error)) from None


def await_path(path: Path) -> Path:
    """Waits until a file that another node has written is visible here, and returns its path."""
    for _ in Retry(0.2).attempts(_NFS_DELAY):
        if os.path.exists(path):  # noqa: PTH110  # unlike Path.exists, it does not raise on ESTALE
            return path
        for folder in reversed(path.parents[:4]):  # listing makes NFS ask the server again
            with contextlib.suppress(OSError):
                list(folder.iterdir())
    raise RunError(f"{path} did not appear. Put the run directory where every node can see it.")
