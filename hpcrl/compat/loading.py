"""This module holds `load_any`, which loads both native and DI-engine configs."""

import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcrl.compat.translation import is_foreign, translate
from hpcrl.config import Config
from hpcrl.config.loading import load, read_config, read_source
from hpcrl.core.errors import InputError

_EXPERIMENT = ("env.", "policy.", "reward_model.")
# How hpcrl's algorithms differ from DI-engine's whatever a config says. The manual lists them.
_KNOWN_DIFFERENCES = (
    "policy.recompute_adv",
    "policy.other.replay_buffer.max_use",
    "policy.learn.train_epoch",
)


def load_any(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    *,
    trains: bool = False,
) -> Config:
    """Returns the validated config of a native or a DI-engine source."""
    return load(read_any(source, overrides, trains=trains), overrides, defaults)


def read_any(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    sections: Sequence[str] = (),
    *,
    trains: bool = False,
) -> Mapping[str, Any]:
    """Returns the source as a native mapping. A DI-engine file gives a warning per unsupported key.

    If the command `trains`, it is refused a key without which it would learn another task, or in another way.
    """
    if not isinstance(source, Path):
        return source
    if not is_foreign(text := read_source(source), source):
        return read_config(source, sections=sections)
    config, findings = translate(text, source, overrides or {})
    for finding in [one for one in findings if one.fate == "unsupported"]:
        problem = f"{source.name}: {finding.key} is unsupported: {finding.why}."
        if trains and finding.key.startswith(_EXPERIMENT) and finding.key not in _KNOWN_DIFFERENCES:
            raise InputError(
                f"{problem} Training without it would be another experiment. To do so, remove the key, or "
                "train the config that `hpcrl convert` writes. `hpcrl check` lists all such keys."
            )
        _warn(problem)
    return {"name": source.stem.lstrip("."), **config}


@functools.cache  # a sweep loads its file many times
def _warn(text: str) -> None:
    print(f"WARNING: {text}", file=sys.stderr)
