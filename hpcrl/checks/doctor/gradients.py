"""Times each way in which two ranks can sum gradients between GPUs, and finds the fastest one's settings."""

from collections.abc import Callable
from typing import Any

from hpcrl.checks.doctor.findings import Report

_CHECKS = {"host": "MPI through the host", "direct": "CUDA-aware MPI", "nccl": "NCCL"}


def check_gradients(report: Report, time_sums: Callable[[str], tuple[list[dict[str, Any]], str]]) -> None:
    """`time_sums` runs the probe `gpu_sums` for one way in new processes, as a way may crash them."""
    times = {}
    for way, check in _CHECKS.items():
        answers, trouble = time_sums(way)
        if not trouble and [one["correct"] for one in answers] != [True, True]:
            trouble = "the sum is wrong"
        if not trouble:
            times[way] = max(one["milliseconds"] for one in answers)
        is_needed = way == "host"
        fix = "Use another MPI library, or one rank." if is_needed else "Gradients will go another way."
        report.add(check, not trouble, trouble or f"1.7M floats in {times[way]:.2f} ms", fix, vital=is_needed)
    if ranking := sorted(times, key=times.__getitem__):
        best_of_mpi = next((way for way in ranking if way != "nccl"), None)
        report.add("gradients", True, f"{_CHECKS[ranking[0]]} is the fastest", "")
        report.profile.setdefault("cluster", {}).update(
            allreduce="nccl" if ranking[0] == "nccl" else "mpi",
            cuda_aware_mpi="auto" if best_of_mpi == "direct" else False,
        )
