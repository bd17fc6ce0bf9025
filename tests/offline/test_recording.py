"""A recording keeps its finished episodes whenever it ends, and is independent of the last."""

import contextlib
import errno
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces

from harness import PPO, in_process
from hpcrl import InputError, RunError
from hpcrl.envs import Spec
from hpcrl.offline.reader import EpisodeFile
from hpcrl.offline.writer import writing

SPEC = Spec.of(spaces.Box(0, 99, (1,)), spaces.Discrete(2))


def add(writer):
    observations = {"observation": np.full((3, 1), writer.episodes, np.float32)}
    writer.add(observations, np.zeros(2, int), np.ones((2, 1)), terminated=True)


def numbers_in(path):
    with contextlib.closing(EpisodeFile(path, SPEC)) as file:
        episodes = np.arange(len(file.lengths))
        return file.read(episodes, np.ones_like(episodes))["next/observation"][:, 0].tolist()


def test_a_kill_in_or_after_any_write_keeps_the_finished_episodes(monkeypatch):
    """The ninth episode splits a node of HDF5's list of names, and the names outgrow their heap."""
    pwrite, states = os.pwrite, []

    def write_half(descriptor, data, offset):
        written = pwrite(descriptor, data[: max(256, len(data) // 2)], offset)
        states.append((writer.episodes, Path("data.h5").read_bytes()))
        return written

    with writing(Path("data.h5"), SPEC, "toy") as writer:
        add(writer)
        monkeypatch.setattr(os, "pwrite", write_half)
        for _ in range(9):
            add(writer)
    assert len(states) > 50
    for finished, data in states:
        Path("killed.h5").write_bytes(data)
        assert numbers_in("killed.h5") in (list(range(finished)), list(range(finished + 1)))


def test_a_full_disk_is_named_and_leaves_a_file_that_any_reader_opens(monkeypatch):
    pwrite = os.pwrite

    def write_within_quota(descriptor, data, offset):
        if offset >= 20_000:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return pwrite(descriptor, data[: 20_000 - offset], offset)

    def record_forever():
        with writing(Path("data.h5"), SPEC, "toy") as writer:
            while True:
                add(writer)

    monkeypatch.setattr(os, "pwrite", write_within_quota)
    with pytest.raises(RunError, match="quota exceeded") as raised:
        record_forever()
    with h5py.File("data.h5") as file:
        episodes = len(file)
    assert f"keeps the {episodes} episodes" in str(raised.value)
    assert numbers_in("data.h5") == list(range(episodes))


def test_a_disk_that_is_full_from_the_start_leaves_no_file(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(RunError, match="No space left"), writing(Path("data.h5"), SPEC, "toy"):
        pass
    assert not Path("data.h5").exists()


def test_a_link_to_a_missing_file_is_not_written_through():
    Path("data.h5").symlink_to("elsewhere.h5")
    with pytest.raises(InputError, match="exists"), writing(Path("data.h5"), SPEC, "toy"):
        pass


def test_two_recordings_differ_unless_the_printed_seed_is_given(run):
    config_file = run.write(PPO).config_file

    def record(name, *flags):
        said = in_process("record", config_file, "-o", name, "--episodes", 1, "--policy", "random", *flags)
        with h5py.File(name) as file:
            return said.stdout, file["episode_0/observations"][:].tolist()

    said, first = record("first.h5")
    assert record("second.h5")[1][0] != first[0]
    assert record("again.h5", "--seed", re.search(r"--seed (\d+)", said)[1])[1] == first
