"""This module imports the objects that a config names as `module:name`, and finds such names."""

import functools
import importlib
import inspect
import pkgutil
import sys
import types
from typing import Any

from hpcrl.core.errors import InputError

# The name under which roles can import the config file, for the envs that it defines or registers.
CONFIG_MODULE = "hpcrl_config"


def reference_to(code: Any, key: str) -> str:
    """Returns a class's or function's `module:name`. Raises InputError unless that imports it."""
    module = getattr(code, "__module__", None) or ""
    names = [getattr(code, "__qualname__", "<unnamed>"), getattr(code, "__name__", "<unnamed>")]
    # A config file is no longer among the modules once it has run, but its functions know its variables.
    variables = getattr(inspect.unwrap(code), "__globals__", {})
    home: Any = (
        types.SimpleNamespace(**variables) if variables.get("__name__") == module else sys.modules.get(module)
    )

    def finds_it(name: str) -> bool:
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home)
        # A class may have been defined anew since, as when a module is reloaded.
        return bool(found == code) or (isinstance(code, type) and name == names[0] and "<" not in name)

    if module == "__main__" or not (name := next(filter(finds_it, names), None)):
        raise InputError(
            f"{key} is {module}:{names[0]}, which other processes cannot import. Define it at the top level "
            "of the config file or of a module. A factory's arguments go in the kwargs beside it."
        )
    return f"{module}:{name}"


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
