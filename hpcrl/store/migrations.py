"""Brings the configs that an earlier release stored up to date, so that their runs go on as they began."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hpcrl.config import Config
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.algos.transitions import FIRST_HINDSIGHT_STEPS, lacks_horizon
from hpcrl.config.changes import flat
from hpcrl.config.env import is_atari
from hpcrl.config.fields import merged
from hpcrl.config.many_envs import SCALED_KEYS
from hpcrl.config.validation import as_written, validate
from hpcrl.core.errors import RunError
from hpcrl.store.identity import DEFAULTS, Identity

_ATARI_TRAINING = ("episodic_life", "reward_clipping")
FIRST_EPISODE_STEPS = 27_000  # at which the first edition cut evaluations off
# The defaults of the first edition, for the keys that have others now.
_FIRST_DEFAULTS: dict[str, list[Any]] = {
    "algo.max_lag": [1],
    "algo.max_weights_age": [1000, 3000],
    "algo.publish_every_steps": [256],
    "algo.unroll_steps": [32],
    "algo.hindsight_steps": [FIRST_HINDSIGHT_STEPS],
    "algo.hindsight_infers_ends": [False],
    "algo.clip_returns": [True],
    "algo.validation_share": [0.1],
    "algo.actor_decay_updates": [0],
    "eval.max_episode_steps": [FIRST_EPISODE_STEPS],
    "env.return_weights": ["first"],
    "env.gets_seed": [False],
    "learner.tf32": ["convolutions"],
    "cluster.cuda_aware_mpi": [False],
}
_FIRST_ON_ATARI: dict[str, list[Any]] = {
    "eval.epsilon": [0.0],
    "env.kwargs.episodic_life": [True],
    "env.kwargs.fire_on_life_loss": [False],
}
_OF_VARIANTS = {"algo.clip_returns": "algo.distribution", "algo.hindsight_infers_ends": "algo.hindsight"}
CHANGED_DEFAULTS = (*_FIRST_DEFAULTS, *_FIRST_ON_ATARI, "algo.normalize_observations", "model.actor_sees")


def stored_config(stored: dict[str, Any], checkpoints: Path) -> Config:
    """Returns the config that a run directory holds. `checkpoints` is the folder of the run's checkpoints."""
    if "actor_sees" not in stored["model"]:
        stored = merged(_told_by_weights(stored, checkpoints), stored)
    if stored["algo"]["name"] in ALGO_CONFIGS:
        stored["algo"] = with_first_algo(stored["algo"])
    first = {"env": {"gets_seed": False}, "learner": {"tf32": "convolutions"}}
    stored = merged(first, _with_first_protocol(stored))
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


def with_first_algo(algo: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored `algo` section with the keys that are newer than it, set to how it has trained."""
    added: dict[str, Any] = {}
    if algo.get("distribution") == "categorical":
        added["clip_returns"] = True
    if algo.get("hindsight"):
        added["hindsight_infers_ends"] = False
    if algo["name"] == "iql":
        added["actor_decay_updates"] = 0
    return added | algo


def _with_first_protocol(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored config that says how it plays Atari, if it is older than eval.epsilon."""
    env = stored["env"]
    if "epsilon" in stored["eval"] or not is_atari(env["id"]):
        return stored
    kwargs = {"fire_on_life_loss": False} | ({"episodic_life": True} if env["id"].endswith("-v5") else {})
    return stored | {
        "env": env | {"kwargs": kwargs | env["kwargs"]},
        "eval": stored["eval"] | {"epsilon": 0.0},
    }


def _first_defaults(given: Collection[str], stored: Config, identity: Identity) -> dict[str, Any]:
    """Returns a run's values of the dotted keys that are not `given`, and whose defaults have changed."""
    if identity.defaults == DEFAULTS:
        return {}
    first = _FIRST_DEFAULTS | (_FIRST_ON_ATARI if is_atari(stored.env.id) else {})
    if stored.algo.name == "td3":
        first["algo.normalize_observations"] = [False]
    if stored.model.actor_sees:
        first["model.actor_sees"] = [stored.model.actor_sees]
    values = flat(stored.model_dump())
    return {key: values[key] for key, old in first.items() if key not in given and values.get(key) in old}


def with_first_defaults(config: Config, stored: Config, identity: Identity) -> Config:
    """Returns a config that continues the run, with the defaults that the run began with."""
    if (config.algo.name, config.env.id) != (stored.algo.name, stored.env.id):
        return config
    sections = {
        "algo": config.algo.model_fields_set,
        "eval": config.eval.model_fields_set,
        "env": config.env.model_fields_set,
        "model": config.model.model_fields_set,
        "learner": config.learner.model_fields_set,
        "cluster": config.cluster.model_fields_set,
        "env.kwargs": config.env.kwargs.keys(),
    }
    given = {f"{section}.{key}" for section, keys in sections.items() for key in keys}
    kept = _first_defaults(given, stored, identity)
    if config.algo.name not in ALGO_CONFIGS:  # a user's class gets its own back from the run's weights
        kept = {key: value for key, value in kept.items() if not key.startswith("algo.")}
    elif lacks_horizon(config.algo):
        kept["algo.hindsight_steps"] = dict(stored.algo)["hindsight_steps"]
    if not kept:
        return config
    data = as_written(config)
    if "images" not in config.model.model_fields_set:
        del data["model"]["images"]
    return validate(_with_keys(data, kept))


def search_config(written: dict[str, Any], trial: Config, identity: Identity) -> dict[str, Any]:
    """Returns the config of a search, as its user wrote it, with the defaults that its first `trial` has."""
    space = written["tune"]["space"]
    given = {*flat(written), *space}
    kept = _first_defaults(given, trial, identity)
    for key, variant in _OF_VARIANTS.items():  # which the first trial need not be
        if identity.defaults != DEFAULTS and variant in space and key not in given:
            kept[key] = _FIRST_DEFAULTS[key][0]
    if identity.defaults != DEFAULTS and trial.learner.envs:  # whose defaults did not follow their number
        values = flat(trial.model_dump())
        kept |= {key: values[key] for key in SCALED_KEYS if key in values and key not in given}
    if "algo.name" in space:
        kept = {key: value for key, value in kept.items() if not key.startswith("algo.")}
    return _with_keys(written, kept)


def _with_keys(data: dict[str, Any], dotted: dict[str, Any]) -> dict[str, Any]:
    for key, value in dotted.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        data = merged(data, value)
    return data


def _told_by_weights(stored: dict[str, Any], checkpoints: Path) -> dict[str, Any]:
    """Returns the keys that say how an older run reads its observations and scores its rewards."""
    from hpcrl.spaces.privileged import privileged_keys  # which imports Gymnasium
    from hpcrl.store.weights import read_metadata

    for path in checkpoints.glob("*/model.safetensors"):
        with contextlib.suppress(RunError, OSError):
            spec = read_metadata(path).spec
            model: dict[str, Any] = {
                "actor_sees": privileged_keys(spec.for_actor(stored["model"].get("critic_only", [])))
            }
            if any(field.detected() != field for field in spec.inputs.values()):
                model["images"] = "basic"
            scores_first = spec.reward_channels > 1 and not stored.get("league")
            return {"model": model, "env": {"return_weights": "first" if scores_first else None}}
    return {}
