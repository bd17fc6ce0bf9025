"""Needs root, to mount a small file system and to make files immutable."""

import contextlib
import itertools
import os
import time

import h5py
import pytest

from harness import DQN, serial, until
from hpcrl import RunError
from hpcrl.results.recording import record
from slurm import set_writable, shell


@pytest.fixture
def small_disk(run):
    run.path.mkdir()
    shell("mount", "-t", "tmpfs", "-o", "size=32m,nr_inodes=2000", "tmpfs", run.path)
    yield run.path
    run.clean_up()
    shell("umount", "--lazy", run.path)


def test_a_full_disk_keeps_the_last_checkpoint_and_is_named(run, small_disk):
    saved = run.write(DQN).start().progressed().checkpoint_env_steps
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        while run.process.poll() is None:
            with contextlib.suppress(OSError):
                filler.write(bytes(4096))
    assert run.process.returncode == 1
    assert "The disk is full" in run.output.read_text()
    assert run.processes() == []
    assert run.status.state == "failed"

    (small_disk / "filler").unlink()
    run.command("resume", "--set", "stop.updates=1")
    assert run.status.replay_size == run.status.env_steps >= saved


def fill(folder, *, spare_bytes=0):
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    os.truncate(folder / "filler", (folder / "filler").stat().st_size - spare_bytes)


def test_clean_frees_a_disk_without_a_byte_or_an_inode_left(run, small_disk):
    serial(DQN, run.path, stop=dict(env_steps=256))
    (small_disk / ".reserve").unlink()  # as after a run that the full disk has ended
    fill(small_disk)
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (small_disk / f"empty-{number}").touch()
    assert os.statvfs(small_disk).f_bfree == os.statvfs(small_disk).f_ffree == 0
    assert "Freed" in run.command("clean", "--yes").stdout
    assert (list(small_disk.rglob("replay/*")), run.status.state) == ([], "completed")
    assert os.statvfs(small_disk).f_bfree > 0
    assert run.dir.identity().replay_deleted


def test_a_recording_that_fills_the_disk_says_so_and_keeps_its_episodes(run, small_disk):
    fill(small_disk, spare_bytes=100_000)
    with pytest.raises(RunError, match="No space left on device") as raised:
        record(run.write(DQN).config_file, small_disk / "a.h5", 1000, script="random", seed=0, sample=False)
    with h5py.File(small_disk / "a.h5") as file:
        assert f"keeps the {len(file)} episodes" in str(raised.value)
        assert all(episode["rewards"][:].sum() == len(episode["actions"]) for episode in file.values())


def test_training_goes_on_while_the_run_directory_cannot_be_written(run, request):
    run.write(DQN, learner=dict(ranks_per_node=2)).start().progressed()
    request.addfinalizer(lambda: set_writable(run.path, True))
    set_writable(run.path, False)
    before = run.dir.record()
    until(lambda: time.time() > before.heartbeat + 8)
    set_writable(run.path, True)
    status = run.until(lambda status: status.incidents)
    outage = [row for row in run.rows("train") if before.heartbeat + 3 < row["time"] < before.heartbeat + 8]
    assert outage
    assert "The run directory could not be written" in status.incidents[0].text
    assert run.progressed().restarts == 0
    run.assert_one_curve()
