import errno
import functools
import itertools
import json
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from builders import as_tensors, collector_for, filled, lease_of
from harness import ALGORITHMS, DQN, configured, needs_gpu
from hpcrl import InputError, RunError
from hpcrl.algos import Trainer
from hpcrl.comm.collective import Collective
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.fields import merged
from hpcrl.core.errors import Superseded
from hpcrl.learning.factory import make_algorithm
from hpcrl.replay import HostStorage
from hpcrl.runtime.learner.checkpointer import Checkpointer
from hpcrl.store import segments
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import Fence
from hpcrl.store.record import Progress
from hpcrl.store.rundir import RunDir
from hpcrl.store.segments import ReplayArchive


class Rank:
    """A lone rank's state, with the data for it."""

    def __init__(self, folder, base=DQN, **algo):
        self.config = config = configured(base, algo=algo, checkpoint=dict(keep=2))
        self.collector = collector_for(config)
        spec = self.collector.envs.spec
        self.algorithm, self.trainer = (
            make_algorithm(config, spec),
            Trainer(config, Collective(), torch.device("cpu")),
        )
        self.trainer.prepare(self.algorithm)
        (folder / "fence").mkdir(exist_ok=True)
        self.store, self.warnings = Checkpoints(folder / "checkpoints"), []
        self.checkpointer = Checkpointer(
            self.store,
            Fence(folder / "fence"),
            Collective(),
            config,
            self.algorithm,
            self.trainer,
            lambda: None,
        )
        self.restored = self.checkpointer.restore(self.warnings.append).checkpoint

    def collect(self):
        lease = lease_of(self.config.cadence.unrolls)
        return as_tensors(self.collector.fill(lease)[0])

    def learn(self, unrolls):
        self.trainer.new_steps = self.config.cadence.iteration_steps
        self.trainer.env_steps += self.trainer.new_steps
        for _ in self.algorithm.learn(unrolls, self.trainer):
            self.trainer.updates += 1

    def advance(self, iterations=3):
        for _ in range(iterations):
            self.learn(self.collect())
        return self.checkpointer.save(Progress(self.trainer.env_steps, self.trainer.updates))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ALGO_CONFIGS)
def test_a_restored_rank_learns_exactly_as_one_that_never_stopped(tmp_path, name):
    base = merged(ALGORITHMS[name], dict(algo=dict(target_every_updates=7)) if name == "dqn" else {})
    original = Rank(tmp_path, base)
    saved = original.advance(4)
    restored = Rank(tmp_path, base)
    assert restored.restored == saved
    for unrolls in [original.collect() for _ in range(3)]:
        original.learn(unrolls)
        restored.learn(unrolls)
    torch.testing.assert_close(
        restored.algorithm.model.state_dict(), original.algorithm.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "name", ["manifest.json", "model.safetensors", "trainer.safetensors", "priorities-0.h5"]
)
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"")], ids=["bit", "empty"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, name, damage):
    rank = Rank(tmp_path)
    earlier, _ = rank.advance(), rank.advance()
    damage(tmp_path / "checkpoints/000002" / name)
    again = Rank(tmp_path)
    assert again.restored == earlier
    assert name in again.warnings[0]
    assert (tmp_path / "checkpoints/000002.damaged" / name).exists()


@pytest.mark.parametrize("gpu", ["mocked", pytest.param("real", marks=needs_gpu)])
def test_cudas_random_state_is_restored(tmp_path, monkeypatch, gpu):
    generator = torch.Generator() if gpu == "mocked" else None
    if generator:
        monkeypatch.setattr(torch.cuda, "get_rng_state", generator.get_state)
        monkeypatch.setattr(torch.cuda, "set_rng_state", generator.set_state)
    rank = Rank(tmp_path)
    rank.advance()
    rank.trainer.device = torch.device("cuda")  # the weights stay on the CPU
    draw = functools.partial(torch.rand, 4, generator=generator, device="cpu" if generator else "cuda")
    rank.checkpointer.save(Progress())
    expected = draw()
    rank.checkpointer.restore(print)
    assert torch.equal(draw(), expected)


def test_preparing_batches_in_a_helper_thread_changes_no_weight(tmp_path):
    digests = []
    for name in "inline", "helped":
        (tmp_path / name).mkdir()
        rank = Rank(tmp_path / name, steps_per_update=2, target_every_updates=7)
        if name == "helped":
            rank.trainer.transfers.enable_prefetch()
        digests.append(rank.advance().weights_digests)
    assert digests[0] == digests[1]


def test_with_every_checkpoint_damaged_training_does_not_quietly_start_over(tmp_path):
    Rank(tmp_path).advance()
    flip_a_bit(tmp_path / "checkpoints/000001/model.safetensors")
    with pytest.raises(RunError, match="Every checkpoint"):
        Rank(tmp_path)


def test_a_checkpoint_without_its_manifest_does_not_exist(tmp_path):
    rank = Rank(tmp_path)
    earlier, _ = rank.advance(), rank.advance()
    (tmp_path / "checkpoints/000002/manifest.json").unlink()
    assert Rank(tmp_path).restored == earlier


def test_a_damaged_segment_costs_only_its_own_transitions(tmp_path):
    rank = Rank(tmp_path)
    first, second = rank.advance(2), rank.advance(3)
    flip_a_bit(rank.store.folder / rank.store.manifest(2).shards[0].replay[0].segment.path)
    again = Rank(tmp_path)
    assert again.restored.progress == second.progress
    assert again.restored.replay_size == second.replay_size - first.replay_size
    assert "128 transitions of replay were lost" in again.warnings[0]


