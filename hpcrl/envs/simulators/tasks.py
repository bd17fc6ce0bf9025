"""Imports a torch simulator, and finds a task among those that are registered with it."""

import difflib
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError


def imported(module: str, advice: str) -> Any:
    """Returns a simulator's module. `advice` says how to install its package."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise InputError(f"env.id needs the package {package}. {advice}") from None


def registered_name(task: str, list_tasks: Callable[[], Iterable[str]]) -> str:
    """Returns the name in `NAME` or `module:NAME`, after importing that module, which registers it."""
    module, _, name = task.rpartition(":")
    if module:
        resolve(f"{module}:__name__", "env.id")
    if name not in (known := list(list_tasks())):
        nearest = difflib.get_close_matches(name, known, n=3)
        hint = f" The nearest are {', '.join(nearest)}." if nearest else ""
        raise InputError(
            f"env.id: the simulator has no task {name!r}.{hint} If a module of yours registers it, write "
            f"module:{name} after the slash."
        )
    return name
