"""This module holds `load_any`, which loads both native and DI-engine configs."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcrl.compat.translation import is_foreign, translate
from hpcrl.config import Config
from hpcrl.config.loading import load, read_source


def load_any(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """Returns the validated config. A DI-engine file is translated, with a warning per unsupported key."""
    if isinstance(source, Path) and is_foreign(text := read_source(source), source):
        config, findings = translate(text, source, overrides or {})
        for finding in [one for one in findings if one.fate == "unsupported"]:
            _warn(f"{source.name}: {finding.key} is unsupported: {finding.why}.")
        source = {"name": source.stem.lstrip("."), **config}
    return load(source, overrides, defaults)


@functools.cache  # a sweep loads its file many times
def _warn(text: str) -> None:
    print(f"WARNING: {text}", file=sys.stderr)
