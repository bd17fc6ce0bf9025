"""Many collectors against one coordinator and its ranks, and allreduce time against a model's size.

The collectors are threads, 64 to a process. They speak the real protocol over encrypted sockets, with
hpcrl's own clients, but send the same unrolls again and again at the pace of a slow env.
Connections and bytes are the kernel's counts, which the program `ss` reads.
The allreduce part needs the Slurm testbed, and is left out without it.
"""

import copy
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from common import HPCRL, ROOT, header, machine, row, until
from hpcrl.client.request import Request
from hpcrl.comm.messages import Lease, Stats
from hpcrl.comm.sockets import MAX_DATA_BYTES, Clients, Keys
from hpcrl.config.validation import validate
from hpcrl.platforms.local.launcher import LocalLauncher
from hpcrl.platforms.run_status import read_status
from hpcrl.platforms.site_profile import Profile
from hpcrl.platforms.slurm import commands
from hpcrl.roles.coordinator_main import coordinate
from hpcrl.runtime.coordinator.launcher import Handle
from hpcrl.runtime.coordinator_client import SocketCoordinatorClient
from hpcrl.store.identity import Launch
from hpcrl.store.rundir import RunDir

ENVS, UNROLL, PER_PROCESS = 4, 32, 64
UNROLL_SECONDS = 0.5  # a collector makes 256 steps a second
SECONDS = 30
STEPS_PER_UPDATE = 512


class Repeater:
    """Stands in for a Collector."""

    def __init__(self, unrolls, index):
        self._unrolls, self.index, self.version = unrolls, index, -1

    def take_events(self):
        return []

    def needs_weights(self, lease):
        return self.version < lease.version

    def load(self, weights):
        self.version = weights.version

    def fill(self, lease):
        time.sleep(UNROLL_SECONDS)
        stats = Stats()
        stats.add("seconds/collecting", UNROLL_SECONDS)
        stats.add("return", 0.0)  # or the run would warn that no episode ends
        unrolls = self._unrolls.take(slice(lease.unrolls))
        unrolls.origin["version"][:] = self.version
        return unrolls, stats


def host_collectors(path: Path, generation: int, indices: range) -> None:
    from hpcrl.roles.factory import make_collector
    from hpcrl.runtime.collector.learner_client import LearnerClient

    run = RunDir(path)
    start, secret = run.start(generation), run.secret()
    config, keys = validate(start.config), Keys.for_control(secret, generation)
    lease = Lease(number=0, unrolls=ENVS, oldest=-1, version=0, env_steps=0)
    unrolls, _ = make_collector(config, 0, np.random.default_rng(0), run.code).fill(lease)

    def collect(index: int) -> None:
        slot = start.plan.slot(f"collector-{index}")
        coordinator = SocketCoordinatorClient(slot, 1, start, keys, config.coordinator, "launched")
        while not (addresses := coordinator.orders.learners):
            coordinator.idle()
        ranks = Clients(addresses, Keys.for_data(secret, generation, "main", 1), MAX_DATA_BYTES)
        repeater = Repeater(copy.deepcopy(unrolls), index)
        client = LearnerClient(repeater, coordinator, ranks, time.monotonic, 1, 15)
        while True:
            client.step()

    for index in indices:
        threading.Thread(target=collect, args=(index,), daemon=True).start()
    threading.Event().wait()  # a client ends the process when it is dismissed


class ThreadLauncher(LocalLauncher):
    def start(self, unit, generation, attempt):
        if unit.kind != "collector":
            return super().start(unit, generation, attempt)
        index = unit.slots[0].index
        if index % PER_PROCESS == 0:
            indices = range(index, min(index + PER_PROCESS, self._run.config().collector.count))
            self.host = subprocess.Popen(
                [
                    sys.executable,
                    __file__,
                    "host",
                    self._run.path,
                    *map(str, (generation, indices.start, indices.stop)),
                ]
            )
        return Hosted(self.host)


class Hosted(Handle):
    def __init__(self, process):
        super().__init__()
        self.process = process

    def poll(self):
        return None if self.process.poll() is None else "ended"

    def kill(self):
        self.process.kill()


def train(folder: str, collectors: int, ranks: int) -> None:
    config = dict(
        env=dict(id="CartPole-v1"),
        algo=dict(
            name="dqn",
            unroll_steps=UNROLL,
            steps_per_update=STEPS_PER_UPDATE,
            max_weights_age=collectors * ENVS * UNROLL // STEPS_PER_UPDATE,  # so that all envs step at once
            replay_capacity=10**6,
        ),
        learner=dict(ranks_per_node=ranks),
        collector=dict(count=collectors, envs=ENVS),
        eval=dict(every_steps=None),
    )
    request = Request.from_config(config, Path(folder), {}, Profile(), check=False)
    with request.checked() as (code, _), request.claimed(code, Launch(cwd=folder), "starting") as owner:
        pass
    coordinate(owner, ThreadLauncher(request.run, Launch(cwd=folder)), lambda _: None, [])


class Traffic(NamedTuple):
    """The collectors' open connections to the ranks, and the bytes that have crossed them."""

    connections: int
    data: int
    weights: int  # all that the ranks sent, so with the leases


