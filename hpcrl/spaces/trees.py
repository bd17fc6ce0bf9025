"""Converts between nested dicts and tuples, such as observations, and their leaves with their paths."""

from collections.abc import Iterable, Iterator
from typing import Any

from gymnasium import spaces

Path = tuple[str | int, ...]  # how to index a tree to reach a leaf


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def pick(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def nest(found: Iterable[tuple[Path, Any]], as_dict: Any = dict, as_tuple: Any = tuple) -> Any:
    """Builds the nested dicts and tuples that have the given (path, leaf) pairs."""
    branches: dict[Any, list[tuple[Path, Any]]] = {}
    for path, leaf in found:
        if not path:
            return leaf
        branches.setdefault(path[0], []).append((path[1:], leaf))
    parts = {key: nest(branch, as_dict, as_tuple) for key, branch in branches.items()}
    return as_tuple(parts.values()) if list(parts) == list(range(len(parts))) else as_dict(parts)


def name_of(root: str, path: Path) -> str:
    return ".".join(map(str, (root, *path)))
