"""A player's own values of `algo` keys."""

from collections.abc import Mapping
from typing import Any

from hpcrl.config import Config
from hpcrl.config.changes import differences, require_changeable
from hpcrl.config.loading import load
from hpcrl.config.validation import resolved
from hpcrl.core.errors import InputError


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Raises InputError for values that a group could not take on between two periods."""
    config = resolved(config)
    changed = resolved(load(config.model_dump(), {f"algo.{key}": value for key, value in settings.items()}))
    require_changeable(differences(config, changed), config.algo.fixed_keys)
    if changed.cadence != config.cadence:
        raise InputError(f"A player's settings ({', '.join(settings)}) must not change the size of batches.")
    return changed


def checked(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """As plain values, fit to be stored."""
    algo = with_settings(config, settings).algo.model_dump() if settings else {}
    return {key: algo[key] for key in (dotted.partition(".")[0] for dotted in settings)}
