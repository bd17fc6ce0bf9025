"""Needs root, to mount a small file system."""

import contextlib

import pytest

from harness import DQN
from slurm import shell


@pytest.fixture
def small_disk(run):
    run.path.mkdir()
    shell("mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", run.path)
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
