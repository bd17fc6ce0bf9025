"""Finds the episodes in a flat file, whose rows may come from several envs in turn."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hpcrl.offline import layout
from hpcrl.offline.table import Table

MAX_ENVS = 4096  # whose rows are told apart
_SCAN_BYTES = 64 << 20  # of observations that are read at a time
_SCAN_STEPS = 1 << 20
_PROBES = 512  # rows whose successors are searched for


class EpisodeRows(NamedTuple):
    """Step t of episode e is in the row `firsts[e] + stride * t`."""

    firsts: np.ndarray
    lengths: np.ndarray
    stride: int


def flat_episodes(table: Table, time_limit: int | None) -> EpisodeRows:
    """Returns the episodes in the order of their first rows.

    An episode ends at any flag, and wherever a next observation is not the following one. If the file can
    tell time-outs in neither way, they are where the env's `time_limit` puts them.
    """
    stride, steps = _stride(table), table.steps
    flags = table.layout.among(layout.TERMINATIONS + layout.TRUNCATIONS + layout.DONES)
    found = [np.arange(max(0, steps - stride), steps)]
    for rows in _blocks(table, steps - stride):
        ended = table.flagged(flags, rows) | table.flagged([layout.STARTS], rows + stride)
        for key, name in fields_with_next(table).items():
            differs = table.frames(table.layout.next_of(name), key, rows) != table.frames(
                name, key, rows + stride
            )
            ended |= differs.reshape(len(rows), -1).any(1)
        found.append(rows[ended])
    lasts = np.concatenate(found)
    firsts = np.concatenate([np.arange(min(stride, steps)), lasts[lasts + stride < steps] + stride])
    firsts, lasts = (rows[np.lexsort((rows, rows % stride))] for rows in (firsts, lasts))  # env by env
    order = firsts.argsort()
    firsts, lengths = firsts[order], ((lasts - firsts) // stride + 1)[order]
    has_only_terminations = flags and set(table.layout.flags) <= set(layout.TERMINATIONS)
    if time_limit and has_only_terminations and not fields_with_next(table):
        parts = -(-lengths // time_limit)
        part = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
        firsts = np.repeat(firsts, parts) + part * time_limit
        lengths = np.diff(firsts, append=steps)
    return EpisodeRows(firsts, lengths, stride)


def fields_with_next(table: Table) -> dict[str, str]:
    """Returns the names of the arrays that have next observations beside them, by their fields."""
    names = {key: table.layout.of_field(field) for key, field in table.spec.inputs.items()}
    return {key: name for key, name in names.items() if table.find(table.layout.next_of(name)) is not None}


def _blocks(table: Table, steps: int) -> Iterator[np.ndarray]:
    size = int(np.clip(_SCAN_BYTES // (table.spec.stack * table.spec.frame_bytes), 1, _SCAN_STEPS))
    return (np.arange(start, min(start + size, steps)) for start in range(0, steps, size))


def _stride(table: Table) -> int:
    """Returns the number of envs that take turns: how many rows later most next observations turn up.

    A wrong answer only cuts episodes short, as each step is joined to its successor only if they agree.
    """
    fields = fields_with_next(table)
    if not fields or table.steps < 2:
        return 1
    rows = next(_blocks(table, min(table.steps, 4 * MAX_ENVS)))

    def hashes(named: Callable[[str], str]) -> np.ndarray:
        arrays = [table.frames(named(name), key, rows) for key, name in fields.items()]
        return np.array([hash(b"".join(array[row].tobytes() for array in arrays)) for row in rows])

    strides = np.arange(1, min(MAX_ENVS, len(rows) // 2) + 1)
    flags = table.layout.among(layout.TERMINATIONS + layout.TRUNCATIONS + layout.DONES)
    probes = np.flatnonzero(~table.flagged(flags, rows)[: len(rows) - len(strides)])
    probes = probes[:: 1 + len(probes) // _PROBES, None]
    if not len(probes) or not len(strides):
        return 1
    agreement = (hashes(table.layout.next_of)[probes] == hashes(str)[probes + strides]).mean(0)
    return int(strides[agreement.argmax()]) if agreement.max() >= 0.5 else 1
