"""Defines how JSON holds the values that it has no type for, and reads such forms without importing anything.

`{"!tuple": [2, 2]}` is a value as a whole. An object or a special dict keeps its entries beside its class, as
in `{"!object": "maze:Layout", "size": 3}`, so that they merge, compare and are set like any nested key.
A key that is not text is `!key:` and its JSON. `arguments` turns values into these forms and back.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hpcrl.config.references import CONFIG_MODULE

OBJECT, MAPPING, KEY = "!object", "!mapping", "!key:"
REFERENCE_KEYS = (OBJECT, MAPPING, "!code")  # each holds a `module:name`
_TAG = re.compile(
    r"!(tuple|set|frozenset|deque|range|slice|int|float|complex|bytes|path|code|enum|partial|defaultdict"
    r"|dtype|torch\.(dtype|device|Size)|Decimal|Fraction|date|datetime|timedelta|(numpy|array|tensor):.+)"
)


def tag_of(value: Any) -> str | None:
    """Returns the tag of a form that stands for a value as a whole, such as "!tuple", or else None."""
    first = next(iter(value), None) if isinstance(value, Mapping) else None
    return first if isinstance(first, str) and _TAG.fullmatch(first) else None


def has_keys(value: Any) -> bool:
    return isinstance(value, Mapping) and not tag_of(value)


def references_in(value: Any) -> Iterator[str]:
    """Yields the `module:name` of each class and function that the stored value names."""
    if isinstance(value, list):
        for item in value:
            yield from references_in(item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key in REFERENCE_KEYS:
                yield item
            elif key.startswith(KEY):
                yield from references_in([json.loads(key.removeprefix(KEY)), item])
            elif not key.startswith(("!array:", "!tensor:")):
                yield from references_in(item)


def untyped(value: Any) -> Any:
    """Returns the nearest plain JSON: lists for tuples and arrays, and text for paths and functions."""
    if isinstance(value, list):
        return [untyped(item) for item in value]
    if tag := tag_of(value):
        has_plain = tag in ("!tuple", "!torch.Size", "!path", "!code") or ":" in tag
        return untyped(value[tag]) if has_plain else value
    if isinstance(value, Mapping):
        return {key: untyped(item) for key, item in value.items() if key != MAPPING}
    return value


def in_place_of(old: Any, new: Any) -> Any:
    """Returns the stored value that replaces another. It keeps a type that a command line cannot write."""
    tag = tag_of(old) or ""
    if tag == "!enum" and isinstance(new, str | int):
        return {tag: [old[tag][0], new]}
    if tag == "!path" and isinstance(new, str):
        return {tag: new}
    if tag.startswith(("!array:", "!tensor:")) and isinstance(new, list):
        return {tag: new} | {name: old[name] for name in old.keys() & {"device"}}
    return new


class _Source(str):
    """Text that a container shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def shown(value: Any) -> Any:
    """Returns a stored value for display. A form becomes a number, or text much as the user wrote it."""
    if isinstance(value, list):
        return [shown(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if not (tag := tag_of(value)):
        entries = {
            _shown_key(key): shown(item) for key, item in value.items() if key not in (OBJECT, MAPPING)
        }
        if OBJECT not in value:
            return entries
        fields = ", ".join(f"{key}={item!r}" for key, item in entries.items())
        return _Source(f"{_short(value[OBJECT])}({fields})")
    kind, contents = tag[1:].partition(":")[0], shown(value[tag])
    match kind:
        case "numpy" | "path":
            return contents
        case "tuple":
            return _Source(repr(tuple(contents)))
        case "code":
            return _Source(_short(contents))
        case "enum":
            owner, member = contents
            is_name = isinstance(member, str)
            return _Source(
                f"{owner}.{member.removeprefix(f'{owner}.')}" if is_name else f"{owner}({member!r})"
            )
        case "int" | "float" | "dtype":
            return _Source(contents)
        case "array" | "tensor":
            return _Source(f"{kind}({contents!r}, {tag.partition(':')[2]})")
    return _Source(f"{kind}({contents!r})")


def _short(reference: str) -> str:
    return reference.removeprefix(f"{CONFIG_MODULE}:")


def _shown_key(key: Any) -> Any:
    if not (isinstance(key, str) and key.startswith(KEY)):
        return key
    return _Source(repr(shown(json.loads(key.removeprefix(KEY)))))


def key_names(entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Maps the name that each entry has in a dotted key to its stored key. The key 3 has the name "3"."""
    return {str(key if (name := _shown_key(key)) in entries else name): key for key in entries}
