"""Follows every role's memory and descriptors, and the run's files, over a long run of each kind.

All runs train at the same time, with evaluations and checkpoints. It fails if a role's memory grows by more
than 2% over the second half, or its descriptors grow at all. It also fails if a run proves nothing: it ends,
restarts a role, stands still, or has not filled its replay by half time.
"""

import argparse
import contextlib
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from common import HPCRL, ROOT, header, machine, row, settings, until
from hpcrl.core.processes import find
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir

MAX_GROWTH = 2.0  # percent
WINDOW = 0.05  # the share of the time over which a median is taken
START_SECONDS = 900  # dozens of processes import torch at once
STOP_SECONDS = 60
REPLAY = 4096
SETTINGS = {
    "learner.gpus_per_rank": 0,
    "learner.cpus": 1,
    "checkpoint.every_seconds": 10,
    "eval.every_steps": 10_000,
    "eval.episodes": 2,
    "stop.env_steps": None,
    "stop.eval_return": None,
}


class Kind(NamedTuple):
    config: str
    settings: dict[str, Any]
    is_search: bool = False
    has_short_runs: bool = False  # they come and go, so only the search's own process is followed


KINDS = {
    "on-policy": Kind("configs/cartpole_ppo.py", {}),
    "replay": Kind(
        "configs/cartpole_dqn.py",
        {"algo.replay_capacity": REPLAY, "algo.prioritized": True, "algo.steps_per_update": 16},
    ),
    "recurrent": Kind("configs/blind_cartpole_ppo.py", {"algo.epochs": 2}),
    "tensor-env": Kind(
        "examples/hover_ppo.py",
        {"learner.envs": 32, "algo.batch_steps": 32 * 24, "algo.minibatch_size": 32 * 6},
    ),
    "team": Kind("configs/two_step_qmix.py", {"algo.replay_capacity": REPLAY, "algo.steps_per_update": 16}),
    # With so small a cache, the collector loads and drops snapshots all the time.
    "league": Kind(
        "configs/kuhn_league.py",
        {"league.matchmaker": "self_play", "league.cache_size": 2, "stop.periods": None},
    ),
    "search": Kind(
        "configs/cartpole_search.py",
        {"stop.env_steps": 18_000, "tune.trials": 1000, "tune.parallel": 1},
        is_search=True,
        has_short_runs=True,
    ),
    "population": Kind(
        "configs/cartpole_search.py",
        {
            "stop.env_steps": 10**9,
            "tune.scheduler": "pbt",
            "tune.trials": 2,
            "tune.every_steps": 20_000,
            "tune.space": {"algo.learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}},
        },
        is_search=True,
    ),
}


class Usage(NamedTuple):
    memory: float  # MiB
    descriptors: int


class Reading(NamedTuple):
    """The state of one kind at the end of a window."""

    roles: dict[str, Usage]
    env_steps: dict[str, int]  # by run
    checkpoint_steps: dict[str, int]
    files: int
    file_bytes: int


def own_memory(process: psutil.Process) -> float:
    """Returns the MiB that no file backs, which neither other processes nor the page cache can move."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+) kB", status, re.MULTILINE))) / 1024


def file_sizes(folder: Path) -> list[int]:
    sizes = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # a checkpoint has just been pruned
            if path.is_file():
                sizes.append(path.stat().st_size)
    return sizes


class Subject:
    """The run or search of one kind, and what has been measured of it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.kind = KINDS[name]
        self.path = folder / name
        self.faults: set[str] = set()
        self.readings: list[Reading] = []
        self._roles: dict[str, psutil.Process] = {}
        self._samples: dict[str, list[Usage]] = defaultdict(list)
        self._descendants: set[psutil.Process] = set()
        verb = "tune" if self.kind.is_search else "run"
        arguments = [verb, ROOT / self.kind.config, "--run-dir", self.path, "--no-check"]
        with (folder / f"{name}.txt").open("w") as output:
            self.command = psutil.Popen(
                [*HPCRL, *map(str, arguments), *settings(SETTINGS | self.kind.settings)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches it once, through `interrupt`
            )

    @property
    def is_alive(self) -> bool:
        return self.command.poll() is None

    def records(self) -> dict[str, Record]:
        """Returns each run's record, under the prefix of its roles' names."""
        if self.kind.is_search:
            return {f"{run.path.name} ": run.record() for run in SearchDir(self.path).runs()}
        run = RunDir(self.path)
        return {"": run.record()} if run.exists() else {}

    def has_begun(self) -> bool:
        trains = [record.main.progress.updates > 0 for record in self.records().values()]
        return any(trains) if self.kind.has_short_runs else bool(trains) and all(trains)

    def watch(self) -> None:
        """Finds the roles' processes, and notes whatever has ended or restarted."""
        if not self.is_alive:
            self.faults.add(f"its command ended with status {self.command.returncode}")
            return
        self._descendants.update(self.command.children(recursive=True))
        if self.kind.is_search:
            self._roles["search"] = self.command
        for prefix, record in self.records().items():
            self.faults.update(prefix + incident.text for incident in record.incidents)
            if record.main.restarts:
                self.faults.add(f"{prefix}learner restarted")
            if record.state == "failed":
                self.faults.add(f"{prefix}run failed: {record.reason}")
            if not self.kind.has_short_runs:
                self._find_roles(prefix, record)
        for name, process in self._roles.items():
            if not process.is_running():
                self.faults.add(f"{name} ended or restarted")

    def _find_roles(self, prefix: str, record: Record) -> None:
        for role in record.roles:
            if process := find(role):
                self._roles.setdefault(prefix + role.name, process)
                if role.kind == "coordinator" and self.kind.is_search and (watchdog := process.parent()):
                    self._roles.setdefault(prefix + "watchdog", watchdog)

    def sample(self) -> None:
        for name, process in self._roles.items():
            with contextlib.suppress(psutil.Error, OSError):  # `watch` notes that it has ended
                self._samples[name].append(Usage(own_memory(process), process.num_fds()))

    def end_window(self) -> None:
        roles = {
            name: Usage(*map(statistics.median_low, zip(*samples, strict=True)))
            for name, samples in self._samples.items()
            if samples
        }
        self._samples.clear()
        groups = {prefix: record.main for prefix, record in self.records().items()}
        sizes = file_sizes(self.path)
        self.readings.append(
            Reading(
                roles,
                {prefix: group.progress.env_steps for prefix, group in groups.items()},
                {prefix: group.checkpoint.env_steps for prefix, group in groups.items() if group.checkpoint},
                len(sizes),
                sum(sizes),
            )
        )

    def require_full_replay(self) -> None:
        capacity = self.kind.settings.get("algo.replay_capacity", 0)
        for record in self.records().values():
            if (size := record.main.replay_size or 0) < capacity:
                self.faults.add(f"its replay held {size:,} of {capacity:,} steps at half time")

    def require_progress(self) -> None:
        half, end = self.readings
        for what, before, after in (
            ("env steps", half.env_steps, end.env_steps),
            ("checkpoint", half.checkpoint_steps, end.checkpoint_steps),
        ):
            advanced = [steps > before.get(prefix, 0) for prefix, steps in after.items()]
            if not any(advanced) or not (self.kind.has_short_runs or all(advanced)):
                self.faults.add(f"it made no {what} in the second half")
        if all(record.main.eval_return is None for record in self.records().values()):
            self.faults.add("it made no evaluation")

    def report(self) -> None:
        """Prints a row for each role, and notes those that have grown."""
        half, end = self.readings
        steps = f"{sum(end.env_steps.values()):,}"
        if self.kind.is_search:
            steps += f" in {len(end.env_steps)} trials"
        files = f"{half.files:,} → {end.files:,}"
        disk = f"{half.file_bytes / 2**20:.1f} → {end.file_bytes / 2**20:.1f}"
        for name in sorted(half.roles.keys() ^ end.roles.keys()):
            self.faults.add(f"{name} was not there for the whole second half")
        for name in sorted(half.roles.keys() & end.roles.keys()):
            before, after = half.roles[name], end.roles[name]
            growth = 100 * (after.memory / before.memory - 1) if before.memory else 0.0
            if growth > MAX_GROWTH:
                self.faults.add(f"{name}'s memory grew by {growth:.1f}%")
            descriptors = f"{before.descriptors} → {after.descriptors}"
            if after.descriptors > before.descriptors:
                self.faults.add(f"{name}'s descriptors grew, {descriptors}")
            memory = f"{before.memory:.1f} → {after.memory:.1f}"
            row(self.name, name, steps, memory, f"{growth:+.1f}%", descriptors, files, disk)
            steps = files = disk = ""  # they are the whole kind's

    def interrupt(self) -> None:
        if self.is_alive:
            self._descendants.update(self.command.children(recursive=True))
            self.command.send_signal(signal.SIGTERM)

    def finish(self, deadline: float) -> None:
        """Waits for the command, and kills what is left of it. psutil spares a process that reuses an id."""
        with contextlib.suppress(psutil.TimeoutExpired):
            self.command.wait(max(0.0, deadline - time.monotonic()))
        for process in self.command, *self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def repeat(action: Callable[[Subject], None], subjects: list[Subject], pause: float, deadline: float) -> None:
    """Applies the action to all subjects at least once, and until the deadline or until all have ended."""
    while True:
        for subject in subjects:
            action(subject)
        left = deadline - time.monotonic()
        if left <= 0 or not any(subject.is_alive for subject in subjects):
            return
        time.sleep(min(pause, left))


def soak(subjects: list[Subject], seconds: float) -> None:
    """Takes a reading at half time and one at the end. The time counts from when all runs train."""
    until(
        lambda: all(not subject.is_alive or subject.has_begun() for subject in subjects),
        START_SECONDS,
        "all runs to train",
    )
    began, window = time.monotonic(), WINDOW * seconds
    half_time = began + seconds / 2
    for deadline in half_time, began + seconds:
        repeat(Subject.watch, subjects, 5.0, deadline - window)
        if deadline == half_time:
            for subject in subjects:
                subject.require_full_replay()
        repeat(Subject.sample, subjects, window / 30, deadline)
        for subject in subjects:
            subject.watch()
            subject.end_window()
    for subject in subjects:
        subject.require_progress()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--minutes", type=float, default=20)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runs are stopped
    folder, subjects = Path(tempfile.mkdtemp(prefix="hpcrl-soak-")), []
    print(f"The runs are in {folder}, which is kept if there is a fault.", flush=True)
    try:
        for name in dict.fromkeys(arguments.kinds):
            subjects.append(Subject(name, folder))
        soak(subjects, 60 * arguments.minutes)
        print(f"\n{arguments.minutes:g} minutes, on {machine()}. Arrows lead from half time to the end.")
        header("Kind", "Role", "Env steps", "Memory, MiB", "Growth", "Descriptors", "Files", "On disk, MiB")
        for subject in subjects:
            subject.report()
    finally:
        for subject in subjects:
            subject.interrupt()
        deadline = time.monotonic() + STOP_SECONDS
        for subject in subjects:
            subject.finish(deadline)
    if faults := [f"{subject.name}: {fault}" for subject in subjects for fault in sorted(subject.faults)]:
        sys.exit("\n".join(["", *faults]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
