"""Says how many runs of a sweep a command in the foreground can train at once."""

import os
from collections import Counter

import psutil

from hpcrl.config import Config
from hpcrl.placement import Plan
from hpcrl.platforms import packing
from hpcrl.platforms.slurm import resources
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes
from hpcrl.store.identity import Sizes, SlurmOptions


def runs_that_fit(config: Config, plan: Plan, sizes: Sizes) -> int:
    """Returns how many runs like this one have their own cores, GPUs and memory on the plan's nodes."""
    if packing.has_fixed_ports(config) or (config.cadence.replay_capacity and not sizes.replay):
        return 1  # a replay that has not been measured may need all the memory
    cpus: Counter[str | None] = Counter()
    gpus: Counter[str | None] = Counter()
    for slot in plan.roles:
        if slot.kind == "learner":
            cpus[slot.host] += config.learner.cpus or 1
        elif slot.kind in ("collector", "inference"):  # the others mostly wait
            cpus[slot.host] += slot.cpus
        if slot.gpu is not None:
            gpus[slot.host] = max(gpus[slot.host], slot.gpu + 1)
    limits = [_free_megabytes(plan) // _megabytes(config, plan, sizes)]
    limits += [node.cpus // cpus[node.name] for node in plan.nodes if cpus[node.name]]
    limits += [node.gpus // gpus[node.name] for node in plan.nodes if gpus[node.name]]
    return max(1, min(limits))


def _megabytes(config: Config, plan: Plan, sizes: Sizes) -> int:
    asked = resources.of_main_job(config, SlurmOptions().holding(sizes, keeps_room=False), None)
    return parse_megabytes(str(asked["mem"])) * (int(str(asked["nodes"])) if plan.platform == "local" else 1)


def _free_megabytes(plan: Plan) -> int:
    free = psutil.virtual_memory().available >> 20
    of_job = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    of_job = of_job or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * plan.nodes[0].cpus
    return min(free, of_job or free)
