"""Holds the format of checkpoints, and the code that writes, verifies and deletes them.

A checkpoint is a set of files that never change. It counts only once its manifest, which is written last,
exists.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, field

from hpcrl.core.errors import RunError
from hpcrl.core.failures import patiently
from hpcrl.store.files import Fence, names_in, read_json, to_json
from hpcrl.store.packages import note_packages
from hpcrl.store.record import PlayerState, Progress

# Format 2 adds CUDA's random state, a step count for each parameter, and the controllers' states. Format 1 is
# read as it is.
FORMAT = 2


class Damaged(RunError):
    """The error for a checkpoint file that is missing, is unreadable or fails its checksum."""

    pass


class File(Struct, frozen=True):
    """A reference to a file of a checkpoint, with its checksum."""

    path: str  # relative to the group's checkpoint folder
    crc32: int


class SegmentRows(Struct, frozen=True):
    """A range of the unrolls in one replay segment."""

    segment: File
    start: int
    stop: int
    step: int = 1

    @property
    def rows(self) -> range:
        return range(self.start, self.stop, self.step)

    def part(self, part: slice) -> "SegmentRows":
        rows = self.rows[part]
        return SegmentRows(self.segment, rows.start, rows.stop, rows.step)


class SavedReplay(Struct, frozen=True):
    """One rank's shard of one replay."""

    pieces: list[SegmentRows]  # oldest first
    priorities: File  # a row for each of their unrolls

    @property
    def unrolls(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)


class RankState(Struct, frozen=True, kw_only=True):
    """The part of a checkpoint that each rank has for itself, such as its random state and replay shard."""

    weights_digest: str
    numpy_rng: str  # JSON, whose integers may have 128 bits
    torch_rng: bytes
    cuda_rng: bytes = b""
    replay: list[SegmentRows] = []  # this and `priorities` are the first replay's `SavedReplay`
    replay_size: int | None = None
    priorities: File | None = None
    more_replays: list[SavedReplay] = []
    datasets: list[SavedReplay] = []  # with algo.dataset_share, the pinned part of each replay
    env: File | None = None  # the state of the rank's tensor env

    @property
    def replays(self) -> list[SavedReplay]:
        return [SavedReplay(self.replay, self.priorities), *self.more_replays] if self.priorities else []

    @property
    def stores(self) -> list[SavedReplay]:
        return [*self.replays, *self.datasets]

    def with_replays(self, replays: list[SavedReplay]) -> "RankState":
        if not replays:
            return self
        first, *others = replays
        return msgspec.structs.replace(
            self, replay=first.pieces, priorities=first.priorities, more_replays=others
        )


class Manifest(Struct, frozen=True, kw_only=True):
    """The list of a checkpoint's files, with the counters at which it was saved."""

    number: int
    progress: Progress
    player_state: PlayerState = field(name="stint")
    model: File
    trainer: File  # the rest of the registered state, such as optimisers and target networks
    shards: list[RankState]
    controllers: dict[str, str] = {}  # the state of each controller that has one, as JSON


class _Envelope(Struct):
    format: int
    crc32: int
    checkpoint: msgspec.Raw  # a Manifest. The checksum is of its JSON without white space.


def weights_by_steps(folder: Path) -> dict[int, Path]:
    """Returns the folder's files that are named STEPS.safetensors, by those env steps and oldest first."""
    stems = [name.removesuffix(".safetensors") for name in names_in(folder)]
    steps = sorted(int(stem) for stem in stems if stem.isdecimal())
    return {count: folder / f"{count}.safetensors" for count in steps}


