"""Defines `Callback`, the class that users subclass, and builds the callbacks of a config."""

import inspect
from typing import TYPE_CHECKING, Any

from hpcrl.config.arguments import restored
from hpcrl.config.fields import CallConfig
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError

if TYPE_CHECKING:
    from hpcrl.callbacks.run import Run

_METHODS = ("on_start", "on_iteration", "on_evaluation")


class Callback:
    """Code that watches and steers a run. One instance serves the whole run, inside its coordinator.

    The instance is built anew at each restart. It then gets back the numbers, text, arrays, tensors, random
    generators and containers that it had changed on `self`. Other attributes, such as an open file, are as
    the constructor made them.
    """

    def on_start(self, run: "Run") -> None:
        """Is called once, before the run's first step. A restart from a checkpoint does not call it."""

    def on_iteration(self, run: "Run") -> None:
        """Is called after each iteration, which is one batch of new data and the updates on it.

        The learners wait until it returns.
        """

    def on_evaluation(self, run: "Run", result: dict[str, Any]) -> None:
        """Is called after each evaluation.

        `result` is its row of metrics, with `return`, `env_steps`, any `episode/is_success` and so on.
        """


def make_callback(entry: CallConfig) -> Callback:
    kind, kwargs = resolve(entry.name, "callbacks"), restored(entry.kwargs, "callbacks")
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise InputError(f"callbacks: {entry.name} must be a subclass of hpcrl.Callback.")
    if unknown := [one for one in dir(kind) if one.lstrip("_").startswith("on_") and one not in _METHODS]:
        raise InputError(
            f"callbacks: {entry.name} has {unknown[0]}, which would never be called. Rename it. The methods "
            f"are {', '.join(_METHODS)}."
        )
    try:
        inspect.signature(kind).bind(**kwargs)
    except TypeError as error:
        raise InputError(
            f"callbacks: {entry.name} cannot be built ({error}). Give its arguments as "
            "dict(name=TheClass, kwargs=dict(...))."
        ) from None
    return kind(**kwargs)
