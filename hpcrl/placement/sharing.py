"""Places a run in one of a job's slots, which divide the cores and take turns over the GPUs."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.placement.plan import Node, Plan, Platform, Share, Slot
from hpcrl.placement.transform import transform


def transform_in_slot(
    config: Config, nodes: Sequence[Node], platform: Platform, share: Share, *, elastic: bool = False
) -> Plan:
    """Like `transform`, for a run that has only its share of the job's nodes."""
    parts = [replace(node, cpus=max(1, node.cpus // share.parts)) for node in nodes]
    plan = transform(config, parts, platform, elastic=elastic)
    used = {node.name: gpus_spanned(slot for slot in plan.roles if slot.host == node.name) for node in nodes}
    gpus = {node.name: node.gpus for node in nodes}
    roles = []
    for slot in plan.roles:
        if slot.host and slot.gpu is not None:
            slot = replace(slot, gpu=(slot.gpu + share.index * used[slot.host]) % gpus[slot.host])
        roles.append(slot)
    wanted = share.parts * used[nodes[0].name]
    if platform == "slurm":  # the allocation is paid for, used or not
        gpu_share = 1 / share.parts
    else:
        gpu_share = min(1.0, nodes[0].gpus / wanted) if wanted else 1.0
    return replace(plan, roles=roles, gpu_share=gpu_share, share=share)


def busy_cpus(config: Config, slots: Sequence[Slot]) -> int:
    """Returns the cores that the roles keep busy. The coordinator and the evaluator mostly wait."""
    ranks = sum(slot.kind == "learner" for slot in slots) * (config.learner.cpus or 1)
    return ranks + sum(slot.cpus for slot in slots if slot.kind in ("collector", "inference"))


def gpus_spanned(slots: Iterable[Slot]) -> int:
    """Returns how many GPUs a node needs for these of its roles, which number them from 0."""
    return max((slot.gpu + 1 for slot in slots if slot.gpu is not None), default=0)
