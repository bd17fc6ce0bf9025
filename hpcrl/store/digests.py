"""Computes digests of a run's frozen code and of its data, by which results tell experiments apart."""

import ast
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from hpcrl.config import Config
from hpcrl.config.loading import CONFIG_MODULE
from hpcrl.store.copies import FROZEN_CONFIG
from hpcrl.store.datasets import dataset_paths

_BLOCK = 1 << 20
_MAX_BLOCKS = 256  # a file with more is large
_ASSIGNMENTS = ast.Assign, ast.AugAssign, ast.AnnAssign


def code_digest(code: Path, config: Config) -> str:
    """Returns a digest of the frozen code that ignores comments, layout and the config's own values."""
    files = statements_by_file(code, config)
    return _digest(f"{name} {statement}".encode() for name in files for statement in files[name])


def statements_by_file(code: Path, config: Config) -> dict[str, list[str]]:
    """Returns the statements of each frozen file, without comments, layout and the config's own values."""
    named = {
        one.partition(":")[2].partition(".")[0] for one in config.references if one.startswith(CONFIG_MODULE)
    }
    files = {}
    for path in sorted(code.rglob("*.py")):
        name = path.relative_to(code).as_posix()
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):  # such as a DIJob, all of whose settings are in the config
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        statements = _beyond_settings(tree.body, named) if name == FROZEN_CONFIG else tree.body
        files[name] = [ast.unparse(statement) for statement in statements]
    return files


def _beyond_settings(statements: list[ast.stmt], named: set[str]) -> list[ast.stmt]:
    """Returns the statements of a config file, less those that only serve to fill in the config.

    `named` has the names in the file that the config refers to.
    """
    imports = [one for one in statements if isinstance(one, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).partition(".")[0] for one in imports for alias in one.names}
    kept = [one for one in statements if not isinstance(one, _ASSIGNMENTS) and one not in imports]
    while True:
        used = named | imported | {name for one in kept for name in _names(one)}
        if not (more := [one for one in statements if one not in kept and _assigned(one) & used]):
            return [one for one in statements if one in kept or ((kept or named) and one in imports)]
        kept += more


def _names(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}


def _assigned(statement: ast.stmt) -> set[str]:
    if not isinstance(statement, _ASSIGNMENTS):
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {name for target in targets for name in _names(target)}


def data_digest(code: Path, config: Config, folder: Path) -> str:
    """Returns a digest of the run's copied weights and its datasets, whose paths start at `folder`."""
    return _files_digest([code / "inputs", *dataset_paths(config.algo.datasets(), folder)], _whole)


def has_other_datasets(recorded: Sequence[str | None], code: Path, config: Config, folder: Path) -> bool:
    """Returns whether the datasets are known to differ from the latest of the `recorded` data digests.

    A dataset may be readable only on compute nodes, now or when a digest was made, and nothing is known then.
    """
    datasets = dataset_paths(config.algo.datasets(), folder)
    if not datasets or not all(os.access(path, os.R_OK) for path in datasets):
        return False
    without_datasets = _files_digest([code / "inputs"], _whole)
    known = [digest for digest in recorded if digest not in (None, without_datasets)]
    # Stored runs may have a digest that covers only some blocks of a large file.
    return bool(known) and all(
        _files_digest([code / "inputs", *datasets], read) != known[-1] for read in (_blocks, _whole)
    )


def _files_digest(sources: Sequence[Path], read: Callable[[Path], Iterator[bytes]]) -> str:
    def parts() -> Iterator[bytes]:
        for source in sources:
            for file in [source] if source.is_file() else sorted(source.rglob("*")):
                with contextlib.suppress(OSError):  # it may be readable only on compute nodes
                    if file.is_file():
                        yield from read(file)

    return _digest(parts())


def _blocks(path: Path) -> Iterator[bytes]:
    """Yields the size and all blocks of a file, or evenly spread blocks of a large one."""
    with path.open("rb") as file:
        yield str(size := path.stat().st_size).encode()
        for start in range(0, size, max(_BLOCK, size // _MAX_BLOCKS)):
            file.seek(start)
            yield file.read(_BLOCK)


def _whole(path: Path) -> Iterator[bytes]:
    """Yields bytes that depend on all of a file."""
    stat = path.stat()
    if stat.st_size <= _BLOCK * _MAX_BLOCKS:
        yield from _blocks(path)
    else:
        yield _large_digest(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=4096)
def _large_digest(path: Path, _version: tuple[int, ...]) -> bytes:
    """Reads each version of a large file once, however many runs of a sweep learn from it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:8]
