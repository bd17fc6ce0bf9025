"""Defines `Run`, through which a callback reads and changes a run."""

import functools
import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpcrl.callbacks.state import CallbackState, plain
from hpcrl.config import Config
from hpcrl.config.arguments import restored, stored
from hpcrl.config.fields import require_finite_tree
from hpcrl.config.loading import is_argument
from hpcrl.config.settings import with_settings
from hpcrl.config.validation import resolved
from hpcrl.core.errors import InputError


class Run:
    """A live run, as callbacks see it.

    Attributes:
        env_steps (int): The env steps after the last iteration.
        updates (int): The updates by then.
        seconds (float): The training time by then.
        episodes (int): The training episodes that ended in the last iteration.
        path (Path): The run directory.
    """

    env_steps = updates = 0
    seconds = 0.0
    episodes = 0

    def __init__(
        self, config: Config, path: Path, saved: CallbackState, log: Callable[[str, float], None]
    ) -> None:
        self.path, self._config, self._saved, self._log = path, config, saved, log

    @property
    def state(self) -> dict[str, Any]:
        """A dict of JSON values that is saved in each checkpoint, and that all callbacks share.

        Tuples and arrays become lists. It may take 256 KiB.
        """
        return self._saved.own

    @state.setter
    def state(self, value: Mapping[str, Any]) -> None:
        self._saved.own = dict(value)

    @property
    def metrics(self) -> dict[str, float]:
        """Each training metric's mean over the last iteration that had it.

        `return` is missing until an episode has ended.
        """
        return dict(self._saved.metrics)

    def log(self, **values: Any) -> None:
        """Adds numbers to the metrics, under their own names.

        A training row holds the latest value. In `on_evaluation` they go into that evaluation's row.
        """
        for name, value in values.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(number, numbers.Real):
                raise InputError(f"run.log: {name} must be a number, but it is {value!r:.60}.")
            self._log(name, float(number))

    def set_env(self, **attributes: Any) -> None:
        """Sets attributes of every training env, on the outermost wrapper or env that has each.

        Values keep their types. Use a property if the env must react. Evaluation keeps the config's env, so
        that its returns stay comparable.

        It acts on data that is not yet under way. With a replay, or `algo.max_lag` above 0, the next
        iteration's data is already being collected. Running episodes are not reset. A collector that joins or
        restarts has the attributes before its first episode.
        """
        if self._config.algo.is_offline:
            raise InputError("run.set_env: this run learns from a dataset, so it has no training envs.")
        require_finite_tree(attributes, "run.set_env")
        self._saved.env |= stored(attributes, "run.set_env")

    def set(self, key: str, value: Any) -> None:
        """Changes a key of `algo`, such as "algo.learning_rate", from the next iteration on.

        It replaces a schedule. It cannot change the sizes of batches or of the replay. A key that you change
        with `hpcrl resume --set` overrides the callback's value.
        """
        if not key.startswith("algo."):
            raise InputError(
                f'run.set changes only keys of algo, such as "algo.learning_rate", and not {key!r}. For an '
                "env, use run.set_env."
            )
        name, old = key.removeprefix("algo."), self._saved.algo
        value = stored(value, key) if is_argument(key) else plain(value, "run.set")
        if name not in old or old[name] != value:
            new = {one: its for one, its in old.items() if not f"{one}.".startswith(f"{name}.")} | {
                name: value
            }
            self._current, self._saved.algo = with_settings(self._config, new), new

    def get(self, key: str) -> Any:
        """Returns the present value of a config key, after any schedule and `set`."""
        value: Any = self._current.model_copy(update={"algo": self._current.algo.at(self.env_steps)})
        try:
            for part in key.split("."):
                if isinstance(value, Mapping):
                    value = value[part if part in value else int(part)]
                elif part.lstrip("-").isdecimal():
                    value = value[int(part)]
                else:
                    value = restored(getattr(value, part), key)
        except (LookupError, AttributeError, TypeError, ValueError):
            raise InputError(f'run.get: the config has no {key!r}. Give a key such as "algo.clip".') from None
        return value

    def stop(self, reason: str = "") -> None:
        """Saves the run, and marks it completed.

        Its score is that of a retest. Resuming it with another `stop` rule goes on.
        """
        self._saved.stop = self._saved.stop or "stopped by a callback" + f": {reason!s:.500}" * bool(reason)

    @functools.cached_property
    def _current(self) -> Config:
        return with_settings(self._config, self._saved.algo) if self._saved.algo else resolved(self._config)
