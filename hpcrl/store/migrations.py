"""Brings the configs that an earlier release stored up to date, so that their runs go on as they began."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hpcrl.config import Config
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.validation import validate
from hpcrl.core.errors import RunError
from hpcrl.store.identity import DEFAULTS, Identity

_ATARI_TRAINING = ("episodic_life", "reward_clipping")
# The defaults of release 0.1.0, for the keys of `algo` that have others now.
_FIRST_DEFAULTS = {
    "max_lag": [1],
    "max_weights_age": [1000, 3000],
    "publish_every_steps": [256],
    "unroll_steps": [32],
}


def stored_config(stored: dict[str, Any], checkpoints: Path) -> Config:
    """Returns the config that a run directory holds. `checkpoints` is the folder of the run's checkpoints."""
    if "images" not in stored["model"] and _has_basic_images(checkpoints):
        stored["model"]["images"] = "basic"
    config = validate(with_input_rule(stored))
    # A run that stored no Atari settings trains with them on, which its replay must stay true to.
    added = config.env.kwargs.keys() - stored["env"]["kwargs"]
    config.env.kwargs.update({key: True for key in _ATARI_TRAINING if key in added})
    return config


def with_input_rule(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored config that says truly whether a model.factory's inputs are normalised.

    In release 0.1.0 they never were, whatever algo.normalize_observations said.
    """
    algo, model = stored["algo"], stored["model"]
    if "raw_inputs" in model or not model.get("factory"):
        return stored
    if algo["name"] in ALGO_CONFIGS.keys() - {"mappo"} and algo.get("normalize_observations"):
        algo = algo | {"normalize_observations": False}
    return stored | {"algo": algo, "model": model | {"raw_inputs": True}}


def _first_defaults(given: Collection[str], stored: Config, identity: Identity) -> dict[str, Any]:
    """Returns a run's values of the keys that are not `given`, and whose defaults have changed since."""
    if identity.defaults == DEFAULTS:
        return {}
    values = stored.algo.model_dump()
    return {
        key: values[key]
        for key, old in _FIRST_DEFAULTS.items()
        if key not in given and values.get(key) in old
    }


def with_first_defaults(config: Config, stored: Config, identity: Identity) -> Config:
    """Returns a config that continues the run, with the defaults that the run began with."""
    is_same_kind = config.algo.name == stored.algo.name and config.algo.name in ALGO_CONFIGS
    kept = _first_defaults(config.algo.model_fields_set, stored, identity) if is_same_kind else {}
    if not kept:
        return config
    data = config.model_dump()
    if "images" not in config.model.model_fields_set:
        del data["model"]["images"]
    return validate(data | {"algo": data["algo"] | kept})


def search_config(written: dict[str, Any], trial: Config, identity: Identity) -> dict[str, Any]:
    """Returns the config of a search, as its user wrote it, with the defaults that its first `trial` has."""
    space = written["tune"]["space"]
    if "algo.name" in space:
        return written
    given = {*written["algo"], *(key.removeprefix("algo.") for key in space)}
    return written | {"algo": written["algo"] | _first_defaults(given, trial, identity)}


def _has_basic_images(checkpoints: Path) -> bool:
    """Returns whether the stored weights read an image otherwise than model.images="auto" would."""
    from hpcrl.store.weights import read_metadata  # which imports Gymnasium

    for path in checkpoints.glob("*/model.safetensors"):
        with contextlib.suppress(RunError, OSError):
            return any(field.detected() != field for field in read_metadata(path).spec.inputs.values())
    return False
