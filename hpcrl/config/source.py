"""This module writes a config's values as Python source."""

import json
import keyword
from typing import Any

from hpcrl.config.forms import KEY, tag_of

_WIDTH = 100


def _key(key: str) -> str:
    source = literal(json.loads(key.removeprefix(KEY)), 1) if key.startswith(KEY) else "{"
    return literal(key) if "{" in source else source  # a form is a dict, which cannot be a key


def literal(value: Any, depth: int = 0) -> str:
    """Returns the value as Python source, indented for the nesting level `depth`.

    A stored value for which Python has no literal keeps its form, which a config may hold too.
    """
    if tag_of(value) == "!tuple":
        opening, closing, parts = "(", ")", [literal(one, depth + 1) for one in value["!tuple"]]
    elif isinstance(value, dict):
        is_plain = all(key.isidentifier() and key.isascii() and not keyword.iskeyword(key) for key in value)
        opening, closing = ("dict(", ")") if is_plain else ("{", "}")
        parts = [
            (f"{key}=" if is_plain else f"{_key(key)}: ") + literal(one, depth + 1)
            for key, one in value.items()
        ]
    elif isinstance(value, list):
        opening, closing, parts = "[", "]", [literal(one, depth + 1) for one in value]
    else:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
    line = opening + ", ".join(parts) + "," * (opening == "(" and len(parts) == 1) + closing
    if depth and "\n" not in line and len(line) + 4 * depth < _WIDTH - 16:
        return line
    return "\n".join(
        [opening, *(f"{'    ' * (depth + 1)}{part}," for part in parts), "    " * depth + closing]
    )
