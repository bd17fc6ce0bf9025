"""Builds and checks the algorithm that a config names, and loads another run's weights into it."""

import contextlib
import difflib
import importlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hpcrl.config import Config
from hpcrl.config.model import require_model_size
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import GlobalGenerators
from hpcrl.envs import Arrays, Spec
from hpcrl.learning.algorithm import Algorithm
from hpcrl.models import Memory, StateLayout, load_arrays, to_arrays
from hpcrl.models.cnns import CNN
from hpcrl.models.encoder import example_observation
from hpcrl.models.modes import evaluating
from hpcrl.models.networks import CRITIC_PREFIXES
from hpcrl.rollout.actors import Acting

_HOOKS = ("extra_losses", "extra_modules", "transform_rewards")


def make_algorithm(config: Config, spec: Spec) -> Algorithm:
    """Returns the algorithm on the CPU, with initial weights determined by `config.seed`."""
    config.algo.require_support(spec)
    name = config.algo.name
    kind = resolve(name, "algo.name") if ":" in name else built_in(name)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(f"algo.name: {name} must be a subclass of hpcrl.algos.Algorithm.")
    if inspect.isabstract(kind):
        raise InputError(f"algo.name: {name} must define {', '.join(sorted(kind.__abstractmethods__))}.")
    _require_spelling(kind, name)
    with GlobalGenerators(config.seed), _limited_weights():
        algorithm = kind(config.algo, config.model, spec)
    if not isinstance(algorithm.model, nn.Module):
        raise InputError(f"{name}'s build() must return a torch.nn.Module, not {algorithm.model!r:.60}.")
    for module in algorithm.model.modules():
        if isinstance(module, CNN):  # not a user's network, whose view() calls could fail
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if config.model.memory_inputs and not StateLayout.of(algorithm.model).last_step:
        raise InputError(f"model.memory_inputs has no effect, as {name}'s model has no built-in memory.")
    with evaluating(algorithm.model):
        _require_outputs(algorithm, name)
        _require_decisions(algorithm, name)
        if config.model.critic_only or spec.critic_only:
            _require_unprivileged(algorithm, name)
    return algorithm


def built_in(name: str) -> type:
    members = vars(importlib.import_module(f"hpcrl.algos.{name}"))
    return next(member for key, member in members.items() if key.lower() == name.replace("_", ""))


@contextlib.contextmanager
def _limited_weights() -> Iterator[None]:
    """Refuses a layer that passes the limit on a model's size, before its initialisation fills the memory."""
    keys = "the widths in the config's model section, or the size of the observations"
    hook = nn.modules.module.register_module_parameter_registration_hook(
        lambda _module, _name, weights: require_model_size(0 if is_lazy(weights) else weights.nbytes, keys)
    )
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" in str(error):
            require_model_size(math.inf, keys)
        raise
    finally:
        hook.remove()


def _require_spelling(kind: type, name: str) -> None:
    """Refuses a method that is named almost like a hook, as hpcrl would never call it."""
    for method, _ in inspect.getmembers(kind, inspect.isfunction):
        meant = difflib.get_close_matches(method, _HOOKS, 1, 0.85)
        if meant and method not in _HOOKS and not method.startswith("_"):
            raise InputError(
                f"{name} has the method {method}, which hpcrl never calls. Did you mean {meant[0]}? If it is "
                f"a helper of yours, call it _{method}."
            )


def state_size(algorithm: Algorithm) -> int:
    return StateLayout.of(algorithm.model).size


def _example_memory(algorithm: Algorithm) -> Memory:
    layout = StateLayout.of(algorithm.model)
    return layout.memory(torch.zeros(3, layout.size))


@torch.no_grad()
def _require_outputs(algorithm: Algorithm, name: str) -> None:
    spec, wanted = algorithm.spec, (3, algorithm.spec.actions.outputs)
    result = algorithm.outputs(example_observation(spec, 3), _example_memory(algorithm))
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)
    if not is_pair or result[0].shape != wanted:
        came = f"outputs of shape {tuple(result[0].shape)}" if is_pair else f"a {type(result).__name__}"
        raise InputError(
            f"For 3 observations, {name}'s outputs() must return a tensor of shape {wanted} and the next "
            f"state, but it returned {came}."
        )


@torch.no_grad()
def _require_decisions(algorithm: Algorithm, name: str) -> None:
    rng = np.random.default_rng(0)
    memory = _example_memory(algorithm)
    acting = Acting(rng, state=torch.zeros(3, algorithm.exploration_size))
    try:
        result: Any = algorithm.explore(example_observation(algorithm.spec, 3), memory, acting)
    except NotImplementedError:
        raise InputError(f"{name} must define explore(), as its model is not an ActorCritic.") from None
    decision, state = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    action_shape = algorithm.spec.actions.random(rng, 3).shape
    has_rows = isinstance(decision, dict) and all(
        isinstance(values, Tensor | np.ndarray) and values.shape[:1] == (3,) for values in decision.values()
    )
    has_action = has_rows and "action" in decision and decision["action"].shape == action_shape
    state_shape = _shapes(memory.state) if state_size(algorithm) else None
    if not has_action or (state_shape and _shapes(state) != state_shape):
        of_shape = f" of shape {state_shape}" if state_shape else ""
        raise InputError(
            f'For 3 observations, {name}\'s explore() must return a dict of tensors with an "action" of '
            f"shape {action_shape}, and the next state{of_shape}. It returned {result!r:.300}."
        )


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _shapes(part) for name, part in state.items()}
    return tuple(state.shape) if isinstance(state, Tensor) else None


@torch.no_grad()
def _require_unprivileged(algorithm: Algorithm, name: str) -> None:
    try:
        algorithm.outputs(example_observation(algorithm.actor_spec, 3), _example_memory(algorithm))
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"{name} needs a field of model.critic_only, or a privileged one, in order to act ({error}). "
            "Build its policy from self.actor_spec, which lacks those fields, or set model.actor_sees."
        ) from None


def load_matching(algorithm: Algorithm, arrays: Arrays, key: str) -> None:
    """Loads another run's weights. The policy's must all fit, and critic weights that do not are skipped.

    `key` is the config key that names the weights, for error messages.
    """
    own = to_arrays(algorithm.model.state_dict())
    fitting = {
        name: array for name, array in arrays.items() if name in own and own[name].shape == array.shape
    }
    misfits = [
        name for name in {**own, **arrays} if name not in fitting and not name.startswith(CRITIC_PREFIXES)
    ]
    if misfits:
        ours, theirs = (one[misfits[0]].shape if misfits[0] in one else "missing" for one in (own, arrays))
        raise InputError(
            f"{key}: those weights are of another network. {misfits[0]} is {theirs} there, and {ours} here. "
            "Use that run's `model` section and algo.normalize_observations, and an algorithm with the same "
            "kind of network."
        )
    load_arrays(algorithm.model, own | fitting)
