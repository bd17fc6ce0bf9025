"""Everything that roles say to each other, as MessagePack."""

from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from hpcrl.core.processes import Process
from hpcrl.envs import Arrays
from hpcrl.store.record import Progress

Packed = dict[str, tuple[str, list[int], bytes]]  # name -> dtype, shape, data


class Message(Struct, frozen=True, tag=True):
    pass


class Stats(dict[str, tuple[float, float]]):
    """name -> (sum, count). Means can then be merged over ranks and over time."""

    def add(self, name: str, total: float, count: float = 1) -> None:
        old_total, old_count = self.get(name, (0.0, 0.0))
        self[name] = (old_total + total, old_count + count)

    def merge(self, other: dict[str, tuple[float, float]]) -> None:
        for name, (total, count) in other.items():
            self.add(name, total, count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.items() if count}


# Roles to the coordinator.


class Resumed(Message, frozen=True):
    """The group is about to train, from a checkpoint or from the start."""

    checkpoint: "Saved | None"


class Report(Message, frozen=True):
    progress: Progress
    replay_size: int | None
    stats: dict[str, tuple[float, float]]
    player: str = ""  # whose weights the group trains, if a controller has named one


class Saved(Message, frozen=True):
    progress: Progress
    replay_size: int | None
    weights_digests: list[str]


class Finished(Message, frozen=True):
    """The group has saved and trains no more."""

    cause: Literal["budget", "ordered", "signal"]
    reason: str
    evaluating: bool  # whether its last weights await evaluation


class Evaluated(Message, frozen=True):
    attempt: int  # of the learner group that made the weights
    progress: Progress
    mean_return: float
    return_std: float


class Warned(Message, frozen=True):
    text: str


class Failed(Message, frozen=True):
    text: str
    bad_input: bool = False


class Stacks(Message, frozen=True):
    text: str


class ControllerEvent(Message, frozen=True):
    """News for one controller. Only that controller knows the type of the body."""

    controller: str
    body: Any


Event = ControllerEvent | Stacks | Resumed | Report | Saved | Finished | Evaluated | Warned | Failed


class Heartbeat(Message, frozen=True, kw_only=True):
    process: Process
    attempt: int
    address: str | None = None  # where it listens
    stuck_seconds: float | None = 0.0  # since its main thread last showed life; None while it starts
    by_hand: bool = False  # a person started it, so it may take the place of a live one
    made_progress: bool = False  # whether it has done any of its work
    first_event: int = 0  # the number of events[0] among all that this process has sent
    events: list[Event] = []  # each is sent again until it is acknowledged


# The coordinator to roles.


class Ack(Message, frozen=True):
    """The coordinator has handled the role's first so many events."""

    events: int


class Orders(Message, frozen=True, kw_only=True):
    """All that the coordinator wants of a role, so that any one message brings it up to date."""

    learners: list[str] = []  # the addresses of the group's ranks
    attempt: int = 0  # of those ranks
    in_order: bool = False  # the run is deterministic, and no collector has come or gone
    evaluated_steps: int = -1  # env steps of the weights that were evaluated last
    inference: list[str] = []  # the addresses of the group's inference servers
    controllers: dict[str, Any] = {}  # each controller's own order for this kind of role
    stack_requests: int = 0  # how often the stacks have been asked for
    stop: bool = False  # save and finish
    dismissed: bool = False  # exit


# Collectors and the evaluator to learner ranks.


class Hello(Message, frozen=True):
    """The collector holds no lease of this rank."""

    collector: int


class WantWeights(Message, frozen=True):
    version: int | None  # None: the latest


class Delivery(Message, frozen=True):
    collector: int
    lease: int
    unrolls: Packed
    stats: dict[str, tuple[float, float]]


class WantSnapshot(Message, frozen=True):
    name: str


class WantEvalWeights(Message, frozen=True):
    """Answered once there are weights to evaluate that are later than this."""

    after_steps: int


# Learner ranks to collectors and the evaluator.


class Lease(Message, frozen=True, kw_only=True):
    """Permission to send so many unrolls."""

    number: int
    iteration: int
    unrolls: int
    oldest: int  # weights version; older unrolls are not wanted
    version: int  # to act with
    env_steps: int  # at which they will be learned from, for exploration schedules
    player_version: int = 0  # that of the weights that the unrolls are for
    turn: int | None = None  # in deterministic mode, its place among all the leases of this collector


class Weights(Message, frozen=True):
    version: int  # the updates that made them
    data: bytes
    player_version: int = 0  # changes when a controller has replaced the weights, which voids all leases


class EvalWeights(Message, frozen=True):
    progress: Progress
    data: bytes


class Snapshot(Message, frozen=True):
    name: str
    data: bytes


# Collectors to an inference server, and back.


class Act(Message, frozen=True):
    ticket: int
    attempt: int  # of the learners
    version: int  # the oldest weights that will do
    env_steps: int
    arrays: Packed


class Acted(Message, frozen=True):
    ticket: int
    arrays: Packed


_Request = Hello | WantWeights | Delivery | WantEvalWeights | WantSnapshot | Act
_Answer = Lease | Weights | EvalWeights | Snapshot | Acted
_decoder: msgspec.msgpack.Decoder = msgspec.msgpack.Decoder(Heartbeat | Orders | Ack | _Request | _Answer)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes | memoryview) -> Message | None:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def pack(arrays: Arrays) -> Packed:
    return {name: (array.dtype.str, list(array.shape), array.tobytes()) for name, array in arrays.items()}


def unpack(packed: Packed) -> Arrays:
    """The arrays are read-only. numpy refuses to build Python objects from bytes."""
    return {name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in packed.items()}
