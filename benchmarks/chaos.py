"""Injects seeded faults into DQN runs on CartPole, one on this machine and one on the Slurm testbed.

It fails if a run is lost or hangs, loses more than a checkpoint interval, leaves a process behind, or does
not solve CartPole in the end. It then hits sweeps and a search, all of whose runs must complete.
It needs root, and a Slurm testbed that is up.
"""

import argparse
import contextlib
import itertools
import random
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from chaos_crowds import CROWDS, hit_crowd
from common import HPCRL, ROOT, TESTBED, header, hpcrl, machine, row, settings, spread, until
from hpcrl.platforms.run_status import Role, read_status
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

INTERVAL = 2.0
SAVE_SECONDS = 1.0  # the interval runs from the end of one save to the start of the next
HANG_SECONDS = 4
DEADLINE = 180
SETTINGS = {
    "learner.nodes": 2,
    "learner.gpus_per_rank": 0,
    "collector.count": 2,
    "collector.workers": 1,
    "checkpoint.every_seconds": INTERVAL,
    "coordinator.hang_seconds": HANG_SECONDS,
    "coordinator.start_seconds": 60,
    "stop.env_steps": None,
    "stop.eval_return": None,
}
TARGETS = ("collector", "evaluator", "learner", "coordinator", "all")
FAULTS = [
    *itertools.product(("SIGKILL", "SIGSTOP"), TARGETS),
    ("SIGKILL in a save", "learner"),
    ("SIGKILL in a save", "all"),
    ("SIGKILL", "env worker"),
    ("GPU fault", "learner"),
    ("unwritable", "run directory"),
]
LOCAL_FAULTS = [("SIGHUP under nohup", "command")]
SLURM_FAULTS = [
    ("SIGKILL", "collectors' step"),
    ("cut link", "nodes"),
    ("SIGKILL with Slurm silent", "learner"),
]
# The role that is replaced when such a process dies.
OWNERS = {"env worker": "collector", "collectors' step": "collector"}
SIGNALS = {"SIGSTOP": signal.SIGSTOP, "SIGHUP under nohup": signal.SIGHUP, "GPU fault": signal.SIGABRT}


