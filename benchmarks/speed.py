"""hpcrl against its peers and against the limit, on the same work, in alternating rounds."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from common import ROOT, has_bf16, header, machine, row, spread, tree_cpu_seconds, until
from hpcrl.config.loading import load
from hpcrl.core.processes import cpu_count, kill_tree
from hpcrl.learning.factory import make_algorithm
from hpcrl.roles.envs import make_run_envs

WARM_UP_SECONDS = 2
WITH_JAX = sys.executable if find_spec("gymnax") else ROOT / ".venv-jax/bin/python"


class Work(NamedTuple):
    config: str
    parameters: int
    updates_per_step: float
    settings: tuple[str, ...] = ()
    python: object = sys.executable  # of the environment that has the workload's simulator


WORK = {
    "w1": Work("benchmarks/workloads/w1.py", 9_155, 16 / 2048),
    "w2": Work("benchmarks/workloads/w2.py", 1_687_719, 16 / 1024),
    "w3": Work("benchmarks/workloads/w3.py", 1_687_206, 1 / 4),
    "w4": Work("benchmarks/workloads/w4.py", 217_871, 1),
    "w5": Work(
        "examples/hover_ppo.py",
        35_589,
        20 / 98_304,
        ("eval.every_steps=None", "stop.eval_return=None", "stop.env_steps=None"),
    ),
    "w6": Work("benchmarks/workloads/w6.py", 9_155, 16 / 32_768, python=WITH_JAX),
    "w7": Work("benchmarks/workloads/w7.py", 201_989, 1 / 512, python=WITH_JAX),
}
BF16, PRIORITIZED = "learner.precision=bf16", "algo.prioritized=True"
COMPILED, EAGER = "learner.compile=True", "learner.compile=False"
CORES = str(cpu_count())
# (program, its settings). A peer runs with the settings that were its fastest on two cores.
PEERS = {
    "w1": ("sb3", "1"),
    "w2": ("sb3", CORES),
    "w3": ("sb3", CORES),
    "w4": ("sbx",),
    "w5": ("rsl-rl", CORES),
    "w6": ("rejax",),
    "w7": ("rejax",),
}
OTHERS = {
    "w1": [("hpcrl", COMPILED), ("sample-factory", "serial"), ("limit",)],
    "w2": [("hpcrl", BF16), ("sample-factory", "serial"), ("limit",)],
    "w3": [("hpcrl", PRIORITIZED), ("limit",)],
    "w4": [("hpcrl", EAGER)],
    "w5": [("hpcrl", COMPILED)],
    "w6": [("hpcrl", EAGER)],
    "w7": [("hpcrl", EAGER)],
}


class Speed(NamedTuple):
    per_second: float  # env steps
    per_cpu_second: float


def command(workload: str, folder: str, program: str, *settings: str) -> list[object]:
    if program == "hpcrl":
        work = WORK[workload]
        changes = [f"--set={setting}" for setting in (*work.settings, *settings)]
        return [work.python, "-m", "hpcrl", "run", ROOT / work.config, "--run-dir", folder, *changes]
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


def reported_updates(folder: str) -> set[int]:
    return {report["updates"] for report in progress(folder)}


def measure(workload: str, program: str, *settings: str, seconds: float = 30) -> Speed:
    work = WORK[workload]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            list(map(str, command(workload, folder, program, *settings))),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            # By the third report, any compiling is over.
            until(lambda: len(reported_updates(folder)) >= 3 or process.poll() is not None, 600, program)
            time.sleep(WARM_UP_SECONDS)
            if process.poll() is not None:
                output.seek(0)
                raise RuntimeError(f"{program} ended:\n{output.read()[-3000:]}")
            began, cpu_seconds = time.time(), tree_cpu_seconds(process.pid)
            time.sleep(seconds)
            cores = (tree_cpu_seconds(process.pid) - cpu_seconds) / (time.time() - began)
            reports = progress(folder)
        finally:
            kill_tree(process.pid)
            process.wait()
    first, last = [report for report in reports if report["time"] <= began][-1], reports[-1]
    updates, steps = last["updates"] - first["updates"], last["env_steps"] - first["env_steps"]
    parameters = last.get("parameters") or hpcrl_parameters(workload)
    # hpcrl reports in mid-iteration, so its steps may be off by one iteration.
    slack = load(ROOT / work.config).cadence.iteration_steps * (program == "hpcrl") + 8
    if parameters != work.parameters or abs(updates / work.updates_per_step - steps) > slack:
        raise RuntimeError(
            f"{program} did other work: {parameters} parameters, {updates} updates in {steps} steps."
        )
    per_second = updates / work.updates_per_step / (last["time"] - first["time"])
    return Speed(per_second, per_second / cores)


@functools.cache
def hpcrl_parameters(workload: str) -> int:
    program = f"import speed; print(speed.count_parameters({workload!r}))"
    return int(subprocess.check_output([str(WORK[workload].python), "-c", program], cwd=ROOT / "benchmarks"))


def count_parameters(workload: str) -> int:
    sys.path.append(str((ROOT / WORK[workload].config).parent))
    config = load(ROOT / WORK[workload].config)
    return sum(
        parameter.numel()
        for parameter in make_algorithm(config, make_run_envs(config, 1).spec).model.parameters()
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
    if ("w3", "hpcrl", PRIORITIZED) in results:
        print(
            f"\nPrioritized to uniform replay on W3: {ratios(('w3', 'hpcrl', PRIORITIZED), ('w3', 'hpcrl'))}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30, help="for which each program is timed")
    parser.add_argument("--all", action="store_true", help="add other settings, other peers and the limit")
    arguments = parser.parse_args()
    keys = [
        (name, *entry)
        for name in arguments.workloads
        for entry in [("hpcrl",), PEERS[name], *OTHERS[name] * arguments.all]
        if has_bf16() or BF16 not in entry
    ]
    results: dict[tuple, list[Speed]] = {key: [] for key in keys}
    for _ in range(arguments.rounds):
        for key in keys:
            results[key].append(measure(*key, seconds=arguments.seconds))
            print(*key, f"{results[key][-1].per_second:,.0f} steps/s", flush=True)
    print(f"\nMedian (range) of {arguments.rounds} rounds, on {machine()}.")
    report(results)


if __name__ == "__main__":
    main()
