"""This module compares configs, and decides which keys may change in mid-run."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hpcrl.config.credentials import hidden, without_sure_credentials
from hpcrl.config.forms import has_keys, key_names, shown
from hpcrl.config.parts import PART_SECTIONS
from hpcrl.config.schema import Config
from hpcrl.core.errors import InputError

Changes = dict[str, tuple[Any, Any]]  # dotted key -> (old, new)
_LEFT_OUT = "(left out)"
_ALWAYS_CHANGEABLE = (
    "env.error_budget",
    "env.log_info",
    "env.log_episode",
    "env.needs_gpu",
    "env.allows_one_env",
)


def differences(old: Config, new: Config) -> Changes:
    before, after = (
        flat(one.model_dump()) | {"env.return_weights": one.return_weights} for one in (old, new)
    )
    # A function's default need not be None, so None and a missing argument are two things.
    for own, other in (before, after), (after, before):
        for key, value in own.items():
            is_lacking = value is None and "kwargs." in key and key not in other
            if is_lacking and not any(name.startswith(f"{key}.") for name in other):
                other[key] = _LEFT_OUT
    return {
        key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
    }


def keeping_returns(old: Config, new: Config) -> dict[str, Any]:
    """Returns the overrides with which a run that goes on as `new` still reports the same kind of return."""
    if new.env.return_weights or new.return_weights == old.return_weights:
        return {}
    return {"env.return_weights": old.return_weights or [1.0] * len(new.algo.reward_weights or [])}


def is_new_credential(key: str, old: Any, new: Any) -> bool:
    """Returns whether two values of a key differ in nothing but a credential, as when a token is replaced."""
    return without_sure_credentials(old, key) == without_sure_credentials(new, key)


def beyond_credentials(changes: Changes) -> Changes:
    return {key: change for key, change in changes.items() if not is_new_credential(key, *change)}


def defines_experiment(key: str) -> bool:
    """Returns whether the key affects what is learned, rather than where, how long or how fast."""
    sections = {"name", "seed", "init_from", "env", "model", "algo", "callbacks"}
    if key.startswith("league"):  # except the keys that only affect placement and memory
        return key.removeprefix("league.") not in ("groups", "groups_per_node", "cache_size")
    if key.startswith("algo.class_facts."):  # which follow from the other keys
        return False
    return key.partition(".")[0] in sections and key not in _ALWAYS_CHANGEABLE


def changes_scores(key: str) -> bool:
    """Returns whether trials of a search no longer compare if they differ in this key."""
    is_about_scores = key.startswith(("stop.", "eval.", "tune.")) and key not in (
        "eval.video_every_steps",
        "tune.trials",
        "tune.parallel",
    )
    return is_about_scores or defines_experiment(key)


def require_changeable(changes: Changes, fixed_algo_keys: Collection[str]) -> None:
    """Raises InputError for changed keys that checkpoints depend on. `resume --set` cannot change them."""

    # A schedule is a key for each of its fields, so a change to or from one also shows a None.
    shares = {
        key: new for key, (_, new) in changes.items() if key.split(".")[:2] == ["algo", "dataset_share"]
    }

    def is_fixed(key: str) -> bool:
        section, _, name = key.partition(".")
        if key.startswith(("league.kwargs.", "league.period_steps", "league.decay", "league.duel_matches")):
            return False
        if key in ("model.images", "callbacks"):  # a checkpoint that the first does not suit says so
            return False
        if key in ("env.masks", "env.max_entities"):  # a replay that they do not suit says so
            return False
        if key == "algo.dataset" and changes[key][1] is None:  # the run goes online, and keeps its replay
            return False
        if key in shares and all(share is None for share in shares.values()):
            return "algo.dataset" not in changes  # a run with live data cannot go offline
        if section == "algo":
            return name.partition(".")[0] in fixed_algo_keys
        return defines_experiment(key)

    if fixed := {key: change for key, change in beyond_credentials(changes).items() if is_fixed(key)}:
        raise InputError(
            f"This cannot change in mid-run, as the checkpoints depend on it: {describe(fixed)}. "
            "Start a new run for that."
        )


def describe(changes: Changes) -> str:
    return ", ".join(
        f"{key}: {shown(hidden(old, key))!r} -> {shown(hidden(new, key))!r}"
        for key, (old, new) in changes.items()
    )


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Maps each dotted key to its last part, or to the whole key if another has the same last part."""
    lasts = {key: re.sub(r".*\.(?!-?\d+(\.|$))", "", key) for key in keys}  # an index keeps its list's name
    lasts |= {key: key.removeprefix("model.") for key in keys if key.startswith(PART_SECTIONS)}
    counts = Counter(lasts.values())
    return {key: last if counts[last] == 1 else key for key, last in lasts.items()}


def flat(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings into one dict with dotted keys."""
    result = {}
    for name, key in key_names(data).items():
        value = data[key]
        result.update(flat(value, f"{prefix}{name}.") if has_keys(value) else {f"{prefix}{name}": value})
    return result
