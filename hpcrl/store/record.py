"""Holds the contents of status.json: a run's state and progress, as its owner last wrote them."""

import time
from typing import Literal

from msgspec import Struct, field

from hpcrl.core.processes import Process
from hpcrl.placement import MAIN_GROUP
from hpcrl.store.files import FORMAT

State = Literal["pending", "running", "stopped", "completed", "failed"]
LIVE_STATES = ("pending", "running")
_MAX_INCIDENTS = 10
_GPU_FAULTS_TO_EXCLUDE = 2


class Progress(Struct, frozen=True):
    """A learner group's counters. They roll back with its checkpoint."""

    env_steps: int = 0
    updates: int = 0
    seconds: float = 0.0  # of training

    def __str__(self) -> str:
        return f"{self.env_steps:,} env steps and {self.updates:,} updates"


class PlayerState(Struct, frozen=True, kw_only=True):
    """A learner group's current player and period in a league. It rolls back with the group's checkpoint."""

    player: str = ""
    period: int = 0
    player_version: int = field(default=0, name="tenure")  # the period in which the group loaded its weights
    period_began: int = 0  # in env steps
    player_began: int = field(default=0, name="tenure_began")
    earlier_steps: int = 0  # the player's own env steps before this period


class GroupRecord(Struct, kw_only=True):
    """One learner group's part of a `Record`."""

    player: str | None = None  # in a league, the player that the group trains
    progress: Progress = Progress()
    steps_per_second: float = 0.0
    train_return: float | None = None
    eval_return: float | None = None
    replay_size: int | None = None
    restarts: int = 0
    fruitless_starts: int = 0  # since a checkpoint last showed progress
    checkpoint: Progress | None = None
    checkpoint_time: float | None = None
    weights_digests: list[str] = []
    time_shares: dict[str, float] = {}
    policy_lag: float | None = None
    turn_taking: str | None = None  # how to keep all envs busy, if they take turns

    @property
    def restarts_once_resumed(self) -> int:
        """Returns `restarts`, plus one if the run resumes from a checkpoint.

        Collectors are seeded with this number, so it must be the same in serial and distributed runs.
        """
        return self.restarts + (self.checkpoint is not None)


class Incident(Struct, frozen=True):
    """A fault that the run has survived, with how often it came and the Unix time at which it last did."""

    text: str
    count: int
    time: float


class Record(Struct, kw_only=True):
    """The contents of status.json. Its state is out of date if the run was killed; see `read_status`."""

    format: int = FORMAT
    state: State = "pending"
    reason: str = ""
    bad_input: bool = False  # whether the run failed because of the user's input
    generation: int = field(default=0, name="epoch")
    heartbeat: float = 0.0  # Unix time of writing
    groups: dict[str, GroupRecord] = field(default_factory=lambda: {MAIN_GROUP: GroupRecord()})
    job_ids: list[str] = []
    roles: list[Process] = []
    # The command that trains the run in the foreground. In a scheduler's job, only until the run's turn.
    command: Process | None = field(default=None, name="queued_in")
    warnings: list[str] = []
    incidents: list[Incident] = []  # the latest ones, oldest first
    gpu_faults: dict[str, int] = {}  # by node
    errors_forgiven: int = 0
    hosts: list[str] = []  # on which a role has ever run
    cpu_hours: float = 0.0
    gpu_hours: float = 0.0

    @property
    def silence(self) -> float:
        """Returns the seconds since the record was written."""
        return time.time() - self.heartbeat

    @property
    def main(self) -> GroupRecord:
        return self.groups[MAIN_GROUP]

    @property
    def bad_nodes(self) -> list[str]:
        """Returns the nodes that the run should keep off, because their GPUs have failed repeatedly."""
        return sorted(node for node, count in self.gpu_faults.items() if count >= _GPU_FAULTS_TO_EXCLUDE)

    def note(self, text: str) -> None:
        """Adds an incident, or counts it again."""
        text = text[:300]
        count = sum(one.count for one in self.incidents if one.text == text)
        others = [one for one in self.incidents if one.text != text]
        self.incidents = [*others, Incident(text, count + 1, time.time())][-_MAX_INCIDENTS:]

    def keep_groups(self, names: list[str]) -> None:
        """Drops the groups that are not named, and adds an empty record for each new name."""
        self.groups = {name: self.groups.get(name, GroupRecord()) for name in names}

    @property
    def coordinator(self) -> Process | None:
        return next((role for role in self.roles if role.kind == "coordinator"), None)
