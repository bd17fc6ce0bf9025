"""Holds the code that stores a learner group's metrics, as JSON lines and as TensorBoard events."""

import contextlib
import io
import os
import re
import time
import uuid
from pathlib import Path
from typing import IO, Any

import msgspec

from hpcrl.store.files import FORMAT, Fence, names_in, require_known_format
from hpcrl.store.record import Progress

Row = dict[str, Any]  # format, kind ("train", "eval" or "retest"), time, the counters, and the values
_MEASURED = re.compile(
    "format|kind|time|env_steps|updates|seconds|return|return_std|episode_steps|reward_per_step|policy_lag|"
    "discarded_share|steps_per_second|(episode|info|seconds)/.*"
)
_NOT_VALUES = {"format", "kind", "time", "env_steps"}


class _Required(msgspec.Struct):
    """What every row of hpcrl's has."""

    kind: str
    time: float
    env_steps: int
    updates: int
    seconds: float


def is_measured(name: str) -> bool:
    """Returns whether the runtime gives rows a value of this name, which nothing else may then use."""
    return bool(_MEASURED.fullmatch(name))


def read_rows(folder: Path, group: str) -> list[Row]:
    """Returns a group's rows. It skips lines that a kill cut short, or that someone else has added."""
    path = folder / f"{group}.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.name in names_in(folder) else []:
        try:
            row = msgspec.json.decode(line, type=Row)
            require_known_format(msgspec.convert(row.get("format", FORMAT), int), path)
            msgspec.convert(row, _Required)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        rows.append(
            {key: one for key, one in row.items() if key == "kind" or isinstance(one, float | int | None)}
        )
    return rows


class MetricsWriter:
    """The files of one group's metrics. Changes wait in memory until `flush`, and written rows do not stay.

    It replaces both files when it opens them, so an earlier coordinator can only append to deleted ones.
    """

    def __init__(self, folder: Path, group: str, fence: Fence) -> None:
        self._folder = folder
        self._group = group
        self._fence = fence
        self._path = folder / f"{group}.jsonl"
        self._files: list[IO[bytes]] = []  # the lines and the events
        self._written: int | None = None  # how many of the file's rows count; None for all
        self._pending: list[Row] = []
        self._amended: dict[tuple[str, int], Row] = {}  # written rows, by their kind and env steps

    def _rows(self) -> list[Row]:
        """Returns all rows. After a failed write, the file may end with some that are still pending."""
        written = read_rows(self._folder, self._group)[: self._written]
        return [self._amended.get((row["kind"], row["env_steps"]), row) for row in written] + self._pending

    def roll_back(self, checkpoint: Progress | None) -> list[Row]:
        """Drops the rows that are newer than `checkpoint`, and returns the others."""
        rows = [
            row
            for row in self._fence.do(self._path, self._rows)
            if checkpoint and has_reached(row, checkpoint)
        ]
        self._written, self._pending, self._amended = 0, list(rows), {}
        self.close()
        return rows

    def add(self, kind: str, progress: Progress, values: dict[str, float]) -> Row:
        counters = msgspec.structs.asdict(progress)
        self._pending.append({"format": FORMAT, "kind": kind, "time": time.time(), **counters, **values})
        return self._pending[-1]

    def amend(self, row: Row, values: dict[str, float]) -> None:
        """Adds values to a row. If that has been written, the files are written anew."""
        row.update(values)
        if not any(row is pending for pending in self._pending):
            self._amended[row["kind"], row["env_steps"]] = row
            self.close()

    def flush(self) -> None:
        if not self._files or self._pending:
            self._fence.do(self._path, self._write)

    def _write(self) -> None:
        try:
            self._append() if self._files else self._open()
        except BaseException:
            self.close()  # a row may be cut short and the handles stale, so the next try starts afresh
            raise

    def _append(self) -> None:
        assert self._written is not None
        rows = self._pending
        for file, data in zip(self._files, (b"".join(map(_line, rows)), _events(rows)), strict=True):
            file.write(data)
            file.flush()
        if any(row["kind"] != "train" for row in rows):  # the evaluated weights are deleted next
            os.fsync(self._files[0].fileno())
        self._written, self._pending = self._written + len(rows), []

    def _open(self) -> None:
        folder, rows = self._folder / self._group, self._rows()
        earlier = [name for name in names_in(folder) if name.startswith("events.out.tfevents.")]
        # TensorBoard follows the file whose name sorts last, and forgets steps that it sees again.
        events = folder / f"events.out.tfevents.{time.time():.3f}.{uuid.uuid4().hex[:6]}"
        self._fence.write(self._path, b"".join(map(_line, rows)))
        self._written, self._pending, self._amended = len(rows), [], {}
        self._fence.write(events, _events(rows, opening=True), durable=False)
        for name in earlier:
            self._fence.remove(folder / name)
        for path in self._path, events:
            self._files.append(path.open("ab"))

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.pop().close()


def has_reached(row: Row, checkpoint: Progress) -> bool:
    return row["env_steps"] <= checkpoint.env_steps and row["updates"] <= checkpoint.updates


def tagged_values(row: Row) -> dict[str, float]:
    """Returns a row's numbers under the names that TensorBoard and trackers show, such as train/loss."""
    return {
        f"{row['kind']}/{name}": one
        for name, one in row.items()
        if name not in _NOT_VALUES and one is not None
    }


def _line(row: Row) -> bytes:
    return msgspec.json.encode(row) + b"\n"


def _events(rows: list[Row], *, opening: bool = False) -> bytes:
    # Imported here because it is slow, and `status` has no use for it.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = []
    if opening:
        events.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        events.append(Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))
    for row in rows:
        events.append(Event(wall_time=row["time"], step=row["env_steps"]))
        for tag, value in tagged_values(row).items():
            events[-1].summary.value.add(tag=tag, simple_value=value)
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
