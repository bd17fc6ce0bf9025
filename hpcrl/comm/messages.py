"""Everything that roles say to each other, as MessagePack."""

from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from hpcrl.envs import Arrays
from hpcrl.league.state import Payoff, Period
from hpcrl.store.record import Process, Progress

Packed = dict[str, tuple[str, list[int], bytes]]  # name -> dtype, shape, data


class Message(Struct, frozen=True, tag=True):
    pass


class Tally(dict[str, tuple[float, float]]):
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
    tally: dict[str, tuple[float, float]]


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


class Played(Message, frozen=True):
    """Finished matches of one player."""

    player: str
    tenure: int | None  # None: it is frozen, and this was a duel
    payoffs: dict[str, Payoff]  # by opponent


class PeriodEnded(Message, frozen=True):
    """The group has saved, and its snapshot is in the pool."""

    number: int


Event = Played | PeriodEnded | Stacks | Resumed | Report | Saved | Finished | Evaluated | Warned | Failed


class Beat(Message, frozen=True, kw_only=True):
    process: Process
    attempt: int
    address: str | None  # where it listens
    stuck_seconds: float | None  # since its main thread last showed life; None while it starts
    by_hand: bool = False  # a person started it, so it may take the place of a live one
    fruitful: bool  # whether it has done any of its work
    events: list[Event] = []


# The coordinator to roles.


class Entrant(Struct, frozen=True):
    """A league's player, with what it takes to play it."""

    name: str
    weights: str | None
    script: str | None
    chance: float = 1.0


class Lineup(Struct, frozen=True):
    player: str
    tenure: int
    opponents: list[Entrant]


class Orders(Message, frozen=True, kw_only=True):
    """All that the coordinator wants of a role, so that any one message brings it up to date."""

    learners: list[str] = []
    attempt: int = 0  # of those ranks
    in_order: bool = False  # deterministic, and no collector has come or gone
    evaluated_steps: int = -1  # env steps of the weights that were evaluated last
    inference: list[str] = []  # the group's servers
    period: Period | None = None  # a league's task for the group
    lineup: Lineup | None = None  # for its collectors
    duels: list[tuple[Entrant, Entrant]] = []  # for the evaluator
    surveys: int = 0  # how often the stacks have been asked for
    stop: bool = False  # save and finish
    dismissed: bool = False  # exit


# Collectors and the evaluator to learner ranks.


class Hello(Message, frozen=True):
    """The collector holds no lease of this rank."""

    collector: int


class WantWeights(Message, frozen=True):
    version: int | None  # None: the latest


class Delivery(Message, frozen=True, kw_only=True):
    collector: int
    lease: int
    unrolls: Packed
    tally: dict[str, tuple[float, float]]


class WantSnapshot(Message, frozen=True):
    name: str


class WantCandidate(Message, frozen=True):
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
    tenure: int = 0  # in a league, of the player that they are for
    turn: int | None = None  # in deterministic mode, its place among all the leases of this collector


class Weights(Message, frozen=True):
    version: int  # the updates that made them
    data: bytes


class Candidate(Message, frozen=True):
    progress: Progress
    data: bytes


class Snapshot(Message, frozen=True):
    name: str
    data: bytes


# Collectors to an inference server, and back.


class Act(Message, frozen=True, kw_only=True):
    ticket: int
    attempt: int  # of the learners
    version: int  # the oldest weights that will do
    env_steps: int
    arrays: Packed


class Acted(Message, frozen=True):
    ticket: int
    arrays: Packed


_decoder: msgspec.msgpack.Decoder = msgspec.msgpack.Decoder(
    Beat
    | Orders
    | Hello
    | WantWeights
    | Delivery
    | WantCandidate
    | Lease
    | Weights
    | Candidate
    | WantSnapshot
    | Snapshot
    | Act
    | Acted
)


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
