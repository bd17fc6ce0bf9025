"""gpu.py [DEVICE]: times the workloads briefly on this machine's GPUs. With `cpu`, it only tries itself."""

import sys
from importlib.util import find_spec

import torch

from common import header, row
from hpcrl.core.processes import cpu_count
from speed import BF16, COMPILED, EAGER, WORK, measure

SECONDS = 5
# A node without a network may lack the package of a workload's env.
PACKAGES = {"w2": "ale_py", "w3": "ale_py", "w4": "mujoco", "w6": "gymnax", "w7": "gymnax"}


def main(device: str = "cuda") -> None:
    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        sys.exit("torch finds no GPU here.")
    collectors = max(1, min(4, cpu_count() - 2 * gpus))
    print(f"{gpus} x {torch.cuda.get_device_name() if gpus else 'no GPU'}, {collectors} collectors.")
    cases = [(workload, 1, EAGER) for workload in WORK]
    cases += [("w2", 1, BF16), *((workload, 1, COMPILED) for workload in ("w3", "w4", "w5", "w6", "w7"))]
    cases += [("w2", gpus, f"cluster.allreduce={way}") for way in ("mpi", "nccl") if gpus > 1]
    absent = [workload for workload in WORK if workload in PACKAGES and not find_spec(PACKAGES[workload])]
    for workload in absent:
        print(f"{workload.upper()} is left out, as {PACKAGES[workload]} is not installed.")
    cases = [case for case in cases if case[0] not in absent]
    header("Workload", "Ranks", "Setting", "Steps/s")
    for workload, ranks, setting in cases:
        settings = [f"learner.device={device}", f"learner.ranks_per_node={ranks}", setting]
        if workload in ("w2", "w3"):  # Atari's 8 envs, shared among the collectors
            settings += [f"collector.count={collectors}", f"collector.envs={8 // collectors}"]
        speed = measure(workload, "hpcrl", *settings, seconds=SECONDS if gpus else 4 * SECONDS)
        row(workload.upper(), ranks, setting, f"{speed.per_second:,.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
