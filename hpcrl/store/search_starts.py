"""Lets one command at a time start or continue a search.

Starts are numbered, as a run's generations are. A command notes the latest number before it reads the search,
and creates the file with the next number before it writes. That fails if another command came in between.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.core.processes import Process, find, host_name, this_process
from hpcrl.store.files import FORMAT, Fence, names_in, read_json, to_json
from hpcrl.store.searches import SearchDir

_PREFIX = "start-"


class _Start(Struct):
    process: Process | None  # None once the command has finished writing
    format: int = FORMAT


def next_start(search: SearchDir) -> int:
    """Returns the number for `taking_turn`. Raises InputError if another command is writing the search."""
    names = [name for name in names_in(search.drafts) if name.startswith(_PREFIX)]
    latest = max((int(name.removeprefix(_PREFIX)) for name in names), default=0)
    if latest and _may_be_writing(path := _path(search, latest)):
        raise InputError(f"{_is_taken(search)} If that command was killed, delete {path}.")
    return latest + 1


def _may_be_writing(path: Path) -> bool:
    try:
        process = read_json(path, _Start).process
    except (FileNotFoundError, msgspec.DecodeError):  # its command is just creating it, or giving it up
        return True
    if process is None:
        return False
    return process.host != host_name() or find(process) is not None


@contextlib.contextmanager
def taking_turn(search: SearchDir, number: int) -> Iterator[None]:
    """Keeps other commands from writing the search during the block, or raises InputError.

    If the block leaves no search, the folders that were made for it are removed.
    """
    path = _path(search, number)
    made = [folder for folder in (search.drafts, *search.drafts.parents) if not folder.exists()]
    try:
        search.drafts.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except OSError as error:
        if isinstance(error, FileExistsError) and error.filename == str(path):
            raise InputError(_is_taken(search)) from None
        raise cannot_write(search, error) from None
    fence = Fence(search.drafts)
    try:
        fence.write(path, to_json(_Start(this_process("search", "sweep"))), durable=False)
        yield
    finally:
        with contextlib.suppress(
            OSError, HpcrlError
        ):  # such as on a full disk; the turn ends with the process
            if search.exists():
                fence.write(path, to_json(_Start(None)), durable=False)
            else:
                path.unlink()
                for folder in made:
                    folder.rmdir()


def cannot_write(search: SearchDir, error: OSError) -> InputError:
    return InputError(f"Cannot write to {search.path}: {error.strerror}. Choose another --run-dir.")


def _path(search: SearchDir, number: int) -> Path:
    return search.drafts / f"{_PREFIX}{number}"


def _is_taken(search: SearchDir) -> str:
    return f"Another command is starting {search.path}, so this one has changed nothing. See `hpcrl status`."
