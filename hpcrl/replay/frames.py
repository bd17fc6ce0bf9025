"""Stores one observation field of a batch of unrolls, uncompressed or, for uint8 images, compressed."""

from collections.abc import Mapping
from typing import Self

import lz4.block
import numpy as np

from hpcrl.envs import Arrays, Field

# Neighbouring frames are nearly equal, so a block of eight is little larger than one frame, and a
# transition still lies within two blocks.
BLOCK = 8

Rows = np.ndarray | slice


class PlainFrames:
    """The frames of a batch of unrolls in one uncompressed array."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data  # [unrolls, frames, ...]; a row's tail may be unused

    def windows(self, rows: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        """Returns `length` consecutive frames from each row and start, [N, length, ...]."""
        return self.data[rows[:, None], starts[:, None] + np.arange(length)]

    def take(self, rows: Rows) -> "PlainFrames":
        return PlainFrames(self.data[rows])

    def blank(self, unrolls: int, frames: int) -> "PlainFrames":
        return PlainFrames(np.zeros((unrolls, frames, *self.data.shape[2:]), self.data.dtype))

    def put(self, rows: Rows, other: Self) -> None:
        self.data[rows, : other.data.shape[1]] = other.data

    def unpacked(self) -> "PlainFrames":
        return self

    def to_arrays(self, used: int) -> Arrays:
        return {"data": self.data[:, :used]}

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class PackedFrames:
    """The uint8 frames of a batch of unrolls, in lz4 blocks of `BLOCK` frames.

    The collector compresses them once, and replay and checkpoints keep the same bytes.
    """

    def __init__(self, shape: tuple[int, ...], blobs: np.ndarray, offsets: np.ndarray) -> None:
        self.shape = shape  # of one frame
        self.blobs = blobs  # [unrolls] of bytes: the blocks, end to end
        self.offsets = offsets  # [unrolls, blocks + 1]; unused blocks are empty

    @classmethod
    def pack(cls, data: np.ndarray, used: np.ndarray) -> Self:
        """Packs the first used[i] frames of each data[i]."""
        blobs = np.empty(len(data), object)
        sizes = np.zeros((len(data), 1 + _blocks(data.shape[1])), np.int32)
        for row, frames in enumerate(data):
            frames = frames[: used[row]]
            blocks = [lz4.block.compress(frames[i : i + BLOCK]) for i in range(0, len(frames), BLOCK)]
            blobs[row] = b"".join(blocks)
            sizes[row, 1 : 1 + len(blocks)] = [len(block) for block in blocks]
        return cls(data.shape[2:], blobs, sizes.cumsum(1, dtype=np.int32))

    def _block(self, row: int, block: int) -> np.ndarray:
        packed = memoryview(self.blobs[row])[self.offsets[row, block] : self.offsets[row, block + 1]]
        return np.frombuffer(lz4.block.decompress(packed), np.uint8).reshape(-1, *self.shape)

    def windows(self, rows: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        out = np.empty((len(rows), length, *self.shape), np.uint8)
        held, frames = None, out[:0]
        order = np.lexsort((starts, rows))  # so that windows which share a block unpack it once
        for i, row, start in zip(order.tolist(), rows[order].tolist(), starts[order].tolist(), strict=True):
            done = 0
            while done < length:
                block, skip = divmod(start + done, BLOCK)
                if held != (row, block):
                    held, frames = (row, block), self._block(row, block)
                count = min(length - done, BLOCK - skip)
                out[i, done : done + count] = frames[skip : skip + count]
                done += count
        return out

    def take(self, rows: Rows) -> "PackedFrames":
        return PackedFrames(self.shape, self.blobs[rows], self.offsets[rows])

    def blank(self, unrolls: int, frames: int) -> "PackedFrames":
        offsets = np.zeros((unrolls, 1 + _blocks(frames)), np.int32)
        return PackedFrames(self.shape, np.full(unrolls, b"", object), offsets)

    def put(self, rows: Rows, other: Self) -> None:
        self.blobs[rows] = other.blobs
        self.offsets[rows] = other.offsets[:, -1:]
        self.offsets[rows, : other.offsets.shape[1]] = other.offsets

    def unpacked(self) -> PlainFrames:
        rows, blocks = np.diff(self.offsets).nonzero()
        data = np.empty((len(self.blobs), (blocks.max() + 1) * BLOCK, *self.shape), np.uint8)
        for row, block in zip(rows.tolist(), blocks.tolist(), strict=True):
            frames = self._block(row, block)
            data[row, block * BLOCK : block * BLOCK + len(frames)] = frames
        return PlainFrames(data)

    def to_arrays(self, used: int) -> Arrays:
        return {
            "shape": np.array(self.shape),
            "offsets": self.offsets[:, : 1 + _blocks(used)],
            "lz4": np.frombuffer(b"".join(self.blobs), np.uint8),
        }

    @property
    def nbytes(self) -> int:
        return int(self.offsets[:, -1].sum()) + self.offsets.nbytes + self.blobs.nbytes


Frames = PlainFrames | PackedFrames


def frames_for(field: Field, data: np.ndarray, used: np.ndarray) -> Frames:
    """Stores the first used[i] frames of each data[i], compressed if they are images."""
    return PackedFrames.pack(data, used) if field.is_image and field.dtype == "uint8" else PlainFrames(data)


def frames_from_arrays(arrays: Mapping[str, np.ndarray]) -> Frames:
    if "data" in arrays:
        return PlainFrames(arrays["data"])
    sizes = arrays["offsets"][:, -1].astype(np.int64)
    blobs = np.empty(len(sizes), object)
    for row, end in enumerate(sizes.cumsum()):
        blobs[row] = arrays["lz4"][end - sizes[row] : end].tobytes()
    return PackedFrames(tuple(arrays["shape"].tolist()), blobs, arrays["offsets"])


def _blocks(frames: int) -> int:
    return -(-frames // BLOCK)