def traffic(run: RunDir) -> Traffic:
    roles = run.record().roles
    ports = " or ".join(f"dport = :{role.port}" for role in roles if role.kind == "learner")
    lines = subprocess.check_output(["ss", "-HOtin", "state", "established", ports], text=True)
    counts = (map(int, re.findall(rf"bytes_{way}:(\d+)", lines)) for way in ("acked", "received"))
    return Traffic(len(lines.splitlines()), *map(sum, counts))


def measure_collectors(collectors: int, ranks: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = RunDir(Path(folder))
        process = multiprocessing.Process(target=train, args=(folder, collectors, ranks))
        process.start()
        until(
            lambda: len((r := run.record()).roles) == 1 + ranks + collectors and r.main.progress.seconds > 5,
            300,
            "all roles",
        )
        first, before, coordinator = run.record(), traffic(run), psutil.Process(process.pid)
        coordinator.cpu_percent()
        time.sleep(SECONDS)
        busy, last, after = coordinator.cpu_percent(), run.record(), traffic(run)
        began = time.perf_counter()
        subprocess.run([*HPCRL, "status", folder], check=True, stdout=subprocess.DEVNULL)
        status_seconds = time.perf_counter() - began
        os.kill(process.pid, signal.SIGTERM)
        process.join()
        log = run.log("coordinator").read_text()
        assert read_status(run).state == "stopped" and "WARNING" not in log, log
    a, b = first.main.progress, last.main.progress
    rate = (b.env_steps - a.env_steps) / (b.seconds - a.seconds)
    row(
        collectors,
        ranks,
        f"{rate:,.0f}",
        f"{rate / (collectors * ENVS * UNROLL / UNROLL_SECONDS):.0%}",
        f"{after.connections / collectors:.1f}",
        f"{(after.weights - before.weights) / (after.data - before.data):.1f}",
        f"{busy:.1f}%",
        f"{status_seconds:.2f} s",
    )


def measure_traffic(workload: str, steps: int = 6000) -> None:
    """Counts the bytes of a real run of a workload, from one fetch of weights to a later one."""

    def after_next_fetch() -> tuple[int, Traffic]:
        earlier = traffic(run).weights
        until(lambda: traffic(run).weights > earlier + 100_000, 600, "weights")  # leases are far smaller
        time.sleep(0.3)  # for the rest of the message
        return run.record().main.progress.env_steps, traffic(run)

    with tempfile.TemporaryDirectory() as folder:
        run, config = RunDir(Path(folder)), ROOT / f"benchmarks/workloads/{workload}.py"
        with subprocess.Popen([*HPCRL, "run", config, "--run-dir", folder], stdout=subprocess.DEVNULL) as job:
            try:
                until(lambda: run.record().main.progress.updates, 300, "an update")
                last, after = first, before = after_next_fetch()
                while last < first + steps:
                    last, after = after_next_fetch()
            finally:
                job.terminate()
    data = after.data - before.data
    row(workload.upper(), f"{data / (last - first):,.0f}", f"{(after.weights - before.weights) / data:.1f}")


SIZES = (10_000, 1_700_000, 14_000_000)


def time_allreduce() -> None:
    """Runs as a rank."""
    from hpcrl.comm.mpi import MpiCollective

    ranks, medians = MpiCollective(), []

    import torch

    for size in SIZES:
        buffer, times = torch.zeros(size), []
        for _ in range(200 if size < 10**6 else 15):
            ranks.max(np.zeros(1))
            began = time.perf_counter()
            ranks.sum_in_place(buffer)
            times.append(time.perf_counter() - began)
        medians.append(f"{1000 * statistics.median(times):.2f} ms")
    if ranks.rank == 0:
        row(f"{ranks.size} on {os.environ['SLURM_STEP_NUM_NODES']}", *medians)


def main() -> None:
    print(f"On {machine()}.")
    header(
        "Collectors",
        "Ranks",
        "Steps/s",
        "Of what they could make",
        "Connections to ranks per collector",
        "Weights to data",
        "Coordinator's CPU",
        "`hpcrl status`",
    )
    for collectors, ranks in (16, 2), (64, 2), (256, 2), (16, 4), (16, 8), (16, 16):
        measure_collectors(collectors, ranks)
    header("Workload", "Bytes of data per step", "Weights to data")
    for workload in "w3", "w4":
        measure_traffic(workload)
    if commands.has_slurm() and "SLURM_TESTBED_DIR" in os.environ:
        header("Ranks on nodes", *(f"{size:,} parameters" for size in SIZES))
        for ranks, nodes in (1, 1), (2, 2), (4, 2):
            srun = [
                "srun",
                "--partition=urgent",
                "--mpi=pmi2",
                "--quiet",
                f"--nodes={nodes}",
                f"--ntasks={ranks}",
            ]
            subprocess.run(
                [*srun, f"--ntasks-per-node={ranks // nodes}", sys.executable, __file__, "rank"], check=True
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["host", path, generation, start, stop]:
            host_collectors(Path(path), int(generation), range(int(start), int(stop)))
        case ["rank"]:
            time_allreduce()
        case _:
            main()
