"""Holds what a run's checkpoints keep of its callbacks."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from hpcrl.config import Config
from hpcrl.config.changes import flat
from hpcrl.core.errors import RunError

CALLBACKS = "callbacks"  # the controller's name
MAX_BYTES = 256 << 10  # the state travels with every order to the ranks


@dataclass
class CallbackState:
    """All that the callbacks have stored, set and heard of."""

    own: dict[str, Any] = field(default_factory=dict)  # `run.state`
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # that each has changed on itself
    metrics: dict[str, float] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)  # from `run.set_env`
    algo: dict[str, Any] = field(default_factory=dict)  # from `run.set`
    stop: str | None = None
    iterated: int = 0  # the env steps of the last iteration that the callbacks have heard of
    evaluated: int = -1  # and of the last evaluation

    def encode(self, config: Config) -> str:
        """Returns the state as JSON. The standard library's is used, because it keeps infinities."""
        text = json.dumps([asdict(self), self._overridden(config), config.stop.model_dump()])
        if len(text) > MAX_BYTES:
            raise RunError(
                f"run.state and what callbacks have set, on themselves too, may take {MAX_BYTES >> 10} KiB "
                f"as JSON, but take {len(text) >> 10} KiB. Keep a window or a running mean in place of a "
                "growing list."
            )
        return text

    @classmethod
    def decode(cls, text: str, config: Config) -> Self:
        """Inverts `encode`. A key or a stop rule that the config has changed since undoes the callbacks'."""
        fields, then, rules = json.loads(text)
        state = cls(**fields)
        now = state._overridden(config)
        state.algo = {key: value for key, value in state.algo.items() if now[key] == then[key]}
        state.stop = state.stop if rules == config.stop.model_dump() else None
        return state

    def _overridden(self, config: Config) -> dict[str, Any]:
        """Returns the config's own values of the keys that the callbacks have set."""
        algo = config.algo.model_dump() if self.algo else {}
        return {key: (algo | flat(algo)).get(key) for key in self.algo}


def plain(value: Any, where: str) -> Any:
    """Returns a copy that is made of JSON's types. Tuples and arrays become lists."""
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise RunError(f"{where} is saved as JSON, whose keys are text. Use str({odd[0]!r}) as the key.")
        return {key: plain(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, where) for item in value]
    if hasattr(value, "tolist"):  # from NumPy or torch
        return plain(value.tolist(), where)
    if not isinstance(value, str | int | float | None):
        raise RunError(
            f"{where} is saved as JSON, which cannot hold {value!r:.60}. Use numbers, text and lists."
        )
    return value
