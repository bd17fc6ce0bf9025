"""This module holds the code that writes a translated config as a short Python file."""

import copy
import json
import keyword
from typing import Any

from hpcrl.compat.keys import Finding
from hpcrl.config import Config
from hpcrl.config.validation import validate
from hpcrl.core.errors import InputError

_WIDTH = 100


def source_of(config: Config, origin: str, findings: list[Finding]) -> str:
    """Returns Python source that defines `config`, under a header that lists the unsupported keys."""
    lost = [f"# Unsupported: {one.key!r}: {one.why}." for one in findings if one.fate == "unsupported"]
    header = [f"# Converted from DI-engine's {origin!r}.", *lost]
    return "\n".join([*header, "", f"config = {_literal(_shortest(config), 0)}", ""])


def _shortest(config: Config) -> dict[str, Any]:
    """Returns the config as a dict, without the keys whose removal changes nothing.

    `name` always stays, because the file's name would otherwise take its place.
    """
    data = config.model_dump()

    def prune(section: dict[str, Any]) -> None:
        for key in list(section):
            order, value = list(section), section.pop(key)
            try:
                is_needed = (section is data and key == "name") or validate(copy.deepcopy(data)) != config
            except InputError:
                is_needed = True
            if is_needed:
                section[key] = value
                for later in order[order.index(key) + 1 :]:  # restores the order of the keys
                    section[later] = section.pop(later)
                if isinstance(value, dict):
                    prune(value)

    prune(data)
    return data


def _literal(value: Any, depth: int) -> str:
    """Returns the value as Python source, indented for the nesting level `depth`."""
    if isinstance(value, dict):
        is_plain = all(key.isidentifier() and key.isascii() and not keyword.iskeyword(key) for key in value)
        opening, closing = ("dict(", ")") if is_plain else ("{", "}")
        parts = [
            (f"{key}=" if is_plain else f"{_literal(key, 0)}: ") + _literal(one, depth + 1)
            for key, one in value.items()
        ]
    elif isinstance(value, list):
        opening, closing, parts = "[", "]", [_literal(one, depth + 1) for one in value]
    else:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
    line = opening + ", ".join(parts) + closing
    if depth and "\n" not in line and len(line) + 4 * depth < _WIDTH - 16:
        return line
    return "\n".join(
        [opening, *(f"{'    ' * (depth + 1)}{part}," for part in parts), "    " * depth + closing]
    )