class Checkpoints:
    """The checkpoint folder of one learner group."""

    def __init__(self, folder: Path, patience: float = 0.0) -> None:
        """`read` waits up to `patience` seconds for a fault of the file system to pass."""
        self.folder, self._patience = folder, patience
        self._has_noted_packages = False

    def numbers(self) -> list[int]:
        """Returns the numbers of the checkpoints that have a manifest, newest first."""
        names = [name for name in names_in(self.folder) if name.isdigit()]
        return sorted(
            (int(one) for one in names if "manifest.json" in names_in(self.folder / one)), reverse=True
        )

    def env_steps(self) -> list[int]:
        """Returns the env steps of the checkpoints whose manifests are intact."""
        return [manifest.progress.env_steps for manifest in self._readable(self.numbers())]

    def next_number(self) -> int:
        return 1 + max((int(name) for name in names_in(self.folder) if name.isdigit()), default=0)

    @staticmethod
    def path(number: int, name: str) -> str:
        return f"{number:06d}/{name}"

    def kept(self) -> dict[int, Path]:
        """Returns the weights files of checkpoint.keep_every_steps by their env steps, oldest first."""
        return weights_by_steps(self.folder / "kept")

    def kept_path(self, env_steps: int) -> Path:
        return self.folder / "kept" / f"{env_steps}.safetensors"

    def write(self, fence: Fence, path: str, data: bytes | memoryview) -> File:
        fence.write(self.folder / path, data)
        return File(path, zlib.crc32(data))

    def read(self, file: File) -> bytes:
        try:
            data = patiently((self.folder / file.path).read_bytes, self._patience)
        except FileNotFoundError:
            raise Damaged(f"{file.path} is missing") from None
        if zlib.crc32(data) != file.crc32:
            raise Damaged(f"{file.path} fails its checksum")
        return data

    def manifest(self, number: int) -> Manifest:
        path = self.path(number, "manifest.json")
        try:
            envelope = read_json(self.folder / path, _Envelope, FORMAT)
            data = msgspec.json.format(envelope.checkpoint, indent=-1)
            if zlib.crc32(data) != envelope.crc32:
                raise Damaged(f"{path} fails its checksum")
            return msgspec.json.decode(data, type=Manifest)
        except (FileNotFoundError, msgspec.DecodeError):
            raise Damaged(f"{path} is unreadable") from None

    def require_known_format(self) -> None:
        """Raises `InputError` if any checkpoint has a newer format than this hpcrl reads."""
        list(self._readable(self.numbers()))

    def latest(self) -> tuple[Manifest | None, dict[int, str]]:
        """Returns the newest intact checkpoint, or None, and what is wrong with each newer one.

        Raises `RunError` if all are damaged. Replay segments are not checked here, because a damaged one
        costs only its own transitions.
        """
        faults: dict[int, str] = {}
        for number in self.numbers():
            try:
                manifest = self.manifest(number)
                priorities = [replay.priorities for shard in manifest.shards for replay in shard.stores]
                envs = [shard.env for shard in manifest.shards if shard.env]
                for file in manifest.model, manifest.trainer, *priorities, *envs:
                    self.read(file)
                return manifest, faults
            except Damaged as error:
                faults[number] = str(error)
        if faults:
            raise RunError(
                f"Every checkpoint in {self.folder} is damaged: {'; '.join(faults.values())}. "
                "Restore one from a backup, or remove that folder to train from the start."
            )
        return None, faults

    def set_aside(self, fence: Fence, number: int) -> None:
        """Renames a damaged checkpoint, so that it can be inspected but does not count."""
        target = self.folder / f"{number:06d}.damaged"
        fence.remove(target)
        fence.move_in(self.folder / f"{number:06d}").rename(target)

    def commit(self, fence: Fence, manifest: Manifest, keep: int) -> None:
        """Writes the manifest, and then calls `prune`. The first call also notes this Python's packages."""
        if not self._has_noted_packages:
            note_packages(self.folder, fence)
            self._has_noted_packages = True
        data = msgspec.json.encode(manifest)
        envelope = _Envelope(FORMAT, zlib.crc32(data), msgspec.Raw(data))
        fence.write(self.folder / self.path(manifest.number, "manifest.json"), to_json(envelope))
        self.prune(fence, keep)

    def prune(self, fence: Fence, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints, and the segments that those do not refer to.

        No rank may write a segment until this returns.
        """
        kept = list(self._readable(self.numbers()[:keep]))
        wanted = {f"{one.number:06d}" for one in kept}
        for name in names_in(self.folder):
            if name.isdigit() and name not in wanted:
                fence.remove(self.folder / name)
        replays = [replay for manifest in kept for shard in manifest.shards for replay in shard.stores]
        used = {piece.segment.path for replay in replays for piece in replay.pieces}
        for name in names_in(self.folder / "replay"):
            if name.endswith(".h5") and f"replay/{name}" not in used:
                fence.remove(self.folder / "replay" / name)

    def _readable(self, numbers: list[int]) -> Iterator[Manifest]:
        for number in numbers:
            try:
                yield self.manifest(number)
            except Damaged:
                continue
