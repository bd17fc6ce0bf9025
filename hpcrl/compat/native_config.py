"""This module holds the code that writes a translated config as a short Python file."""

import copy
from typing import Any

from hpcrl.compat.keys import Finding
from hpcrl.config import Config
from hpcrl.config.source import literal
from hpcrl.config.validation import validate
from hpcrl.core.errors import InputError


def source_of(config: Config, origin: str, findings: list[Finding]) -> str:
    """Returns Python source that defines `config`, under a header that lists the unsupported keys."""
    lost = [f"# Unsupported: {one.key!r}: {one.why}." for one in findings if one.fate == "unsupported"]
    header = [f"# Converted from DI-engine's {origin!r}.", *lost]
    return "\n".join([*header, "", f"config = {literal(_shortest(config))}", ""])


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
