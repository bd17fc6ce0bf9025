"""Holds the code that saves a rank's replay as HDF5 segments, each written once as the replay fills."""

import io
import uuid
from collections.abc import Callable, Iterator, Sequence

import h5py
import numpy as np

from hpcrl.envs import Arrays
from hpcrl.replay import PackedUnrolls, Pinned, Storage
from hpcrl.store.checkpoints import Checkpoints, Damaged, SavedReplay, SegmentRows
from hpcrl.store.files import FORMAT, Fence

# Bounds what is left to write at a checkpoint, and the memory that loading needs beside the replay.
SEGMENT_BYTES = 16 << 20


def disk_bytes(replay_bytes: float, ranks: int, keep: int) -> float:
    """Returns the most that the segments of a replay of that size take, with `keep` checkpoints.

    If the replay turns over between saves, each checkpoint has a whole copy, and so has the next one. A copy
    includes the overwritten part of each rank's oldest segment.
    """
    return (keep + 1) * (replay_bytes + min(replay_bytes, ranks * 2 * SEGMENT_BYTES))


class ReplayArchive:
    """The saved copy of one rank's replay. It calls `keep_alive` after each segment written or loaded."""

    def __init__(
        self, replay: Storage | Pinned, store: Checkpoints, fence: Fence, keep_alive: Callable[[], None]
    ) -> None:
        self._replay = replay
        self._store = store
        self._fence = fence
        self._keep_alive = keep_alive
        self._pieces: list[SegmentRows] = []  # consecutive unrolls that end just before number `_saved`
        self._saved = 0
        self._spilled: set[str] = set()  # the segments that no manifest can list, as no save has had them
        self._unroll_bytes = 1.0

    def spill(self) -> None:
        """Writes the unsaved unrolls if there are enough to fill a segment."""
        unsaved = self._unsaved()
        if unsaved:
            self._unroll_bytes = self._replay.unroll_bytes(unsaved)
            # A replay that fits in one segment would be overwritten many times between checkpoints.
            if len(unsaved) * self._unroll_bytes >= SEGMENT_BYTES:
                self._write_unsaved()

    def save(self, priorities_path: str) -> SavedReplay:
        """Writes the unsaved unrolls and all priorities."""
        self.spill()
        self._write_unsaved()
        self._spilled.clear()
        priorities = {"priorities": self._replay.priorities(self._replay.held)}
        file = self._store.write(self._fence, priorities_path, to_hdf5(priorities))
        return SavedReplay(list(self._pieces), file)

    def clear(self) -> None:
        """Forgets all segments. Call it when the replay has been emptied."""
        self._saved = 0
        self._forget_overwritten()

    def _unsaved(self) -> range:
        held = self._replay.held
        return range(max(self._saved, held.start), held.stop)

    def _write_unsaved(self) -> None:
        self._forget_overwritten()
        unsaved, size = self._unsaved(), max(1, int(2 * SEGMENT_BYTES / self._unroll_bytes))
        for start in range(0, len(unsaved), size):
            rows = unsaved[start : start + size]
            data = to_hdf5(self._replay.unrolls(rows).to_arrays())
            file = self._store.write(self._fence, f"replay/{uuid.uuid4().hex}.h5", data)
            self._pieces.append(SegmentRows(file, 0, len(rows)))
            self._spilled.add(file.path)
            self._saved = rows.stop  # at each segment, because the next write may fail
            self._keep_alive()

    def _forget_overwritten(self) -> None:
        """Drops the references to overwritten unrolls, and deletes the segments that nothing else needs."""
        surplus = sum(len(piece.rows) for piece in self._pieces) - max(
            0, self._saved - self._replay.held.start
        )
        while surplus > 0:
            oldest = self._pieces.pop(0)
            if len(oldest.rows) > surplus:
                self._pieces.insert(0, oldest.part(slice(surplus, None)))
            elif oldest.segment.path in self._spilled:
                self._spilled.remove(oldest.segment.path)
                self._fence.remove(self._store.folder / oldest.segment.path)
            surplus -= len(oldest.rows)

    def load(self, shards: Sequence[SavedReplay], rank: int, ranks: int) -> list[str]:
        """Fills the replay with this rank's share, a segment at a time. Returns a message for each loss."""
        losses = []
        for piece, priorities in self._rows_of_rank(shards, rank, ranks):
            try:
                unrolls = PackedUnrolls.from_arrays(from_hdf5(self._store.read(piece.segment)))
            except Damaged as error:
                lost = len(piece.rows) * self._replay.unroll_steps
                losses.append(f"{lost:,} transitions of replay were lost: {error}")
                continue
            self._replay.add(unrolls.take(slice(piece.start, piece.stop, piece.step)), priorities)
            self._pieces.append(piece)
            self._saved = self._replay.added
            self._keep_alive()
        self._forget_overwritten()
        return losses

    def _rows_of_rank(
        self, shards: Sequence[SavedReplay], rank: int, ranks: int
    ) -> Iterator[tuple[SegmentRows, np.ndarray]]:
        """Yields the rows that this rank loads, with their priorities, oldest first.

        A rank loads its own shard. If the number of ranks has changed, the shards are merged by age, and rank
        r of N loads unrolls r, r + N, r + 2N and so on.
        """
        if len(shards) == ranks:
            shards, rank, ranks = [shards[rank]], 0, 1
        by_age = []
        for shard in shards:
            priorities, start = from_hdf5(self._store.read(shard.priorities))["priorities"], 0
            for piece in shard.pieces:
                stop = start + len(piece.rows)
                by_age.append((stop / len(priorities), piece, priorities[start:stop]))
                start = stop
        dealt = 0
        for _, piece, priorities in sorted(by_age, key=lambda item: item[0]):
            mine = slice((rank - dealt) % ranks, None, ranks)
            dealt += len(piece.rows)
            if piece.rows[mine]:
                yield piece.part(mine), priorities[mine]


def to_hdf5(arrays: Arrays) -> memoryview:
    """Returns the arrays as the bytes of an HDF5 file.

    The file is built in memory, so that HDF5 needs no file locks and never meets a full disk.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs["format"] = FORMAT
        for name, array in arrays.items():
            file[name] = array
    return buffer.getbuffer()


def from_hdf5(data: bytes) -> Arrays:
    with h5py.File(io.BytesIO(data), "r") as file:
        names: list[str] = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
