"""Finds a task among those that are registered with a torch simulator."""

import difflib
from collections.abc import Callable, Iterable

from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError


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
