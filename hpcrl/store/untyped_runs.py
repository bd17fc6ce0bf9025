"""Lets a run go on with lists and text, if its release stored those for tuples, arrays and paths."""

from typing import Any

from hpcrl.config import Config
from hpcrl.config.forms import has_keys, untyped
from hpcrl.config.validation import as_written, validate


def as_stored(new: Any, old: Any) -> Any:
    """Returns a config's `new` data, with the `old` value wherever such a release would have stored that."""
    if untyped(new) == old:
        return old
    if has_keys(new) and has_keys(old):
        return {key: as_stored(value, old[key]) if key in old else value for key, value in new.items()}
    return new


def with_stored_values(config: Config, old: dict[str, Any]) -> Config:
    """Like `as_stored`, for a whole config."""
    data = as_written(config)
    if untyped(data) == data:
        return config
    if "images" not in config.model.model_fields_set:
        del data["model"]["images"]
    return validate(as_stored(data, old))