class Victim:
    def __init__(self, folder: Path, on_slurm: bool, rng: random.Random) -> None:
        self.run, self.on_slurm, self.rng = RunDir(folder), on_slurm, rng
        self.store = Checkpoints(self.run.checkpoints("main"))
        self.saved_at: dict[int, float] = {}  # env steps -> when that checkpoint was committed
        self.torn_saves = 0
        start = [ROOT / "configs/cartpole_dqn.py", "--run-dir", folder, *settings(SETTINGS)]
        self.launch("submit", *start, "--partition=gpu") if on_slurm else self.launch("run", *start)
        until(self.run.exists, DEADLINE, "the run directory")

    def launch(self, *arguments: object) -> None:
        self.command = subprocess.Popen(
            ["nohup", *HPCRL, *map(str, arguments)], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )

    def processes(self) -> list[psutil.Process]:
        return [
            one
            for one in psutil.process_iter(["cmdline"])
            if str(self.run.path) in (one.info["cmdline"] or [])
        ]

    def find(self, role: Role) -> psutil.Process:
        """Testbed nodes number their processes themselves."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error, OSError):
                inner = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].splitlines()[0]
                if (
                    int(inner.split()[-1]) == role.pid
                    and process.environ().get("SLURMD_NODENAME", role.host) == role.host
                ):
                    return process
        raise LookupError(role)

    def status(self):
        status = read_status(self.run)
        if status.state not in ("pending", "running"):
            raise RuntimeError(f"The run was lost: {status.reason}")
        return status

    def await_progress(self) -> list[Role]:
        """Until all six roles are up and a new checkpoint is in."""
        steps = until(lambda: len((s := self.status()).roles) == 6 and s.env_steps, DEADLINE, "all roles")
        until(lambda: (self.status().checkpoint_env_steps or 0) > steps, DEADLINE, "progress")
        return until(lambda: len((s := self.status()).roles) == 6 and s.roles, DEADLINE, "all roles")

    def choose(self, target: str) -> tuple[list[Role], list[psutil.Process]]:
        """Returns the roles that a fault of the target hits, and the processes to signal."""
        roles = self.await_progress()
        fitting = [role for role in roles if role.kind == OWNERS.get(target, target)]
        chosen = roles if target == "all" else self.rng.sample(fitting, min(1, len(fitting)))
        processes = [self.find(role) for role in chosen]
        if target == "env worker":
            processes = until(processes[0].children, DEADLINE, "the env worker")
        elif target == "command":
            processes = [psutil.Process(self.command.pid)]
        elif target == "collectors' step":
            processes = [processes[0].parent()]
        return chosen, processes

    @contextlib.contextmanager
    def lasting(self, fault: str) -> Iterator[None]:
        """Keeps a fault of the site up during the block, and for some seconds after it."""
        commands = {
            "cut link": [[TESTBED, verb, "gpu1", "gpu2"] for verb in ("cut", "mend")],
            "SIGKILL with Slurm silent": [[TESTBED, verb] for verb in ("pause", "unpause")],
            "unwritable": [["chattr", "-R", "-f", flag, self.run.path] for flag in ("+i", "-i")],
        }.get(fault)
        if not commands:
            yield
            return
        subprocess.run(commands[0], check=fault != "unwritable")  # chattr meets files that have just gone
        try:
            yield
            time.sleep(self.rng.uniform(1, 3 * HANG_SECONDS))
        finally:
            subprocess.run(commands[1], check=fault != "unwritable")
            self.ended = time.time()

    def inject(self, fault: str, target: str) -> tuple[float, float]:
        """Returns the seconds that it took to recover, and the seconds of training that were lost."""
        replaced, processes = self.choose(target)
        time.sleep(self.rng.uniform(0, INTERVAL))
        restarts = self.status().restarts
        if "in a save" in fault:
            folder, deadline = (
                self.store.folder / f"{self.store.next_number():06d}",
                time.monotonic() + DEADLINE,
            )
            while not folder.exists() and time.monotonic() < deadline:
                pass
        if fault == "GPU fault":  # as NCCL's watchdog reports one, before it aborts the rank
            with self.run.log(replaced[0].name).open("a") as log:
                log.write("CUDA error: unspecified launch failure\n")
        began = self.ended = time.time()  # of a fault that lasts, recovery counts from its end
        with self.lasting(fault):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(SIGNALS.get(fault, signal.SIGKILL))
            self.note_checkpoints()
        self.torn_saves += "in a save" in fault and not (folder / "manifest.json").exists()

        if fault == "SIGHUP under nohup":
            replaced = []
        lost = self.await_recovery(replaced, restarts, began, self.ended)
        if fault == "GPU fault" and not any("GPU fault" in one.text for one in self.status().incidents):
            raise RuntimeError("The status does not name the GPU fault.")
        return time.time() - self.ended, lost

    def note_checkpoints(self) -> None:
        for number in self.store.numbers():
            with contextlib.suppress(Exception):  # it has just been pruned
                committed = (self.store.folder / self.store.path(number, "manifest.json")).stat().st_mtime
                self.saved_at[self.store.manifest(number).progress.env_steps] = committed

    def await_recovery(self, replaced: list[Role], restarts: int, began: float, ended: float) -> float:
        def is_learning() -> bool:
            roles, rows = self.status().roles, read_rows(self.run.metrics, "main")
            fresh = [one for one in rows[-5:] if one["kind"] == "train" and one["time"] > ended + 0.5]
            trains = fresh and self.run.record().reason == "" and self.run.record().heartbeat > ended
            return len(roles) == 6 and not set(replaced) & set(roles) and bool(trains)

        until(is_learning, DEADLINE, "recovery")
        if self.status().restarts == restarts:
            return 0.0
        log = self.run.log("coordinator").read_text()
        steps = int(log.rpartition("Continuing from the checkpoint at ")[2].split()[0].replace(",", ""))
        if steps < max(self.saved_at):
            raise RuntimeError(
                f"The run went back to {steps} steps, past its checkpoint at {max(self.saved_at)}."
            )
        lost = max(0.0, began - self.saved_at.get(steps, began))
        if lost > INTERVAL + SAVE_SECONDS:
            raise RuntimeError(f"The run lost {lost:.1f} s of training.")
        return lost

    def finish(self) -> str:
        hpcrl("stop", self.run.path)
        self.command.wait()
        if self.on_slurm and (drained := subprocess.check_output(["sinfo", "-hR"], text=True)):
            raise RuntimeError(f"Slurm has taken nodes out of service:\n{drained}")
        steps = read_status(self.run).env_steps
        hpcrl(
            "resume", self.run.path, *settings({"stop.eval_return": 475, "stop.env_steps": steps + 200_000})
        )
        hpcrl("wait", self.run.path)
        status = read_status(self.run)
        curve = [one["env_steps"] for one in read_rows(self.run.metrics, "main") if one["kind"] == "train"]
        if "eval_return" not in status.reason or curve != sorted(set(curve)):
            raise RuntimeError(f"CartPole is not solved, or its curve is not monotonic: {status.reason}")
        if left := self.processes():
            raise RuntimeError(f"Still running: {left}")
        return f"{status.reason}, after {status.restarts} restarts; {self.torn_saves} kills tore a save"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--local", type=int, default=60, help="faults on this machine")
    parser.add_argument("--slurm", type=int, default=40, help="faults on the testbed")
    parser.add_argument("--crowds", nargs="*", choices=CROWDS, default=list(CROWDS))
    arguments = parser.parse_args()
    rng, results = random.Random(arguments.seed), defaultdict(list)
    for on_slurm, count in (False, arguments.local), (True, arguments.slurm):
        if not count:
            continue
        kinds = FAULTS + (SLURM_FAULTS if on_slurm else LOCAL_FAULTS)
        faults = [kinds[-1 - i % len(kinds)] for i in range(count)]
        rng.shuffle(faults)
        victim = Victim(Path(tempfile.mkdtemp(prefix="hpcrl-chaos-")), on_slurm, rng)
        print(f"Run in {victim.run.path}.")
        try:
            for number, fault in enumerate(faults, 1):
                results[*fault, on_slurm].append(result := victim.inject(*fault))
                print(number, *fault, "recovered in {:.1f} s, lost {:.1f} s".format(*result), flush=True)
            print(victim.finish())
        finally:
            hpcrl("stop", victim.run.path)
    crowds = {name: hit_crowd(name, rng) for name in arguments.crowds}
    print()
    header("Runs", "Faults", "Longest recovery", "End")
    for name, (faults, seconds, ending) in crowds.items():
        row(name, str(faults), f"{seconds:.1f}", ending)
    print(f"\n{sum(map(len, results.values()))} faults, on {machine()}. Seconds, as median (range).")
    header("Fault", "Of", "Recovery, local", "Recovery, Slurm", "Most training lost")
    for fault in FAULTS + LOCAL_FAULTS + SLURM_FAULTS:
        local, slurm = results[*fault, False], results[*fault, True]
        times = [spread([seconds for seconds, _ in part], ".1f") if part else "-" for part in (local, slurm)]
        row(*fault, *times, f"{max((lost for _, lost in local + slurm), default=0):.1f}")


if __name__ == "__main__":
    main()
