"""Holds the `Plan` and its parts: plain data that tells a launcher what to start where."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from hpcrl.config.schema import MAIN_GROUP

Kind = Literal["coordinator", "learner", "collector", "evaluator", "inference"]
Platform = Literal["local", "hosts", "slurm", "k8s"]


class Node(Struct, frozen=True):
    """A machine or pod, with the cores and GPUs that the run may use on it."""

    name: str
    cpus: int
    gpus: int = 0
    has_job_gpus: bool = False  # for a local plan: a scheduler's job was given these GPUs


class Slot(Struct, frozen=True, kw_only=True):
    """The place and the resources of one role."""

    name: str
    kind: Kind
    host: str | None  # None: wherever the scheduler finds room
    # A number, or "auto" or "LOW-HIGH" for a free port that the role picks. None: it does not listen.
    port: int | str | None = None
    cpus: int = 1
    gpu: int | None = None  # an index into the node's allocated GPUs
    group: str = MAIN_GROUP
    index: int = 0  # a learner's MPI rank, or another role's number among the roles of its kind


class Group(Struct, frozen=True):
    """A learner group, whose ranks form one MPI world."""

    name: str
    ranks: list[str]
    aggregator: str
    aggregator_port: int | None = None  # on Kubernetes, the port of mpiexec in the group's first pod


class Unit(Struct, frozen=True):
    """The processes that are started and restarted as one: a learner group, or a single other role."""

    name: str
    slots: list[Slot]

    @classmethod
    def of_collector(cls, index: int, cpus: int = 1, group: str = MAIN_GROUP) -> "Unit":
        """Returns the unit of a collector that is not assigned to a host."""
        name = f"collector-{index}"
        return cls(name, [Slot(name=name, kind="collector", host=None, cpus=cpus, group=group, index=index)])

    @property
    def kind(self) -> Kind:
        return self.slots[0].kind

    @property
    def group(self) -> str:
        return self.slots[0].group

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(slot.host for slot in self.slots if slot.host))

    @property
    def elastic(self) -> bool:
        """Says whether the unit is queued as a job of its own, and so may take any time to start."""
        return self.slots[0].host is None


class Share(Struct, frozen=True):
    """A run's part of the cores of a job that trains `parts` runs at once."""

    index: int = 0
    parts: int = 1


WHOLE = Share()


class Plan(Struct, frozen=True, kw_only=True):
    """The table of every role's node, port, CPUs and GPU."""

    format: int = 1
    platform: Platform
    nodes: list[Node]
    groups: list[Group]
    roles: list[Slot]
    gpu_share: float = 1.0  # of each GPU, which is less if other runs of the job use it too
    share: Share = WHOLE  # `nodes` count only the cores of this share

    @property
    def has_job_gpus(self) -> bool:
        """Says whether the plan's GPUs were asked of a scheduler, rather than found on a machine."""
        return self.platform in ("slurm", "k8s") or self.nodes[0].has_job_gpus

    def slot(self, name: str) -> Slot:
        return next(slot for slot in self.roles if slot.name == name)

    def resources(self, live: Collection[str]) -> tuple[int, float]:
        """Returns the numbers of cores and GPUs that the run holds while the roles in `live` are running."""
        if self.platform == "slurm":  # the allocation is paid for, used or not
            elastic = sum(slot.cpus for slot in self.roles if slot.host is None and slot.name in live)
            held_gpus = sum(node.gpus for node in self.nodes) * self.gpu_share
            return sum(node.cpus for node in self.nodes) + elastic, held_gpus
        cpus = min(sum(slot.cpus for slot in self.roles), sum(node.cpus for node in self.nodes))
        gpus = {(slot.host, slot.gpu) for slot in self.roles if slot.gpu is not None}
        return cpus, len(gpus) * self.gpu_share

    def unit(self, name: str) -> Unit:
        """Returns the named unit. A collector need not be in the plan, as collectors can be added later."""
        kind, _, index = name.partition("-")
        if kind == "collector":
            like = next((slot for slot in self.roles if slot.kind == kind), None)
            return Unit.of_collector(
                int(index), like.cpus if like else 1, self.groups[int(index) % len(self.groups)].name
            )
        return next(unit for unit in self.units() if unit.name == name)

    def units(self) -> list[Unit]:
        """Returns the units that the coordinator starts, with the learner groups first."""
        groups = [Unit(f"learners-{group.name}", [*map(self.slot, group.ranks)]) for group in self.groups]
        return groups + [Unit(s.name, [s]) for s in self.roles if s.kind not in ("coordinator", "learner")]
