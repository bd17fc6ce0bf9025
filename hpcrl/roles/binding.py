"""Binds a role's process to its cores."""

import os

from hpcrl.placement import Plan, Slot


def core_shares(cores: list[int], parts: int) -> list[list[int]]:
    """Divides the cores evenly into runs of neighbours. With too few, parts have to share one."""
    ends = [part * len(cores) // parts for part in range(parts + 1)]
    return [cores[ends[part] : max(ends[part + 1], ends[part] + 1)] for part in range(parts)]


def bind(plan: Plan, slot: Slot) -> None:
    """Keeps this process to its run's share of the job's cores. An elastic collector has a job of its own."""
    if plan.share.parts > 1 and slot.name in {role.name for role in plan.roles if role.host}:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, core_shares(cores, plan.share.parts)[plan.share.index])
