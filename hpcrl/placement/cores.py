"""Chooses the CPUs of each role on a node, by pure functions. A CPU is a hardware thread, as in Slurm."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from hpcrl.placement.plan import Plan, Slot

_FEWEST_CPUS = 4  # of a role with a GPU, whose drivers and compiler have threads and processes of their own


class Topology(Struct, frozen=True):
    """What a job has of one node."""

    cpus: list[int]  # the threads of a core follow each other
    near: list[list[int]]  # for each of the job's GPUs, the CPUs of its memory domain; empty if unknown
    threads_per_core: int = 1


class _Claim(NamedTuple):
    near: frozenset[int]
    fewest: int


def core_shares(cores: list[int], parts: int) -> list[list[int]]:
    """Divides the cores evenly into runs of neighbours. With too few, parts have to share one."""
    ends = [part * len(cores) // parts for part in range(parts + 1)]
    return [cores[ends[part] : max(ends[part + 1], ends[part] + 1)] for part in range(parts)]


def gpu_owners(plan: Plan, host: str) -> list[Slot]:
    """Returns the ranks and inference servers that have a GPU on the host. The evaluator only borrows one."""
    return [s for s in plan.roles if s.host == host and s.gpu is not None and s.kind != "evaluator"]


def choose_cpus(plan: Plan, slot: Slot, topology: Topology, workers: int = 0) -> list[int]:
    """Returns the CPUs for one of the plan's roles, on a node where the run uses a GPU.

    A rank or an inference server gets its part of its GPU's domain. The other roles may use all CPUs but a
    few of each such part. Each collector has `workers` subprocesses.
    """
    assert slot.host
    owners = gpu_owners(plan, slot.host)
    cpus = _share_of_run(plan, owners, topology)
    if sum(owner.cpus for owner in owners) > len(cpus):
        return cpus
    counts = [max(owner.cpus, _FEWEST_CPUS) for owner in owners]
    if sum(counts) > len(cpus):
        counts = [owner.cpus for owner in owners]
    near = [frozenset(topology.near[owner.gpu or 0]) for owner in owners]
    parts = _deal(cpus, list(map(_Claim, near, counts)))
    if slot in owners:
        return parts[owners.index(slot)]
    others = [one for one in plan.roles if one.host == slot.host and one not in owners]
    busy = sum(
        max(one.cpus, workers if one.kind == "collector" else 0)
        for one in others
        if one.kind not in ("coordinator", "evaluator")  # which mostly wait
    )
    for threads in topology.threads_per_core, 1:
        kept = {cpu for one, part in zip(owners, parts, strict=True) for cpu in part[: one.cpus * threads]}
        # An env may start threads and processes that no plan knows of, so most CPUs stay open to it.
        if len(kept) <= min(len(cpus) // 3, len(cpus) - busy):
            cpus = [cpu for cpu in cpus if cpu not in kept]
            break
    return cpus if slot.gpu is None else _near_if_enough(cpus, topology.near[slot.gpu], _FEWEST_CPUS)


def choose_cpus_alone(plan: Plan, slot: Slot, cpus: list[int], near: Sequence[int]) -> list[int]:
    """Returns the CPUs for a role that sees only its own GPU, and so cannot tell who shares its domain."""
    assert slot.host
    share = core_shares(cpus, plan.share.parts)[plan.share.index]
    everyone = sum(owner.cpus for owner in gpu_owners(plan, slot.host))
    return _near_if_enough(share, near, max(everyone, _FEWEST_CPUS))


def _near_if_enough(cpus: list[int], near: Sequence[int], count: int) -> list[int]:
    found = [cpu for cpu in cpus if cpu in near]
    return found if len(found) >= count else cpus


def _share_of_run(plan: Plan, owners: Sequence[Slot], topology: Topology) -> list[int]:
    """Returns the run's even part of a job's CPUs, as near to its GPUs as the other runs allow."""
    cpus, parts, gpus = topology.cpus, plan.share.parts, len(topology.near)
    if parts == 1 or parts > len(cpus):
        return core_shares(cpus, parts)[plan.share.index]
    # The runs of a job have the same shape, and take turns over the GPUs.
    offsets = [((owner.gpu or 0) - (owners[0].gpu or 0)) % gpus for owner in owners]
    claims = []
    for run in range(parts):
        used = [(run * (max(offsets) + 1) + offset) % gpus for offset in offsets]
        claims.append(
            _Claim(frozenset(cpu for gpu in used for cpu in topology.near[gpu]), len(cpus) // parts)
        )
    return _deal(cpus, claims)[plan.share.index]


def _deal(cpus: list[int], claims: Sequence[_Claim]) -> list[list[int]]:
    """Gives each claim CPUs of its own: its part of its domain, and others if that is less than its fewest.

    There must be enough CPUs for all claims.
    """
    everything = frozenset(cpus)
    domains = [claim.near & everything or everything for claim in claims]
    free, parts = list(cpus), [list[int]() for _ in claims]
    for domain in sorted(dict.fromkeys(domains), key=len):
        members = [number for number, its in enumerate(domains) if its == domain]
        here, sizes = [cpu for cpu in free if cpu in domain], dict.fromkeys(members, 0)
        for _ in here:
            sizes[min(members, key=lambda number: sizes[number] - claims[number].fewest)] += 1
        for number, size in sizes.items():
            parts[number], here = here[:size], here[size:]
        free = [cpu for cpu in free if cpu not in domain]
    for claim, part in zip(claims, parts, strict=True):
        while len(part) < claim.fewest:
            richest = max(range(len(claims)), key=lambda number: len(parts[number]) - claims[number].fewest)
            part.append(free.pop(0) if free else parts[richest].pop())
    return parts
