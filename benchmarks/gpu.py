"""The Atari workloads on this machine's GPUs, in each precision and with each way to average gradients."""

import sys

import torch

from common import header, row
from hpcrl.core.processes import cpu_count
from speed import measure


def main() -> None:
    gpus = torch.cuda.device_count()
    if not gpus:
        sys.exit("torch finds no GPU here.")
    collectors = max(1, cpu_count() - 2 * gpus)
    print(f"{gpus} x {torch.cuda.get_device_name()}, {collectors} collectors.")
    header("Workload", "Ranks", "Precision", "Allreduce", "Steps/s")
    for workload in "w2", "w3":
        for ranks, allreduce in [(1, "mpi"), *([(gpus, "mpi"), (gpus, "nccl")] if gpus > 1 else [])]:
            for precision in "fp32", "bf16":
                settings = [
                    "learner.device=cuda",
                    f"learner.ranks_per_node={ranks}",
                    f"learner.precision={precision}",
                    f"cluster.allreduce={allreduce}",
                    f"collector.count={collectors}",
                    "collector.envs=2",  # so that W2's 8 unrolls come from several collectors
                ]
                speed = measure(workload, "hpcrl", *settings)
                row(
                    workload.upper(),
                    ranks,
                    precision,
                    allreduce if ranks > 1 else "-",
                    f"{speed.per_second:,.0f}",
                )


if __name__ == "__main__":
    main()
