"""Says how many runs of a sweep a command in the foreground can train at once."""

import os

import psutil

from hpcrl.config import Config
from hpcrl.config.class_answers import known_cadence
from hpcrl.placement import Node, Plan
from hpcrl.placement.sharing import busy_cpus, gpus_spanned
from hpcrl.platforms import memory, packing
from hpcrl.store.identity import Sizes, SlurmOptions


def runs_that_fit(config: Config, plan: Plan, sizes: Sizes) -> int:
    """Returns how many runs like this one have their own cores, GPUs and memory on the plan's nodes."""
    cadence = known_cadence(config)
    if packing.has_fixed_ports(config) or not cadence or (cadence.replay_capacity and not sizes.replay):
        return 1  # a replay that has not been measured may need all the memory
    options, limits = SlurmOptions().holding(sizes, keeps_room=False), []
    for node in plan.nodes:
        if not (slots := [slot for slot in plan.roles if slot.host == node.name]):
            continue
        limits.append(_free_megabytes(node) // memory.of_roles(slots, config, options).total)
        limits.append(node.cpus // max(1, busy_cpus(config, slots)))
        if gpus := gpus_spanned(slots):
            limits.append(node.gpus // gpus)
    return max(1, min(limits))


def _free_megabytes(node: Node) -> int:
    """Returns what this machine has free, within what Slurm gave a job. Other nodes are taken as alike."""
    free = psutil.virtual_memory().available >> 20
    of_job = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    of_job = of_job or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * node.cpus
    return min(free, of_job or free)
