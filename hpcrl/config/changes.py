"""Which differences between two configs make another run, and which a run can take on."""

from collections.abc import Mapping
from typing import Any

from hpcrl.config.schema import Config

Changes = dict[str, tuple[Any, Any]]  # dotted key -> (old, new)


def differences(old: Config, new: Config) -> Changes:
    before, after = flat(old.model_dump()), flat(new.model_dump())
    return {
        key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
    }


def defines_experiment(key: str) -> bool:
    """Whether the key says what is learned, and not where, how long or how fast."""
    return key.partition(".")[0] in {"name", "seed", "env", "model", "algo"} and key != "env.error_budget"


def is_fixed(key: str, config: Config) -> bool:
    """Whether checkpoints depend on the key, so that not even `resume --set` may change it."""
    section, _, name = key.partition(".")
    if section == "algo":
        return name == "name" or name in config.algo.fixed_keys
    return defines_experiment(key)


def describe(changes: Changes) -> str:
    return ", ".join(f"{key}: {old!r} -> {new!r}" for key, (old, new) in changes.items())


def flat(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With dotted keys."""
    result = {}
    for key, value in data.items():
        result.update(flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return result
