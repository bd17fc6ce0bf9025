"""Defines all messages that roles send to each other, and their MessagePack encoding."""

import json
import math
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from hpcrl.core.failures import Cause
from hpcrl.core.processes import Process
from hpcrl.envs import Arrays
from hpcrl.store.record import Progress

Packed = dict[str, tuple[str, list[int], bytes]]  # name -> dtype, shape, data
PRIVATE = "private/"  # begins the names of a source's statistics that are for a hook, and are no metrics


class Message(Struct, frozen=True, tag=True):
    """The base class of all messages. Each is tagged with the name of its class when it is encoded."""


class Stats(dict[str, tuple[float, float]]):
    """A map from a statistic's name to its (sum, count), so that means merge over ranks and over time."""

    def add(self, name: str, total: float, count: float = 1) -> None:
        old_total, old_count = self.get(name, (0.0, 0.0))
        self[name] = (old_total + total, old_count + count)

    def merge(self, other: dict[str, tuple[float, float]]) -> None:
        for name, (total, count) in other.items():
            self.add(name, total, count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.items() if count}

    def take_private(self) -> "Stats":
        """Removes the statistics whose names begin with `PRIVATE`, and returns them."""
        return Stats({name: self.pop(name) for name in list(self) if name.startswith(PRIVATE)})


class Settings(Struct, frozen=True):
    """What a controller has changed in mid-run, as JSON objects. Ranks pass it on with weights and leases."""

    revision: int = 0  # grows with each change, within one attempt of the learner group
    algo: str = "{}"  # values for keys of the config's `algo` section
    env: str = "{}"  # attributes of the training envs
    players: str = ""  # who else acts in those envs; a rank's hook sets it, and only its controller knows how

    @classmethod
    def merged(cls, parts: list["Settings"]) -> "Settings":
        """Returns the settings of several controllers together. For a key that two set, the later wins."""
        if len(parts) < 2:
            return parts[0] if parts else cls()

        def joined(texts: list[str]) -> str:
            return json.dumps({key: value for text in texts for key, value in json.loads(text).items()})

        revision = sum(one.revision for one in parts)
        return cls(revision, joined([one.algo for one in parts]), joined([one.env for one in parts]))


# Roles to the coordinator.


class Resumed(Message, frozen=True):
    """The learner group is about to train, from a checkpoint or from the start."""

    checkpoint: "Saved | None"
    states: dict[str, str] = {}  # the `Orders.states` that the checkpoint holds
    turn_taking: str | None = None  # as in `Config`, which only a rank can ask of a user's algorithm


class Iterated(Message, frozen=True):
    """The learner group is between two iterations, and waits until `Orders.handled` is its ticket."""

    ticket: str
    progress: Progress
    stats: dict[str, tuple[float, float]]  # of all ranks, since the last such event


class Report(Message, frozen=True):
    """A learner group's progress, with the statistics of all its ranks since the last report."""

    progress: Progress
    replay_size: int | None
    stats: dict[str, tuple[float, float]]
    player: str = ""  # whose weights the group trains, if a controller has named one
    ends_row: bool = False  # whether the training curve gets a row here


class Saved(Message, frozen=True):
    """The learner group has committed a checkpoint. There is one digest of the weights for each rank."""

    progress: Progress
    replay_size: int | None
    weights_digests: list[str]


class Finished(Message, frozen=True):
    """The learner group has stopped training, and has saved unless it had to abandon an iteration."""

    cause: Literal["budget", "ordered", "signal"]  # a stop rule, `Orders.stop` or SIGTERM
    reason: str
    is_saved: bool = True


class EvaluationDue(Message, frozen=True):
    """The learner group has stored the weights of that many env steps, for the evaluator."""

    env_steps: int


class Evaluation(Struct, frozen=True):
    """An order to evaluate stored weights."""

    attempt: int  # of the learner group that made them
    env_steps: int
    is_retest: bool = False  # they have been evaluated, and now get other episodes


class Evaluated(Message, frozen=True):
    """The result of one evaluation. `progress` is that of the evaluated weights."""

    order: Evaluation
    progress: Progress
    mean_return: float
    return_std: float
    values: dict[str, float] = {}  # its other metrics


class Warned(Message, frozen=True):
    """A warning for the coordinator's log and for `hpcrl status`."""

    text: str


class Failed(Message, frozen=True):
    """A role has raised an exception, and waits to be dismissed."""

    text: str
    cause: Cause = "code"


class Survived(Message, frozen=True):
    """A role has met a fault of the site, and goes on."""

    text: str


class Stacks(Message, frozen=True):
    """A role's Python stacks, sent when `Orders.stack_requests` has grown."""

    text: str


class ControllerEvent(Message, frozen=True):
    """An event for one controller. Only that controller knows the type of the body."""

    controller: str
    body: Any


Event = (
    ControllerEvent
    | Stacks
    | Resumed
    | Iterated
    | Report
    | Saved
    | Finished
    | EvaluationDue
    | Evaluated
    | Warned
    | Failed
    | Survived
)


