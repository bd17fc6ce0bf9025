"""What the benchmarks share."""

import contextlib
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
from scipy.stats import binomtest

from hpcrl.core.processes import cpu_count

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
HPCRL = [sys.executable, "-m", "hpcrl"]
TESTBED = str(ROOT / "tests/testbed/slurm-testbed")


def settings(overrides: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value!r}" for key, value in overrides.items()]


def hpcrl(*arguments: object) -> None:
    subprocess.run([*HPCRL, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def until(condition: Callable[[], T], seconds: float, what: str) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.1)
    return result


def tree_cpu_seconds(pid: int) -> float:
    total, root = 0.0, psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def has_bf16() -> bool:
    return any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{cpu_count()} cores of an {name}, {'with' if has_bf16() else 'without'} BF16 instructions"


def score(wins: int, draws: int, losses: int) -> str:
    """Returns a score in which a draw is half a win, its 95% interval (Wilson's) and the three counts."""
    matches = wins + draws + losses
    # Half of the draws count as wins. That widens the interval, as real draws vary less.
    low, high = binomtest(wins + draws // 2, matches).proportion_ci(method="wilson")
    return f"{(wins + draws / 2) / matches:.3f} ({low:.3f} to {high:.3f}); {wins}, {draws}, {losses}"


def counts(result: dict[str, Any]) -> list[int]:
    """Returns the wins, draws and losses in a result of `play_matches`, or in one seat's part of it."""
    return [round(result[key] * result["matches"]) for key in ("wins", "draws", "losses")]
