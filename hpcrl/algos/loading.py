"""Builds algorithms and actors from stored weights."""

from pathlib import Path
from typing import Any

from hpcrl.algos import Algorithm
from hpcrl.algos.factory import load_matching, make_algorithm
from hpcrl.algos.network_actor import NetworkActor
from hpcrl.config import Config
from hpcrl.config.credentials import HIDDEN
from hpcrl.config.fields import is_script
from hpcrl.config.validation import resolved, validate
from hpcrl.core.errors import InputError
from hpcrl.envs import Spec
from hpcrl.models import load_arrays
from hpcrl.rollout.actors import Actor, script_actor
from hpcrl.store import weights
from hpcrl.store.inputs import locate
from hpcrl.store.rundir import input_path


def require_spaces(found: Spec, wanted: Spec, key: str) -> None:
    if not found.suits(wanted):
        raise InputError(
            f"{key}: those weights are for an env with {found}. This one has {wanted}."
            f"{found.images_hint(wanted)}"
        )


def from_weights(data: bytes, run_config: Config | None = None) -> Algorithm:
    """Rebuilds an algorithm from the bytes of a weights file, using the config and spec stored in it.

    The values that the file hides come from `run_config`, in case the user's own network reads them.
    """
    metadata = weights.metadata(data)
    config = weights.policy_config(metadata.config)
    if run_config:
        whole = run_config.model_dump()
        config |= {section: _revealed(config[section], whole[section]) for section in ("algo", "model")}
    if HIDDEN in repr(config["model"]):
        raise InputError(
            "A weights file does not hold the credentials in model.kwargs, and its network may depend on "
            "them. Let the network read them from an environment variable."
        )
    config["stop"] = {"env_steps": 1}  # a linear learning rate is not valid without it
    algorithm = make_algorithm(resolved(validate(config)), metadata.spec)
    load_arrays(algorithm.model, weights.decode(data))
    return algorithm


def _revealed(stored: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    hidden = [key for key, value in stored.items() if HIDDEN in repr(value)]
    return stored | {key: whole[key] for key in hidden if whole.get(key)}


def start_from(algorithm: Algorithm, config: Config, data: bytes, key: str) -> None:
    """Loads a weights file into the algorithm, after checking that its spaces and activation match.

    `key` is the config key that names the file, for error messages.
    """
    metadata = weights.metadata(data)
    require_spaces(metadata.spec, algorithm.spec, key)
    if (activation := metadata.config["model"]["activation"]) != config.model.activation:
        raise InputError(f"{key}: those weights need model.activation={activation!r}.")
    load_matching(algorithm, weights.decode(data), key)


def initial(config: Config, spec: Spec, code: Path) -> Algorithm:
    """Returns the algorithm as a new run starts it, with the weights of `init_from` if that is set.

    `code` is the folder of the run's frozen code, which also holds the copies of its input files.
    """
    algorithm = make_algorithm(config, spec)
    if config.init_from:
        start_from(algorithm, config, input_path(code, "init_from").read_bytes(), "init_from")
    return algorithm


def actor_for(source: str, key: str, spec: Spec, code: Path) -> Actor:
    """Returns an actor for the policy that config key `key` names as `source`.

    The source is a script, or weights that were copied into the run. A network acts greedily.
    """
    if is_script(source):
        return script_actor(source, spec, key)
    if not input_path(code, key).exists():
        locate(source, key)  # which says why it could not be copied
    try:
        algorithm = from_weights(input_path(code, key).read_bytes())
    except (InputError, RuntimeError) as error:
        raise InputError(
            f"{key}: its network cannot be built again ({str(error)[:500]}). That run's own model or "
            "algorithm must be in a module that this config can import, and not in its config file."
        ) from None
    require_spaces(algorithm.spec, spec, key)
    return NetworkActor(algorithm, greedy=True)


def guide_of(config: Config, spec: Spec, code: Path) -> Actor | None:
    """Returns the teacher or expert that collectors run beside the learning policy, if there is one."""
    guide = config.algo.guide()
    return actor_for(guide[1], guide[0], spec, code) if guide else None