class Heartbeat(Message, frozen=True, kw_only=True):
    """A role's regular message to the coordinator, which shows that it is alive and carries its events."""

    process: Process
    attempt: int
    address: str | None = None  # where it listens
    stuck_seconds: float | None = 0.0  # since the main thread's last `keep_alive`; None during startup
    by_hand: bool = False  # a person started it, so it may replace a live process
    made_progress: bool = False  # whether it has done any of its work
    first_event: int = 0  # the number of events[0] among all that this process has sent
    events: list[Event] = []  # each is sent again until it is acknowledged


# The coordinator to roles.


class Ack(Message, frozen=True):
    """The coordinator has handled the role's first `events` events."""

    events: int


class Orders(Message, frozen=True, kw_only=True):
    """The coordinator's instructions for a role. Each message is complete, so a lost one does no harm."""

    learners: list[str] = []  # the addresses of the group's ranks
    attempt: int = 0  # of those ranks
    homes: list[int] | None = None  # for a collector: the ranks that it feeds, or None for all
    in_order: bool = False  # the run is deterministic, and no collector has come or gone
    evaluated_steps: int = -1  # env steps of the weights that were evaluated last
    evaluation: Evaluation | None = None  # for the evaluator
    inference: list[str] = []  # the addresses of the group's inference servers
    controllers: dict[str, Any] = {}  # each controller's own order for this kind of role
    handled: str = ""  # for ranks: the ticket of the last `Iterated` that the controllers have heard
    settings: Settings = Settings()  # for ranks, which apply them before their next iteration
    states: dict[str, str] = {}  # for ranks: each controller's state, to be saved with the next checkpoint
    stack_requests: int = 0  # how often the stacks have been asked for
    stop: bool = False  # save and finish, after the current iteration
    hurry: bool = False  # with `stop`: the job is ending or a person waits, so a long iteration is abandoned
    dismissed: bool = False  # exit


# Collectors to learner ranks.


class Hello(Message, frozen=True):
    """A collector's request for leases. It is sent only to ranks of which the collector holds none."""

    collector: int


class Goodbye(Message, frozen=True):
    """A collector's notice to a rank that is no longer its home, which takes back its leases."""

    collector: int


class WantWeights(Message, frozen=True):
    """A request for the weights to act with, from a collector or an inference server."""

    version: int | None  # None: the latest


class Delivery(Message, frozen=True):
    """The unrolls that fill one lease, with the collector's statistics since its last delivery."""

    collector: int
    lease: int
    unrolls: Packed
    stats: dict[str, tuple[float, float]]


class WantSnapshot(Message, frozen=True):
    """A collector's request for stored weights by name, such as those of a league opponent."""

    name: str


# Learner ranks to collectors.


class Lease(Message, frozen=True, kw_only=True):
    """A rank's permission for a collector to send the given number of unrolls."""

    number: int
    unrolls: int
    oldest: int  # the oldest weights version whose unrolls are accepted
    version: int  # the weights version to act with
    env_steps: int  # the player's count when the unrolls will be learned from, for exploration schedules
    player_version: int = 0  # of the player that the unrolls are for
    turn: int | None = None  # in deterministic mode, its place among all the leases of this collector
    settings: Settings = Settings()


class Weights(Message, frozen=True):
    """The encoded weights that collectors act with. Modules that only the learner uses are left out."""

    version: int  # the number of updates that made them
    data: bytes
    player_version: int = 0  # changes when a controller has replaced the weights, and only grows
    settings: Settings = Settings()
    steps_left: float = math.inf  # until the run ends or another player may come; no lease reaches further


class Snapshot(Message, frozen=True):
    """The stored weights that a `WantSnapshot` asked for."""

    name: str
    data: bytes


# Collectors to an inference server, and back.


class Act(Message, frozen=True):
    """A request for actions. `arrays` holds the observations and recurrent states of a collector's envs."""

    ticket: int  # numbers the collector's requests, so that it can ignore stale answers
    attempt: int  # of the learners
    version: tuple[int, int]  # the oldest player version and weights version that the server may act with
    env_steps: int
    arrays: Packed


class Acted(Message, frozen=True):
    """The actions and new recurrent states for the `Act` with the same ticket."""

    ticket: int
    arrays: Packed


_Request = Hello | Goodbye | WantWeights | Delivery | WantSnapshot | Act
_Answer = Lease | Weights | Snapshot | Acted
_decoder: msgspec.msgpack.Decoder = msgspec.msgpack.Decoder(Heartbeat | Orders | Ack | _Request | _Answer)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes | memoryview) -> Message | None:
    """Returns the message that the bytes encode, or None if they are malformed."""
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def pack(arrays: Arrays) -> Packed:
    return {name: (array.dtype.str, list(array.shape), array.tobytes()) for name, array in arrays.items()}


def unpack(packed: Packed) -> Arrays:
    """Returns read-only arrays over the packed bytes. This is safe, as numpy refuses object dtypes here."""
    return {name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in packed.items()}
