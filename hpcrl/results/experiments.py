"""This module holds the code that says what sets runs apart: their settings, their code and their data."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from hpcrl.config.changes import defines_experiment, flat, is_new_credential
from hpcrl.config.credentials import HIDDEN, Certainty, hidden, hidden_in, shareable
from hpcrl.config.forms import shown
from hpcrl.results.output import printable
from hpcrl.results.tracks import Track, own_track
from hpcrl.store.digests import code_digest
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import read_trial

# What a run depends on beside its config: the digests of its code and data, and its changes in mid-run.
HISTORY = ("code", "data", "changes")
BUDGETS = ("stop.env_steps", "stop.updates", "stop.seconds", "stop.periods")
# What a return means depends on these. A comparison adds the last two to the config's keys.
_TASK_KEYS = (
    "env.id", "env.factory", "env.kwargs", "env.max_episode_steps", "eval.max_episode_steps",
    "env.return_weights", "eval.epsilon", "league.eval_opponent", "league.teams",
    "env.code", "env.reward_wrappers",
)  # fmt: skip

_NUMBERS: dict[str, int] = {}  # of hidden values, in the order in which this process has met them


def run_names(runs: Sequence[RunDir]) -> list[str]:
    """Returns each run's path within the folder that holds them all."""
    top = os.path.commonpath([run.path.parent for run in runs])
    return [str(run.path.relative_to(top)) for run in runs]


def shown_name(run: RunDir, name: str | None = None) -> str:
    """Returns a name of the run, by default its folder's, without the credentials that a sweep put in it."""
    return printable(hidden_in(name or run.path.name, run.config().model_dump()))


def track_name(track: Track) -> str:
    return f"{shown_name(track.run)} on {track.entry}" if track.entry else shown_name(track.run)


def meaning_keys(metric: str) -> list[str]:
    """Returns the keys and sections of a config that say what a metric measures."""
    parts = metric.split("/")
    eval_env = [f"eval.envs.{parts[1]}"] if parts[0] == "eval" and len(parts) > 2 else []
    return [*_TASK_KEYS, *eval_env]


def affects_learning(run: RunDir) -> Callable[[str], bool]:
    """Returns a function that says whether a config key has a say in this run's curves."""
    config = run.config()
    keys = {"learner.precision", "learner.tf32", "stop.eval_return"}
    if config.algo.learning_rate_schedule != "constant":
        keys.add("stop.env_steps")
    if config.callbacks or config.stop.eval_return is not None:  # evaluations then steer the run
        keys |= {"eval.every_steps", "eval.episodes"}
    if config.callbacks:  # which may read the budget, as in run.get("stop.env_steps")
        sources = (path.read_bytes() for path in run.code.rglob("*.py"))
        if any(re.search(rb"""get\(\s*f?["']stop\b""", source) for source in sources):
            keys.update(BUDGETS)
    return lambda key: defines_experiment(key) or key in keys


def varying_settings(runs: Sequence[RunDir]) -> list[dict[str, Any]]:
    """Returns each run's values of the config keys, and of `HISTORY`, on which the runs do not all agree."""
    configs = [flat(settings_of(own_track(run))) | history(run) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    varied = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    return [{key: shown(config[key]) for key in varied if key in config} for config in configs]


def _numbered(value: Any, certainty: Certainty) -> str:
    """Hides a credential. What may be a setting instead gets a number, so that its values stay apart."""
    return HIDDEN if certainty == "sure" else f"{HIDDEN}{_NUMBERS.setdefault(value, len(_NUMBERS) + 1)}"


def settings_of(track: Track) -> dict[str, Any]:
    """Returns the track's config without credentials. Of its `tune` section, only a trial's number counts."""
    trial = read_trial(track.run)
    data = track.config.model_dump()
    data["algo"].pop("class_facts", None)
    return shareable(data, _numbered) | {
        "tune": {"trial": trial.number if trial and not trial.has_left else None}
    }


def history(run: RunDir) -> dict[str, str]:
    """Returns the run's `HISTORY`. Digests that changed between its starts are joined by a plus sign."""
    identity, config = run.identity(), run.config()
    has_data = config.algo.datasets() or config.inputs
    origins = identity.lasting_origins
    code = [origin.code_digest or code_digest(run.code, config) for origin in origins]
    data = [origin.data_digest or "unknown" for origin in origins] if has_data else []
    matters = affects_learning(run)
    changes = [
        f"{key} from {shown(hidden(old, key))} at {change.env_steps} steps"
        for change in identity.changes
        for key, (old, new) in change.keys.items()
        # A run that went on past a goal has learned what it would have without one.
        if matters(key) and key != "stop.eval_return" and change.env_steps
        if not is_new_credential(key, old, new)
    ]
    trial = read_trial(run)
    changes += [f"trial {one.parent} at {one.env_steps} steps" for one in trial.exploits] if trial else []
    parts = ["+".join(dict.fromkeys(one)) or "none" for one in (code, data, changes)]
    return dict(zip(HISTORY, parts, strict=True))
