"""This module imports the objects that a config names as `module:name`."""

import importlib
import pkgutil
from typing import Any

from hpcrl.core.errors import InputError


def resolve(reference: str, key: str) -> Any:
    """Imports and returns the referenced object. `key` is the config key to name in an error."""
    module = reference.partition(":")[0]
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no module {module}. Put it beside the config, or install it."
        ) from None
    try:
        return pkgutil.resolve_name(reference)
    except AttributeError as error:
        raise InputError(f"{key}: {error}. Correct the name after the colon.") from None
