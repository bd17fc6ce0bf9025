"""Defines `Actor`, the interface for choosing actions, and the actors that need no torch."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcrl.config import Config
from hpcrl.config.env import is_atari
from hpcrl.config.league import RANDOM
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError
from hpcrl.spaces import trees
from hpcrl.spaces.last_step import LastStep
from hpcrl.spaces.spec import MASK, Arrays, Spec
from hpcrl.spaces.teams import Team

ATARI_EPSILON = 0.001  # Dopamine's, in evaluation


class Acting(NamedTuple):
    """What `explore` needs besides the observations.

    Attributes:
        rng: The generator from which to draw.
        env_steps: The count at which these steps will be learned from. In a league it is the player's own, as
            `Trainer.own_steps` is.
        rung: Each env's position among the envs of all collectors, spread evenly from 0 to 1. It lets envs
            explore at different rates, as in Ape-X's ladder of epsilons (`algo.epsilon.ladder`).
        on_device: In a rank that steps its own envs, `env_steps` and `rung` as tensors, which a CUDA graph
            can read.
        state: `[N, Algorithm.exploration_size]`: a tensor that `explore` changes in place. It is zero at an
            episode's start, and is not recorded.
    """

    rng: np.random.Generator
    env_steps: int = 0
    rung: np.ndarray | float = 0.0
    on_device: tuple[Any, Any] | None = None
    state: Any = None


def exploration_rungs(envs: int, index: int, count: int) -> np.ndarray:
    """Returns `Acting.rung` for the envs of number `index` among `count` collectors or ranks.

    Those are interleaved, so that a missing one leaves no wide gap in the range.
    """
    return (np.arange(envs) * count + index % count) / max(1, envs * count - 1)


class Actor(Protocol):
    """An object that chooses actions for a batch of envs, with a recurrent state of `state_size` each."""

    state_size: int
    last_steps: tuple[LastStep, ...]  # the places in that state at which it wants the last action and reward

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        """Returns a dict of arrays that includes "action", and the next state, [N, state_size].

        The state is zero at the start of an episode.
        """


def initial_state(actor: Actor, count: int) -> np.ndarray:
    return np.zeros((count, actor.state_size), np.float32)


def next_state(actor: Actor, state: Any, action: Any, task_reward: Any, starting: Any) -> Any:
    """Returns the state for the next step, from the one that the actor returned and what the env then did.

    All are arrays, or all are tensors. The state is zero for the envs that are `starting` an episode.
    """
    if not actor.state_size:
        return state
    for last_step in actor.last_steps:
        last_step.write(state, action, task_reward)
    return state * ~starting[:, None]


class RandomActor:
    """An actor that chooses uniformly among the allowed actions."""

    state_size = 0
    last_steps: tuple[LastStep, ...] = ()

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        allowed = self._spec.allowed(observation)
        return {"action": self._spec.actions.random(acting.rng, len(state), allowed)}, state


class EpsilonActor:
    """An actor that replaces a share of another's actions with random ones."""

    def __init__(self, actor: Actor, spec: Spec, epsilon: float) -> None:
        self._actor, self._random, self._epsilon = actor, RandomActor(spec), epsilon
        self.state_size = actor.state_size
        self.last_steps = actor.last_steps

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        decision, state = self._actor.act(observation, state, acting)
        action, is_random = decision["action"].copy(), acting.rng.random(len(state)) < self._epsilon
        if is_random.any():
            action[is_random] = self._random.act(observation, state, acting)[0]["action"][is_random]
        return decision | {"action": action}, state


def evaluation_epsilon(given: float | None, env_id: str | None) -> float:
    """Returns the share of random actions that a value of eval.epsilon stands for."""
    if given is not None:
        return given
    return ATARI_EPSILON if is_atari(env_id) else 0.0


def evaluated(actor: Actor, spec: Spec, config: Config) -> Actor:
    """Returns the actor as evaluations play it, with eval.epsilon."""
    epsilon = evaluation_epsilon(config.eval.epsilon, config.env.id)
    return EpsilonActor(actor, spec, epsilon) if epsilon else actor


class Bot:
    """Names a player that comes with a game, and reads the game itself in place of an observation."""

    state_size = 0
    last_steps: tuple[LastStep, ...] = ()

    def __init__(self, name: str) -> None:
        self.name = name

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        raise InputError(f"The game's own bot {self.name!r} can only be an opponent. Name another player.")


class ScriptedActor:
    """An actor that calls a user's function on each observation, all in the env's own formats.

    If the env gives an action mask beside its observation, the function also gets it as `action_mask`. For a
    team, each of these is a dict with an entry for each active agent.
    """

    state_size = 0
    last_steps: tuple[LastStep, ...] = ()

    def __init__(self, spec: Spec, reference: str, key: str) -> None:
        self._spec, self._name = spec, f"{key} ({reference})"
        self._team = Team(spec) if spec.groups else None
        self._choose: Callable[..., Any] = resolve(reference, key)
        if not callable(self._choose):
            raise InputError(f"{self._name} must be a function from an observation to an action.")

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        spec, team = self._spec, self._team
        chosen = [self._ask(observation, row) for row in range(len(state))]
        try:
            whole = (
                [team.completed(one, observation, row) for row, one in enumerate(chosen)] if team else chosen
            )
            leaves = [
                np.array([trees.pick(one, part.path) for one in whole], float) for part in spec.actions.parts
            ]
            action = spec.actions.from_env(leaves)
            if (allowed := spec.allowed(observation)) is not None and not spec.actions.allows(
                action, allowed
            ):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self._name} returned {chosen!r:.100}, and not all of these are allowed. The env's actions "
                f"are {spec.actions}{', with a mask' * (MASK in observation)}."
                + " Return a dict with an action for each agent that the function was given."
                * bool(team)
            ) from None
        return {"action": action}, state

    def _ask(self, observation: Arrays, row: int) -> Any:
        if self._team:
            views = self._team.views(observation, row)
            masks = {name: mask for name, (_, mask) in views.items() if mask is not None}
            return self._choose(
                {name: one for name, (one, _) in views.items()}, **({MASK: masks} if masks else {})
            )
        spec, seen = self._spec, {name: array[row] for name, array in observation.items()}
        return self._choose(spec.member(seen), **({MASK: seen[MASK]} if spec.has_outside_mask else {}))


def script_actor(script: str, spec: Spec, key: str) -> Actor:
    if script == RANDOM:
        return RandomActor(spec)
    return found if isinstance(found := resolve(script, key), Bot) else ScriptedActor(spec, script, key)
