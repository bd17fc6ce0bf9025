"""Qbert replay: its memory, its sampling time, a save on a signal, and the memory that resuming needs."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from msgspec.structs import replace

from common import HPCRL, ROOT, header, hpcrl, machine, row, settings, until
from hpcrl.comm.messages import Lease, pack, unpack
from hpcrl.config.loading import load
from hpcrl.replay import HostStorage, PackedUnrolls
from hpcrl.roles.factory import make_collector
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir
from hpcrl.store.segments import ReplayArchive

CONFIG = ROOT / "configs/qbert_dqn.py"
CAPACITY, UNSAVED, PLAYED = 400_000, 20_000, 20_480
ONE_RANK = {
    "learner.nodes": 1,
    "learner.ranks_per_node": 1,
    "collector.count": 1,
    "eval.every_steps": None,
    "stop.eval_return": None,
}


def played() -> list[dict]:
    """Unrolls of random play, as they come off the wire. The replay is filled with copies of them."""
    torch.set_num_threads(1)
    collector = make_collector(load(CONFIG), 0, np.random.default_rng(0), ROOT, threads=2)
    lease = Lease(number=0, unrolls=16, oldest=-1, version=0, env_steps=0)
    return [pack(collector.fill(lease)[0].to_arrays()) for _ in range(PLAYED // 512)]


def add(replay: HostStorage, batches: list[dict], transitions: int, after=lambda: None) -> None:
    for i in range(-(-transitions // 512)):
        replay.add(PackedUnrolls.from_arrays(unpack(batches[i % len(batches)])))
        after()


def resident() -> int:
    return psutil.Process().memory_info().rss


def memory(batches: list[dict]) -> tuple[int, int]:
    """Growth of the process when the replay is full, and when it has been overwritten twice more."""
    before, replay = resident(), HostStorage(CAPACITY, 32, alpha=0.6)
    add(replay, batches, CAPACITY)
    full = resident() - before
    add(replay, batches, 2 * CAPACITY)
    return full, resident() - before


def sampling_microseconds(batches: list[dict]) -> list[list[float]]:
    """For 100k and 1M: drawing and reprioritizing a batch of 32, and that with its frames."""
    rng, replays, times = (
        np.random.default_rng(0),
        [HostStorage(size, 32, alpha=0.6) for size in (10**5, 10**6)],
        [[], []],
    )
    for replay in replays:
        add(replay, batches, replay.slots * 32)
    for _ in range(2000):
        for replay, samples in zip(replays, times, strict=True):
            began = time.perf_counter()
            index, _ = replay.sample(32, rng)
            replay.reprioritize(index, rng.random(32))
            drawn = time.perf_counter()
            replay.transitions(index, 3, 0.99)
            samples.append((drawn - began, time.perf_counter() - began))
    return [[1e6 * statistics.median(column) for column in zip(*samples, strict=True)] for samples in times]


def prefill(run: RunDir, batches: list[dict]) -> None:
    """Gives the run's latest checkpoint a full replay."""

    store, fence, replay = (
        Checkpoints(run.checkpoints("main")),
        run.claim().fence,
        HostStorage(CAPACITY, 32, alpha=0.6),
    )
    archive, manifest, number = (
        ReplayArchive(replay, store, fence, lambda: None),
        store.latest()[0],
        store.next_number(),
    )
    add(replay, batches, CAPACITY, archive.spill)
    pieces, priorities = archive.save(store.path(number, "priorities-0.h5"))
    shard = replace(manifest.shards[0], replay=pieces, priorities=priorities, replay_size=len(replay))
    store.commit(fence, replace(manifest, number=number, shards=[shard]), keep=2)


def resume_and_signal(run: RunDir, steps: int) -> tuple[int, float, int]:
    """Resumes for so many env steps with no update, then sends SIGTERM as Slurm does.

    Returns the learner's peak memory, the seconds from the signal to the commit, and the unsaved transitions.
    """
    store, start = Checkpoints(run.checkpoints("main")), run.record().main.progress.env_steps
    process = subprocess.Popen([*HPCRL, "resume", run.path, "--no-check"], stdout=subprocess.DEVNULL)

    def unsaved() -> int:
        record = run.record()
        return (
            record.main.progress.env_steps - record.main.checkpoint.env_steps
            if record.state == "running"
            else 0
        )

    until(lambda: run.record().main.progress.env_steps > start, 120, "the resumed run")
    learner = next(role.pid for role in run.record().roles if role.kind == "learner")
    peak = 1024 * int(Path(f"/proc/{learner}/status").read_text().partition("VmHWM:")[2].split()[0])
    until(lambda: unsaved() >= steps, 600, "unsaved transitions")
    last, began = store.latest()[0], time.time()
    for role in run.record().roles:
        with contextlib.suppress(ProcessLookupError):
            os.kill(role.pid, signal.SIGTERM)
    process.wait()
    saved = store.latest()[0]
    committed = (store.folder / store.path(saved.number, "manifest.json")).stat().st_mtime
    return peak, committed - began, saved.progress.env_steps - last.progress.env_steps


def save_without_spilling(batches: list[dict], folder: Path) -> float:
    """A learner writes a segment whenever it can fill one. Here all that is unsaved is left to write."""
    replay = HostStorage(CAPACITY, 32, alpha=0.6)
    archive = ReplayArchive(replay, Checkpoints(folder), Fence(folder), lambda: None)
    add(replay, batches, CAPACITY)
    archive.save("first.h5")
    add(replay, batches, UNSAVED)
    began = time.perf_counter()
    archive.save("second.h5")
    return time.perf_counter() - began


def main() -> None:
    batches = played()
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        full, later = fresh.apply(memory, [batches])
    small, large = sampling_microseconds(batches)
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:  # on a disk, which /tmp may not be
        run = RunDir(Path(folder, "run"))
        hpcrl(
            "run",
            CONFIG,
            "--run-dir",
            run.path,
            *settings(ONE_RANK | {"algo.warmup_steps": 10**9, "stop.env_steps": 256}),
        )
        owner = run.claim()
        owner.save_config(load(run.config().model_dump(), {"stop.env_steps": None}), {})
        owner.set_state("stopped", "")
        empty_peak, _, _ = resume_and_signal(run, 1)
        prefill(run, batches)
        full_peak, seconds, unsaved = resume_and_signal(run, UNSAVED)
        assert run.record().main.replay_size == CAPACITY
        shutil.rmtree(run.path)
        unspilled = save_without_spilling(batches, Path(folder))

    print(f"Prioritized replay of {CAPACITY:,} Qbert transitions, on {machine()}.")
    header("Measure", "Result")
    row("Memory when full", f"{full / CAPACITY:,.0f} bytes a transition, {full / 2**20:,.0f} MiB")
    row("Growth after being overwritten twice more", f"{later / full - 1:+.1%}")
    for name, column in ("Drawing and reprioritizing 32", 0), ("The same with their frames", 1):
        row(
            name,
            f"{small[column]:.0f} µs at 100k, {large[column]:.0f} µs at 1M",
        )
    row(f"From SIGTERM to the commit, {unsaved:,} transitions after a checkpoint", f"{seconds:.2f} s")
    row(f"Writing {UNSAVED:,} transitions, had none been written ahead", f"{unspilled:.2f} s")
    row(
        "Peak on resuming, above an empty run's",
        f"{(full_peak - empty_peak) / full:.2f}x the replay's memory",
    )


if __name__ == "__main__":
    main()
