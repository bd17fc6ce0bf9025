"""This module holds helpers for printing messages, and for writing the files that the user names."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from hpcrl.core.errors import InputError

# Control characters other than tabs and line ends, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey, and that LaTeX and SVG refuse."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, file: TextIO | None = None) -> None:
    """Prints a line of a command's output, which may quote a path, a config or an env's error."""
    print(printable(text), file=file, flush=True)


def require_kind(path: Path, suffixes: Collection[str]) -> str:
    """Returns the path's suffix in lower case. Raises InputError for a folder or another suffix."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"Cannot write {path}. Name a file that ends in {' or '.join(suffixes)}.")
    return path.suffix.lower()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` only if the block succeeds."""
    draft = path.with_name(f".{os.getpid()}.{path.stem[:100]}{path.suffix.lower()}")
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.touch()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        yield draft
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace", newline="")
