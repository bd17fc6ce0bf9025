"""Whatever chooses actions for a batch of envs, behind one interface. Nothing here needs torch."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcrl.config.league import RANDOM
from hpcrl.config.references import resolve
from hpcrl.core.errors import InputError
from hpcrl.envs.base import Step
from hpcrl.spaces import trees
from hpcrl.spaces.spec import MASK, Arrays, Spec


class Acting(NamedTuple):
    """The circumstances of a batch of decisions."""

    rng: np.random.Generator
    env_steps: int = 0  # at which they will be learned from
    rung: np.ndarray | float = 0.0  # each env's place among those of all collectors, from 0 to 1


class Actor(Protocol):
    state_size: int

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        """The decisions, each with an "action", and the next state. An episode starts from zeros."""


def initial_state(actor: Actor, count: int) -> np.ndarray:
    return np.zeros((count, actor.state_size), np.float32)


def reset_state(state: np.ndarray, result: Step) -> np.ndarray:
    return state * ~result.starting[:, None] if state.size else state


class RandomActor:
    state_size = 0

    def __init__(self, spec: Spec) -> None:
        self._actions = spec.actions

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        return {"action": self._actions.random(acting.rng, len(state), observation.get(MASK))}, state


class ScriptedActor:
    """A user's function from one observation, as the env gives it, to one of the env's actions."""

    state_size = 0

    def __init__(self, spec: Spec, reference: str, key: str) -> None:
        self._spec, self._name = spec, f"{key} ({reference})"
        self._choose: Callable[..., Any] = resolve(reference, key)
        if not callable(self._choose):
            raise InputError(f"{self._name} must be a function from an observation to an action.")

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        spec, chosen = self._spec, []
        for row in range(len(state)):
            seen = {name: array[row] for name, array in observation.items()}
            chosen.append(
                self._choose(spec.tree(seen), **({MASK: seen[MASK]} if spec.has_outside_mask else {}))
            )
        try:
            leaves = [
                np.array([trees.pick(one, part.path) for one in chosen], float) for part in spec.actions.parts
            ]
            action = spec.actions.from_env(leaves)
            if MASK in observation and not spec.actions.allows(action, observation[MASK]):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self._name} returned {chosen!r:.100}, and not all of these are allowed. The env's actions "
                f"are {spec.actions}{', with a mask' * (MASK in observation)}."
            ) from None
        return {"action": action}, state


def script_actor(script: str, spec: Spec, key: str) -> Actor:
    return RandomActor(spec) if script == RANDOM else ScriptedActor(spec, script, key)


class TeacherStudentActor:
    """A student, with a teacher who sees the same. Its state is the student's, and then the teacher's.

    The teacher's decisions are recorded as "teacher_action" and, if it is a network, "teacher_outputs".
    """

    def __init__(self, student: Actor, teacher: Actor, share: Callable[[int], float]) -> None:
        """`share` gives, for the env steps so far, the chance that the teacher's action is the one taken."""
        self._student, self._teacher, self._share = student, teacher, share
        self.state_size = student.state_size + teacher.state_size

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        own, theirs = np.hsplit(state, [self._student.state_size])
        advice, theirs = self._teacher.act(observation, theirs, acting)
        share = self._share(acting.env_steps)
        decision = advice if share >= 1 and not own.size else None  # then the student need not even run
        if decision is None:
            decision, own = self._student.act(observation, own, acting)
        action = decision["action"].copy()
        if share:
            taken = acting.rng.random(len(state)) < share
            action[taken], decision = advice["action"][taken], {}
        labels = {f"teacher_{name}": array for name, array in advice.items()}
        return decision | labels | {"action": action}, np.hstack([own, theirs])
