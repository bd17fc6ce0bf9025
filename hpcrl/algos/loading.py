"""Algorithms with stored weights."""

from pathlib import Path

from hpcrl.algos import Algorithm
from hpcrl.algos.factory import adopt, make_algorithm
from hpcrl.algos.network_actor import NetworkActor
from hpcrl.config import Config
from hpcrl.config.fields import is_script
from hpcrl.config.validation import resolved, validate
from hpcrl.core.errors import InputError
from hpcrl.envs import Spec
from hpcrl.models import load_arrays
from hpcrl.rollout.actors import Actor, script_actor
from hpcrl.store import weights
from hpcrl.store.rundir import input_path


def require_spaces(found: Spec, wanted: Spec, key: str) -> None:
    if not found.suits(wanted):
        raise InputError(f"{key}: those weights are for an env with {found}. This one has {wanted}.")


def rebuilt(data: bytes) -> Algorithm:
    """The algorithm that made a weights file, whichever run that was."""
    metadata = weights.metadata(data)
    algorithm = make_algorithm(resolved(validate(metadata.config)), metadata.spec)
    load_arrays(algorithm.model, weights.decode(data))
    return algorithm


def start_from(algorithm: Algorithm, config: Config, data: bytes, key: str) -> None:
    """`key` is the config key that names the weights file, for errors."""
    metadata = weights.metadata(data)
    require_spaces(metadata.spec, algorithm.spec, key)
    if (activation := metadata.config["model"]["activation"]) != config.model.activation:
        raise InputError(f"{key}: those weights need model.activation={activation!r}.")
    adopt(algorithm, weights.decode(data), key)


def initial(config: Config, spec: Spec, code: Path) -> Algorithm:
    """As a new run starts it. `code` is the run's frozen code."""
    algorithm = make_algorithm(config, spec)
    if config.init_from:
        start_from(algorithm, config, input_path(code, "init_from").read_bytes(), "init_from")
    return algorithm


def actor_for(source: str, key: str, spec: Spec, code: Path) -> Actor:
    """The policy that a config key names: a script, or weights of which the run has a copy."""
    if is_script(source):
        return script_actor(source, spec, key)
    try:
        algorithm = rebuilt(input_path(code, key).read_bytes())
    except (InputError, RuntimeError) as error:
        raise InputError(
            f"{key}: its network cannot be built again ({str(error)[:500]}). That run's own model or "
            "algorithm must "
            "be in a module that this config can import, and not in its config file."
        ) from None
    require_spaces(algorithm.spec, spec, key)
    return NetworkActor(algorithm, greedy=True)


def guide_of(config: Config, spec: Spec, code: Path) -> Actor | None:
    guide = config.algo.guide()
    return actor_for(guide[1], guide[0], spec, code) if guide else None
