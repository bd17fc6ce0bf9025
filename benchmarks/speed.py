"""hpcrl against its peers and against the limit, on the same work, in alternating rounds."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import HPCRL, ROOT, has_bf16, header, machine, row, spread, tree_cpu_seconds, until
from hpcrl.algos.factory import make_algorithm
from hpcrl.config.loading import load
from hpcrl.core.processes import cpu_count, kill_tree
from hpcrl.envs import make_envs

WARM_UP_SECONDS = 2


class Work(NamedTuple):
    parameters: int
    updates_per_step: float
    seconds: float  # to measure for


WORK = {
    "w1": Work(9_155, 16 / 2048, 6),
    "w2": Work(1_687_719, 16 / 1024, 14),
    "w3": Work(1_687_206, 1 / 4, 12),
}
BF16, PRIORITIZED = "learner.precision=bf16", "algo.prioritized=True"
# (program, its settings). A peer runs with the settings that were its fastest on two cores.
ENTRIES = {
    "w1": [("hpcrl",), ("sb3", "1"), ("sample-factory", "serial"), ("limit",)],
    "w2": [
        ("hpcrl",),
        ("sb3", str(cpu_count())),
        ("limit",),
        ("hpcrl", BF16),
        ("sample-factory", "serial"),
        ("limit", BF16),
    ],
    "w3": [("hpcrl",), ("sb3", str(cpu_count())), ("limit",), ("hpcrl", PRIORITIZED)],
}


class Speed(NamedTuple):
    per_second: float  # env steps
    per_cpu_second: float


def command(workload: str, folder: str, program: str, *settings: str) -> list[object]:
    if program == "hpcrl":
        config = ROOT / f"benchmarks/workloads/{workload}.py"
        return [*HPCRL, "run", config, "--run-dir", folder, *(f"--set={setting}" for setting in settings)]
    if program == "limit":
        return [sys.executable, ROOT / "benchmarks/limit.py", workload, folder, *settings]
    script = ROOT / f"benchmarks/peers/with_{program.replace('-', '_')}.py"
    return [ROOT / f".venv-{program}/bin/python", script, workload, folder, *settings]


def progress(folder: str) -> list[dict]:
    """The reports since the first update."""
    paths = [
        path for path in (Path(folder, "progress.jsonl"), Path(folder, "metrics/main.jsonl")) if path.exists()
    ]
    lines = [
        line for path in paths for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")
    ]
    return [report for report in map(json.loads, lines) if report["updates"]]


def measure(workload: str, program: str, *settings: str) -> Speed:
    work = WORK[workload]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            list(map(str, command(workload, folder, program, *settings))),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            until(lambda: progress(folder) or process.poll() is not None, 300, f"{program}'s first update")
            time.sleep(WARM_UP_SECONDS)
            if process.poll() is not None:
                output.seek(0)
                raise RuntimeError(f"{program} ended:\n{output.read()[-3000:]}")
            began, cpu_seconds = time.time(), tree_cpu_seconds(process.pid)
            time.sleep(work.seconds)
            cores = (tree_cpu_seconds(process.pid) - cpu_seconds) / (time.time() - began)
            reports = progress(folder)
        finally:
            kill_tree(process.pid)
            process.wait()
    first, last = [report for report in reports if report["time"] <= began][-1], reports[-1]
    updates, steps = last["updates"] - first["updates"], last["env_steps"] - first["env_steps"]
    parameters = last.get("parameters") or hpcrl_parameters(workload)
    # hpcrl reports in mid-iteration, so its steps may be off by one iteration.
    if (
        parameters != work.parameters
        or abs(updates / work.updates_per_step - steps) > 2048 * (program == "hpcrl") + 8
    ):
        raise RuntimeError(
            f"{program} did other work: {parameters} parameters, {updates} updates in {steps} steps."
        )
    per_second = updates / work.updates_per_step / (last["time"] - first["time"])
    return Speed(per_second, per_second / cores)


def hpcrl_parameters(workload: str) -> int:
    config = load(ROOT / f"benchmarks/workloads/{workload}.py")
    return sum(
        parameter.numel()
        for parameter in make_algorithm(config, make_envs(config.env, 1).spec).model.parameters()
    )


def report(results: dict[tuple, list[Speed]]) -> None:
    def rates(key: tuple) -> list[float]:
        return [speed.per_second for speed in results[key]]

    def ratios(key: tuple, other: tuple) -> str:
        return (
            spread([a / b for a, b in zip(rates(key), rates(other), strict=True)])
            if other in results
            else "-"
        )

    header("Workload", "Program", "Steps/s", "Steps/CPU-second", "To the fastest peer", "To the limit")
    for key, speeds in results.items():
        workload, program, *settings = key
        peers = [other for other in results if other[0] == workload and other[1] not in ("hpcrl", "limit")]
        fastest = max(peers, key=lambda peer: statistics.median(rates(peer)))
        row(
            workload.upper(),
            ", ".join([program, *(settings if program in ("hpcrl", "limit") else [])]),
            spread(rates(key), ",.0f"),
            f"{statistics.median(speed.per_cpu_second for speed in speeds):,.0f}",
            ratios(key, fastest),
            ratios(key, (workload, "limit", *settings)) if program == "hpcrl" else "-",
        )
    if ("w3", "hpcrl") in results:
        print(
            f"\nPrioritized to uniform replay on W3: {ratios(('w3', 'hpcrl', PRIORITIZED), ('w3', 'hpcrl'))}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keys = [
        (name, *entry)
        for name in arguments.workloads
        for entry in ENTRIES[name]
        if has_bf16() or BF16 not in entry
    ]
    results: dict[tuple, list[Speed]] = {key: [] for key in keys}
    for _ in range(arguments.rounds):
        for key in keys:
            results[key].append(measure(*key))
            print(*key, f"{results[key][-1].per_second:,.0f} steps/s", flush=True)
    print(f"\nMedian (range) of {arguments.rounds} rounds, on {machine()}.")
    report(results)


if __name__ == "__main__":
    main()
