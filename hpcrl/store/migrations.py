"""Brings the configs that an earlier release stored up to date, so that their runs go on as they began."""

import contextlib
from pathlib import Path
from typing import Any

from hpcrl.config import Config
from hpcrl.config.validation import validate
from hpcrl.core.errors import RunError

_ATARI_TRAINING = ("episodic_life", "reward_clipping")


def stored_config(stored: dict[str, Any], checkpoints: Path) -> Config:
    """Returns the config that a run directory holds. `checkpoints` is the folder of the run's checkpoints."""
    if "images" not in stored["model"] and _has_basic_images(checkpoints):
        stored["model"]["images"] = "basic"
    config = validate(stored)
    # A run that stored no Atari settings trains with them on, which its replay must stay true to.
    added = config.env.kwargs.keys() - stored["env"]["kwargs"]
    config.env.kwargs.update({key: True for key in _ATARI_TRAINING if key in added})
    return config


def search_config(written: dict[str, Any], trial: Config) -> dict[str, Any]:
    """Returns the config of a search, as its user wrote it, with the algo.max_lag that a `trial` of it has.

    A search stores no defaults, and PPO's was 1 in release 0.1.0.
    """
    space = written["tune"]["space"]
    is_chosen = "max_lag" in written["algo"] or "algo.max_lag" in space or "algo.name" in space
    if is_chosen or getattr(trial.algo, "max_lag", None) != 1:
        return written
    return written | {"algo": written["algo"] | {"max_lag": 1}}


def _has_basic_images(checkpoints: Path) -> bool:
    """Returns whether the stored weights read an image otherwise than model.images="auto" would."""
    from hpcrl.store.weights import read_metadata  # which imports Gymnasium

    for path in checkpoints.glob("*/model.safetensors"):
        with contextlib.suppress(RunError, OSError):
            return any(field.detected() != field for field in read_metadata(path).spec.inputs.values())
    return False
