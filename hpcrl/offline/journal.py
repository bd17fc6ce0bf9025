"""Lets a dataset file change from one whole state to the next, though its writer is killed or out of space.

HDF5 takes several writes to add an episode, and the file is damaged between them. So they are held back until
a commit. That appends the new bytes and a journal of the changes to old bytes, then makes those changes, and
then cuts the journal off. A file that still ends in a journal is read with the journal's changes.
"""

import contextlib
import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import msgspec

_MAGIC = b"hpcrl journal 1\n"
_TRAILER = struct.Struct(f"<QI{len(_MAGIC)}s")  # the journal's length and checksum

Changes = list[tuple[int, bytes]]  # each an offset and the bytes there, oldest first


class JournaledFile(io.RawIOBase):
    """A file object for h5py, whose writes stay in memory until `commit`.

    So HDF5 never meets a full disk, on which it may crash.
    """

    def __init__(self, path: Path, mode: str) -> None:
        self._file = io.FileIO(path, mode)
        self._size = self._committed_size = os.fstat(self._file.fileno()).st_size
        self._position = 0
        self.changes = self._read_journal()

    def _read_journal(self) -> Changes:
        end = self._size - _TRAILER.size
        trailer = os.pread(self._file.fileno(), _TRAILER.size, max(end, 0))
        if len(trailer) < _TRAILER.size:
            return []
        length, checksum, magic = _TRAILER.unpack(trailer)
        if magic != _MAGIC or length > end:
            return []
        journal = os.pread(self._file.fileno(), length, end - length)
        return msgspec.msgpack.decode(journal, type=Changes) if zlib.crc32(journal) == checksum else []

    def close(self) -> None:
        if hasattr(self, "_file"):  # Python also closes an object that failed to open
            self._file.close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        target[:] = self._bytes_at(self._position, len(target))
        self._position += len(target)
        return len(target)

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        self.changes.append((self._position, data))
        self._position += len(data)
        self.truncate(self._position)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        """Only extends the file. HDF5 ignores bytes past its own end."""
        self._size = max(self._size, size or 0)
        return self._size

    def _bytes_at(self, start: int, count: int) -> bytearray:
        found = bytearray(count)
        os.preadv(self._file.fileno(), [found], start)
        for offset, data in self.changes:
            first, last = max(start, offset), min(start + count, offset + len(data))
            if first < last:
                found[first - start : last - start] = data[first - offset : last - offset]
        return found

    def commit(self) -> None:
        """Stores all writes since the last commit. If it raises `OSError`, commit no more."""
        old_size = self._committed_size
        overwrites = [(at, data[: old_size - at]) for at, data in self.changes if at < old_size]
        journal = msgspec.msgpack.encode(overwrites)
        tail = self._bytes_at(old_size, self._size - old_size)
        tail += journal + _TRAILER.pack(len(journal), zlib.crc32(journal), _MAGIC)
        try:
            self._store(old_size, tail)
            # NFS reports a full disk only when a descriptor is closed, and old bytes must not change then.
            os.close(os.dup(self._file.fileno()))
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(old_size)
            raise
        for offset, data in overwrites:
            self._store(offset, data)
        self._file.truncate(self._size)
        self._committed_size = self._size
        self.changes = []

    def _store(self, offset: int, data: bytes | bytearray) -> None:
        stored = 0
        while stored < len(data):
            stored += os.pwrite(self._file.fileno(), memoryview(data)[stored:], offset + stored)
