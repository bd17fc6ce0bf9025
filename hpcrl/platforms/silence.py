"""Decides whether a run's record has stopped changing, without trusting two hosts' clocks to agree."""

import time

from hpcrl.core.retry import Retry
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir

STALE_SECONDS = 180.0  # well above NFS's delay
_WATCH_SECONDS = 10.0  # five of a coordinator's heartbeats

_first_seen: dict[str, tuple[float, float]] = {}  # by run: its heartbeat, and when this process first read it


def watch(run: RunDir, record: Record) -> float:
    """Returns the seconds since the first call that was given this record's heartbeat."""
    heartbeat, since = _first_seen.get(str(run.path), (None, 0.0))
    if heartbeat != record.heartbeat:
        since = time.monotonic()
        _first_seen[str(run.path)] = record.heartbeat, since
    return time.monotonic() - since


def is_silent(run: RunDir, record: Record, seconds: float = STALE_SECONDS) -> bool:
    """Returns whether nothing has written the run's record for so many seconds.

    The record's own time is another host's, so it only raises the suspicion. The file's age must confirm it,
    which on NFS is by the server's clock alone. Lustre stamps files with its clients' clocks, but shows each
    write at once, so the record must also stay the same while this process watches it.
    """
    watched = watch(run, record)
    if watched > seconds:
        return True
    if record.silence <= seconds:
        return False
    if (age := run.record_age()) is not None and age <= seconds:
        return False
    if watched < _WATCH_SECONDS:
        for _ in Retry(0.5).attempts(_WATCH_SECONDS - watched):
            if run.record().heartbeat != record.heartbeat:
                return False
    return True
