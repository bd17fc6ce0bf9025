"""Holds the code that stores a learner group's metrics, as JSON lines and as TensorBoard events."""

import io
import time
import uuid
from pathlib import Path
from typing import Any

import msgspec

from hpcrl.store.files import FORMAT, Fence, require_known_format
from hpcrl.store.record import Progress

Row = dict[str, Any]  # format, kind ("train" or "eval"), time, the fields of Progress, and the values
_NOT_VALUES = {"format", "kind", "time", "env_steps"}


def read_rows(folder: Path, group: str) -> list[Row]:
    path = folder / f"{group}.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            row = msgspec.json.decode(line, type=Row)
        except (msgspec.DecodeError, UnicodeDecodeError):  # a line that a kill cut short
            continue
        require_known_format(row.get("format", FORMAT), path)
        rows.append(row)
    return rows


class MetricsWriter:
    """A writer of one group's metrics. It starts by dropping the rows that are newer than `checkpoint`.

    It replaces both files when it opens, so an earlier coordinator can only append to deleted ones.
    """

    def __init__(self, folder: Path, group: str, fence: Fence, checkpoint: Progress | None) -> None:
        self._fence = fence
        self.kept = [row for row in read_rows(folder, group) if checkpoint and _reached(row, checkpoint)]
        self._lines_path = folder / f"{group}.jsonl"
        # TensorBoard follows the file whose name sorts last, and forgets steps that it sees again.
        events = folder / group / f"events.out.tfevents.{time.time():.3f}.{uuid.uuid4().hex[:6]}"
        earlier = list(events.parent.glob("events.out.tfevents.*"))
        fence.write(self._lines_path, b"".join(map(_line, self.kept)))
        fence.write(events, _events(self.kept, opening=True), durable=False)
        for path in earlier:
            fence.remove(path)
        self._lines = self._lines_path.open("ab", buffering=0)
        self._events = events.open("ab", buffering=0)

    def add(self, kind: str, progress: Progress, values: dict[str, float]) -> None:
        row = {
            "format": FORMAT,
            "kind": kind,
            "time": time.time(),
            **msgspec.structs.asdict(progress),
            **values,
        }
        with self._fence.guarding(self._lines_path):
            self._lines.write(_line(row))
            self._events.write(_events([row]))

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _reached(row: Row, checkpoint: Progress) -> bool:
    return row["env_steps"] <= checkpoint.env_steps and row["updates"] <= checkpoint.updates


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
        for name, value in row.items():
            if name not in _NOT_VALUES and value is not None:
                events[-1].summary.value.add(tag=f"{row['kind']}/{name}", simple_value=value)
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
