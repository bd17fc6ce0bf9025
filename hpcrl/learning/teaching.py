"""Runs a teacher beside the policy that learns from it, in collectors and on a rank's device alike."""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from hpcrl.envs import MASK, Arrays, Spec
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.compiler import outside_graph
from hpcrl.learning.network_actor import CPU, NetworkActor
from hpcrl.learning.unrolls import where_rows
from hpcrl.models import Tensors, to_arrays, to_device
from hpcrl.models.noise import uniform_noise
from hpcrl.rollout.actors import Acting, Actor
from hpcrl.spaces.last_step import LastStep

_TEACHERS_GROUP = "observation.teacher"


def teachers_fields(teacher: Algorithm, spec: Spec) -> dict[str, str] | None:
    """Returns the env's name for each field that the teacher's policy reads, or None if one does not fit.

    The names are the same, but for Isaac Lab's convention: a student's env shows in a group `teacher` what
    the teacher's env showed as its only input.
    """
    own = teacher.actor_spec
    names = {name: name for name in own.inputs}
    if len(names) == 1 and _TEACHERS_GROUP in spec.fields and _TEACHERS_GROUP not in teacher.spec.fields:
        names = dict.fromkeys(names, _TEACHERS_GROUP)
    given = {name: spec.fields[source] for name, source in names.items() if source in spec.fields}
    if not own.suits(replace(spec, fields=given)):
        return None
    return names | {MASK: MASK} if MASK in spec.fields else names


class NetworkTeacher(NetworkActor):
    """A greedy actor that picks its own fields from an observation, which may have others too."""

    def __init__(self, algorithm: Algorithm, fields: dict[str, str], device: torch.device = CPU) -> None:
        """`fields` is the result of `teachers_fields`."""
        super().__init__(algorithm, greedy=True, device=device)
        self._fields = fields

    def decide(self, observation: Tensors, state: Tensor, acting: Acting) -> tuple[Tensors, Tensor]:
        own = {name: observation[source] for name, source in self._fields.items()}
        return super().decide(own, state, acting)

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        own = {name: observation[source] for name, source in self._fields.items()}
        return super().act(own, state, acting)


class TeacherStudentActor:
    """An actor that runs a student and a teacher on the same observations.

    Its state is the student's followed by the teacher's. The teacher's decisions are recorded as
    "teacher_action" and, if it is a network, "teacher_outputs".
    """

    def __init__(
        self, student: Actor, teacher: Actor, share: Callable[[int], float], device: torch.device = CPU
    ) -> None:
        """Pairs the actors. `share` maps the env step count to the chance of taking the teacher's action."""
        self._student = student
        self._teacher = teacher
        self._share_at = share
        self._share = torch.zeros((), dtype=torch.float64, device=device)  # a tensor, for compiled code
        self.state_size = student.state_size + teacher.state_size
        self.last_steps: tuple[LastStep, ...] = (
            *student.last_steps,
            *(step.moved(student.state_size) for step in teacher.last_steps),
        )

    def advance(self, env_steps: int) -> None:
        """Gives the teacher's share, and the student's schedules, their values after that many env steps."""
        if isinstance(self._student, NetworkActor):
            self._student.advance(env_steps)
        share = self._share_at(env_steps)
        self._share.fill_(share)
        self._is_mixed = share > 0
        self._needs_student = share < 1 or self._student.state_size > 0

    def decide(self, observation: Tensors, state: Tensor, acting: Acting) -> tuple[Tensors, Tensor]:
        """Does what `act` does, for tensors on the device. It can be compiled, so `advance` first."""
        students_state, teachers_state = state.tensor_split([self._student.state_size], 1)
        advice, teachers_state = decide(self._teacher, observation, teachers_state, acting)
        decision = advice
        if self._needs_student:
            decision, students_state = decide(self._student, observation, students_state, acting)
        if self._is_mixed:  # the student's other records, such as log-probabilities, then do not hold
            is_taken = uniform_noise(acting.rng, (len(state),), state.device) < self._share
            decision = {"action": where_rows(is_taken, advice["action"], decision["action"])}
        labels = {f"teacher_{name}": values for name, values in advice.items()}
        return decision | labels, torch.cat([students_state, teachers_state], 1)

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        self.advance(acting.env_steps)
        decision, following = self.decide(_tensors(observation, CPU), to_device(state, CPU), acting)
        return to_arrays(decision), following.numpy()


def decide(actor: Actor, observation: Tensors, state: Tensor, acting: Acting) -> tuple[Tensors, Tensor]:
    """Lets any actor choose for a batch of tensors."""
    if isinstance(actor, NetworkActor) and actor.device.type == state.device.type:
        return actor.decide(observation, state, acting)
    if torch.compiler.is_compiling():
        return outside_graph(decide, actor, observation, state, acting)
    # A script, the client of an inference server and a network on the CPU work on the host.
    decision, following = actor.act(to_arrays(observation), state.numpy(force=True), acting)
    return _tensors(decision, state.device), to_device(following, state.device)


def _tensors(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: to_device(array, device) for name, array in arrays.items()}
