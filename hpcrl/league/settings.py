"""This module applies and checks a player's settings, which override keys of the config's `algo` section."""

from collections.abc import Mapping
from typing import Any

from hpcrl.config import Config
from hpcrl.config.changes import differences, require_changeable
from hpcrl.config.loading import load
from hpcrl.config.validation import resolved
from hpcrl.core.errors import InputError


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Returns the config with a player's settings. Raises InputError if they cannot change in mid-run."""
    config = resolved(config)
    changed = resolved(load(config.model_dump(), {f"algo.{key}": value for key, value in settings.items()}))
    require_changeable(differences(config, changed), config.algo.fixed_keys)
    if changed.cadence != config.cadence:
        raise InputError(f"A player's settings ({', '.join(settings)}) must not change the size of batches.")
    return changed


def checked(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validates a player's settings, and returns them as plain values that league.json can store."""
    algo = with_settings(config, settings).algo.model_dump() if settings else {}
    return {key: algo[key] for key in (dotted.partition(".")[0] for dotted in settings)}
