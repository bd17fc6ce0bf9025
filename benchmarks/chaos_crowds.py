"""The part of chaos.py that injects faults into sweeps and searches, whose runs share jobs."""

import contextlib
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from common import HPCRL, ROOT, TESTBED, hpcrl, settings, until
from hpcrl.platforms.run_status import Status, read_statuses
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

DEADLINE = 180
RUNS = 4  # of which two train at once
SETTINGS = {
    "learner.gpus_per_rank": 0,
    "collector.count": 1,
    "checkpoint.every_seconds": 2,
    "coordinator.hang_seconds": 4,
    "coordinator.start_seconds": 60,
    "stop.env_steps": None,
    "stop.eval_return": None,
}
SEARCH = {"tune.space": {"algo.batch_size": [32, 64]}, "tune.trials": RUNS, "tune.sampler": "random"}
OF_A_RUN = [
    ("SIGKILL", "collector"),
    ("SIGKILL", "learner"),
    ("SIGKILL", "coordinator"),
    ("SIGSTOP", "coordinator"),
]
OF_A_JOB = [("wall limit", "job"), ("preemption", "job"), ("dead node", "job")]
SECONDS_PER_FAULT = 7  # of each run's training, so that the last fault comes before the runs end
CROWDS = {
    "local sweep": ["run", f"--seeds=1-{RUNS}", "--parallel=2"],
    "packed sweep on Slurm": ["submit", f"--seeds=1-{RUNS}", "--parallel=2", "--runs-per-job=2", "-pcpu"],
    "search on Slurm": ["tune", *settings(SEARCH), "--parallel=2", "-pcpu"],
}


def shell(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


class Crowd:
    def __init__(self, name: str, rng: random.Random) -> None:
        self.folder, self.rng = Path(tempfile.mkdtemp(prefix="hpcrl-chaos-")), rng
        self.on_slurm = "Slurm" in name
        self.faults = OF_A_RUN + (OF_A_JOB if self.on_slurm else [])
        rng.shuffle(self.faults)
        self.seconds = SECONDS_PER_FAULT * len(self.faults)
        self.saved: dict[str, int] = {}  # by run: the env steps of its furthest checkpoint
        given = [ROOT / "configs/cartpole_dqn.py", "--run-dir", self.folder]
        given += settings(SETTINGS | {"stop.seconds": self.seconds})
        self.command = subprocess.Popen([*HPCRL, *CROWDS[name], *map(str, given)], stdout=subprocess.DEVNULL)

    def statuses(self) -> list[Status]:
        found = read_statuses(RunDir.within(self.folder))
        for status in found:
            steps = status.checkpoint_env_steps or 0
            if status.state in ("stopped", "failed"):
                raise RuntimeError(f"{status.run_dir} was lost: {status.reason}")
            if steps < self.saved.get(status.run_dir, 0):
                raise RuntimeError(f"{status.run_dir} went back past its checkpoint, to {steps} steps.")
            self.saved[status.run_dir] = steps
        return found

    def status(self, victim: Status) -> Status:
        return next(status for status in self.statuses() if status.run_dir == victim.run_dir)

    def choose(self) -> Status:
        """Returns a run that has a checkpoint, all its roles, and some seconds left."""

        def candidates() -> list[Status]:
            training = [status for status in self.statuses() if status.checkpoint_env_steps]
            return [
                status for status in training if len(status.roles) == 4 and status.seconds < self.seconds - 6
            ]

        return self.rng.choice(until(candidates, DEADLINE, "a run to hit"))

    def inject(self, fault: str, target: str) -> float:
        """Returns the seconds until the run that was hit had new roles and a new checkpoint."""
        victim = self.choose()
        role = next(
            role for role in victim.roles if role.kind == ("coordinator" if target == "job" else target)
        )
        began = time.monotonic()
        if fault == "wall limit":
            shell("scancel", "--batch", "--signal=USR2", victim.job_ids[0])
        elif fault == "preemption":
            where = ["--partition=urgent", f"--nodelist={role.host}", "--exclusive", "--output=/dev/null"]
            shell("sbatch", *where, "--wait", "--wrap=true")
        elif fault == "dead node":
            shell(TESTBED, "kill-node", role.host)
            until(lambda: self.status(victim).state == "pending", DEADLINE, "Slurm to notice")
            shell(TESTBED, "revive-node", role.host)
        elif self.on_slurm:
            shell(TESTBED, "exec", role.host, "bash", "-c", f"kill -{fault} {role.pid}")
        else:
            os.kill(role.pid, signal.Signals[fault])
        until(lambda: role not in self.status(victim).roles, DEADLINE, "the role to go")
        until(lambda: self.status(victim).state in ("running", "completed"), DEADLINE, "the run to start")
        steps = self.saved[victim.run_dir]

        def has_recovered() -> bool:
            status = self.status(victim)
            return status.state == "completed" or (status.checkpoint_env_steps or 0) > steps

        until(has_recovered, DEADLINE, "a new checkpoint")
        return time.monotonic() - began

    def finish(self) -> str:
        hpcrl("wait", self.folder)
        if self.command.wait() or len(found := self.statuses()) != RUNS:
            raise RuntimeError(f"The command failed, or {self.folder} does not have {RUNS} runs.")
        for status in found:
            rows = read_rows(RunDir(Path(status.run_dir)).metrics, "main")
            curve = [row["env_steps"] for row in rows if row["kind"] == "train"]
            if status.seconds < self.seconds or curve != sorted(set(curve)):
                raise RuntimeError(f"{status.run_dir} ended early, or its curve is not monotonic.")
        until(lambda: not self.leftovers(), DEADLINE, "all processes and jobs to end")
        return f"{RUNS} runs completed, after {sum(status.restarts for status in found)} restarts"

    def leftovers(self) -> list[object]:
        lines = (" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
        jobs = shell("squeue", "--noheader").splitlines() if self.on_slurm else []
        return [*(line for line in lines if str(self.folder) in line), *jobs]


def hit_crowd(name: str, rng: random.Random) -> tuple[int, float, str]:
    """Returns the number of faults, the longest recovery in seconds, and how the runs ended."""
    crowd, times = Crowd(name, rng), []
    print(f"The {name} is in {crowd.folder}.")
    try:
        for fault in crowd.faults:
            times.append(crowd.inject(*fault))
            print(*fault, f"recovered in {times[-1]:.1f} s", flush=True)
        return len(times), max(times), crowd.finish()
    finally:
        with contextlib.suppress(subprocess.CalledProcessError):
            hpcrl("stop", crowd.folder)
