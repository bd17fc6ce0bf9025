"""This module holds the code that says what sets runs apart: their settings, their code and their data."""

import os
from collections.abc import Sequence
from typing import Any

from hpcrl.config.changes import defines_experiment, flat
from hpcrl.store.digests import code_digest
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import read_trial

# What a run depends on beside its config: the digests of its code and data, and its changes in mid-run.
HISTORY = ("code", "data", "changes")


def run_names(runs: Sequence[RunDir]) -> list[str]:
    """Returns each run's path within the folder that holds them all."""
    top = os.path.commonpath([run.path.parent for run in runs])
    return [str(run.path.relative_to(top)) for run in runs]


def varying_settings(runs: Sequence[RunDir]) -> list[dict[str, Any]]:
    """Returns each run's values of the config keys, and of `HISTORY`, on which the runs do not all agree."""
    configs = [flat(settings_of(run)) | history(run) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    varied = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    return [{key: config[key] for key in varied if key in config} for config in configs]


def settings_of(run: RunDir) -> dict[str, Any]:
    """Returns the run's config. Of its `tune` section, only a trial's number says anything about the run."""
    trial = read_trial(run)
    return run.config().model_dump() | {
        "tune": {"trial": trial.number if trial and not trial.has_left else None}
    }


def history(run: RunDir) -> dict[str, str]:
    """Returns the run's `HISTORY`. Digests that changed between its starts are joined by a plus sign."""
    identity, config = run.identity(), run.config()
    has_data = config.algo.datasets() or config.inputs
    code = [origin.code_digest or code_digest(run.code, config) for origin in identity.origins]
    data = [origin.data_digest or "unknown" for origin in identity.origins] if has_data else []
    changes = [
        f"{key} from {old} at {change.env_steps} steps"
        for change in identity.changes
        for key, (old, _) in change.keys.items()
        if defines_experiment(key) and change.env_steps
    ]
    trial = read_trial(run)
    changes += [f"trial {one.parent} at {one.env_steps} steps" for one in trial.exploits] if trial else []
    parts = ["+".join(dict.fromkeys(one)) or "none" for one in (code, data, changes)]
    return dict(zip(HISTORY, parts, strict=True))