def test_a_newer_format_is_refused_by_name(tmp_path):
    Rank(tmp_path).advance()
    path = tmp_path / "checkpoints/000001/manifest.json"
    path.write_text(json.dumps({"format": 99, "who": "knows"}))
    with pytest.raises(InputError, match=r"manifest\.json has format 99.*Upgrade"):
        Rank(tmp_path)


def test_segments_are_hdf5_written_once_and_deleted_when_no_checkpoint_needs_them(tmp_path):
    rank, seen = Rank(tmp_path, replay_capacity=256), {}
    for _ in range(8):
        rank.advance(1)
        for path in rank.store.folder.glob("replay/*"):
            assert seen.setdefault(path, path.read_bytes()) == path.read_bytes()
    left = [path for path in seen if path.exists()]
    assert (len(seen), len(left), rank.store.numbers()) == (8, 5, [8, 7])  # a ring of four, and one older
    with h5py.File(left[0]) as file:
        assert file["steps/action"].shape == (4, 18)
    assert Rank(tmp_path, replay_capacity=256).restored.replay_size == 256


def test_non_finite_weights_never_reach_a_checkpoint(tmp_path):
    rank = Rank(tmp_path)
    good = rank.advance()
    rank.algorithm.model.head[0].bias.data[0] = np.nan
    with pytest.raises(RunError, match=r"head\.0\.bias became non-finite"):
        rank.advance(0)
    assert Rank(tmp_path).restored == good


def contents(replays):
    """Each unroll's first reward, which is unique, with its priorities and its first frame."""
    return sorted(
        (
            float(unrolls.steps["reward"][row, 0, 0]),
            replay.priorities(replay.held)[row].tolist(),
            frame.tobytes(),
        )
        for replay in replays
        for unrolls in [replay.unrolls(replay.held)]
        for row in range(len(unrolls))
        for frame in unrolls.observations(np.array([row]), np.array([0])).values()
    )


@pytest.mark.parametrize("image", [False, True])
def test_replay_is_dealt_out_anew_to_any_number_of_ranks(tmp_path, monkeypatch, image):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 20_000 if image else 500)
    store, fence, rng, names = (
        Checkpoints(tmp_path),
        Fence(tmp_path),
        np.random.default_rng(0),
        itertools.count(),
    )

    def archives(count, capacity):
        replays = [HostStorage(capacity, 4, alpha=1.0) for _ in range(count)]
        return replays, [ReplayArchive(replay, store, fence, lambda: None) for replay in replays]

    replays, writers = archives(2, 120)
    for replay, writer in zip(replays, writers, strict=True):
        for _ in range(10):  # 40 unrolls through a ring of 30
            filled(replay, 2, rng, image=image)
            writer.spill()
        replay.reprioritize(np.arange(120), rng.random(120))
    assert len(list(tmp_path.glob("replay/*.h5"))) >= 10
    expected = contents(replays)
    for ranks in 3, 3, 1, 4:
        shards = [writer.save(f"{next(names)}.h5") for writer in writers]
        replays, writers = archives(ranks, 240 // ranks)
        assert [writer.load(shards, rank, ranks) for rank, writer in enumerate(writers)] == [[]] * ranks
        assert contents(replays) == expected


def test_a_former_owner_learns_that_it_is_one_while_the_run_directory_cannot_be_listed(tmp_path, monkeypatch):
    def stale(_run):
        raise OSError(errno.ESTALE, "Stale file handle")

    run = RunDir(tmp_path)
    old = run.claim()
    run.claim()
    monkeypatch.setattr(RunDir, "latest_generation", stale)
    with pytest.raises(Superseded) as raised:
        old.fence.check()
    assert type(raised.value) is Superseded  # and not its subclass for a deleted run


def test_a_former_owner_can_change_nothing(tmp_path):
    run = RunDir(tmp_path)
    old = run.claim()
    helper = old.fence.delegate("learners-main.1")
    new = run.claim()
    new.set_state("running", "mine")
    for attempt in (
        old.save_record,
        lambda: helper.write(tmp_path / "x", b""),
        lambda: helper.remove(run.logs),
    ):
        with pytest.raises(Superseded):
            attempt()
    assert (run.record().reason, run.logs.exists()) == ("mine", True)


def test_of_many_who_claim_a_run_at_once_one_wins(tmp_path):
    barrier, winners = threading.Barrier(8), []

    def claim():
        barrier.wait()
        try:
            winners.append(RunDir(tmp_path).claim(after=0))
        except InputError:
            return

    threads = [threading.Thread(target=claim) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1


def test_a_replay_that_turns_over_between_checkpoints_stays_within_the_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1 << 17)
    rank, most = Rank(tmp_path, replay_capacity=32_000), 0
    replay, unrolls = rank.trainer.replays[0].storage, rank.collect().packed().take(np.arange(250) % 4)
    for iteration in range(1, 161):  # 8 fill the replay
        replay.add(unrolls)
        rank.checkpointer.spill()
        most = max(most, sum(path.stat().st_size for path in tmp_path.rglob("replay/*.h5")))
        if iteration % 40 == 0:
            rank.checkpointer.save(Progress(iteration, iteration))
    held = replay.unrolls(replay.held).nbytes
    assert 2 * held < most <= segments.disk_bytes(held, 1, rank.config.checkpoint.keep)
    assert len(Rank(tmp_path, replay_capacity=32_000).trainer.replays[0]) == 32_000


def test_the_heartbeat_is_not_renamed_between_folders(tmp_path, monkeypatch):
    owner, moves = RunDir(tmp_path).claim(), []
    monkeypatch.setattr(Path, "replace", lambda draft, path: moves.append((draft.parent, path.parent)))
    owner.save_record()
    assert moves == [(tmp_path, tmp_path)]
