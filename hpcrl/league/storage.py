"""Reads and writes a league's files.

league.json is rewritten every few seconds, but the pairs of frozen players grow with the square of their
number, and hardly change. So those move in batches to archives, each of which is written once.
"""

import gzip
import zlib
from pathlib import Path

import msgspec

from hpcrl.core.errors import RunError
from hpcrl.league.state import League, Payoffs
from hpcrl.store.files import Fence, read_json

_FORMAT = 2  # of a league.json that has archives, which a reader of format 1 would silently lack
_ARCHIVE_PAIRS = 5000


def _archive_path(path: Path, number: int) -> Path:
    return path.with_name("payoffs") / f"{number}.json.gz"


def read_league(path: Path) -> League | None:
    """Returns the league whose league.json is at `path`, or None if that file does not exist."""
    try:
        league = read_json(path, League, _FORMAT)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise RunError(f"{path} is damaged ({error}). Restore it from a backup.") from None
    for archive in (_archive_path(path, number) for number in range(league.archives)):
        try:
            _remember(league, msgspec.json.decode(gzip.decompress(archive.read_bytes()), type=Payoffs))
        except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError, msgspec.DecodeError):
            raise RunError(f"{archive} is missing or damaged. Restore it from a backup.") from None
    return league


def write_league(league: League, path: Path, fence: Fence) -> None:
    """Saves the league. An archive counts only once league.json says so, and so a kill loses no payoff."""
    frozen = {player.name for player in league.frozen}
    batch = {
        name: {other: payoff for other, payoff in row.items() if other in frozen}
        for name, row in league.payoffs.items()
        if name in frozen
    }
    if sum(map(len, batch.values())) >= _ARCHIVE_PAIRS:
        fence.write(_archive_path(path, league.archives), gzip.compress(msgspec.json.encode(batch), 1))
        _remember(league, batch)
        for name, row in batch.items():
            league.payoffs[name] = {key: one for key, one in league.payoffs[name].items() if key not in row}
        league.archives, league.format = league.archives + 1, _FORMAT
    fence.write(path, msgspec.json.encode(league), private=True)  # with the config's `algo` section


def _remember(league: League, payoffs: Payoffs) -> None:
    for name, row in payoffs.items():
        league.archived.setdefault(name, {}).update(row)
