"""This module holds `load_any`, which loads both native and DI-engine configs."""

import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcrl.compat.translation import is_foreign, translate
from hpcrl.config import Config
from hpcrl.config.loading import load, read_config, read_source


def load_any(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """Returns the validated config of a native or a DI-engine source."""
    return load(read_any(source, overrides), overrides, defaults)


def read_any(
    source: Path | Mapping[str, Any], overrides: Mapping[str, Any] | None, sections: Sequence[str] = ()
) -> Mapping[str, Any]:
    """Returns the source as a native mapping. A DI-engine file gives a warning per unsupported key."""
    if not isinstance(source, Path):
        return source
    if not is_foreign(text := read_source(source), source):
        return read_config(source, sections=sections)
    config, findings = translate(text, source, overrides or {})
    for finding in [one for one in findings if one.fate == "unsupported"]:
        _warn(f"{source.name}: {finding.key} is unsupported: {finding.why}.")
    return {"name": source.stem.lstrip("."), **config}


@functools.cache  # a sweep loads its file many times
def _warn(text: str) -> None:
    print(f"WARNING: {text}", file=sys.stderr)
