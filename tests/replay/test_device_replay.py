"""The replay on the device: it gives what the host's gives, and is saved in the same form."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from builders import ENVS, as_tensors, device_source, experience
from harness import DQN, configured, serial
from hpcrl.algos import Sequences, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.config.algos.transitions import ACHIEVED, DESIRED
from hpcrl.core.errors import InputError
from hpcrl.learning.device_storage import DeviceStorage
from hpcrl.learning.device_sumtree import DeviceSumTree
from hpcrl.learning.replay import Replay
from hpcrl.replay import HostStorage
from hpcrl.rollout.recorder import Before, Recorder
from hpcrl.store import segments
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import Fence
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir
from hpcrl.store.segments import ReplayArchive
from toy_goal_tensors import Bits

CPU = torch.device("cpu")
CONFIG = configured(DQN)


def recorded(rng, steps, overlap, end_chances, *, image=False):
    """The spec, and a batch of unrolls for each chance that a step ends an episode."""
    batches = []
    for chance in end_chances:
        spec, stream = experience(rng, stack=1, image=image, end_chance=chance)
        recorder = Recorder(spec, steps, overlap)
        while not recorder.full:
            observation, action, result, _ = next(stream)
            recorder.add(observation, Before.episodes(spec, ENVS), {"action": action}, result, 0)
        batch = recorder.cut()
        batch.origin["state"] = rng.random((ENVS, 3), np.float32)
        batch.origin["first"] = rng.random(ENVS) < 0.5
        batch.origin["previous_action"] = rng.integers(9, size=ENVS)
        batches.append(batch)
    return spec, batches


def both(spec, slots, steps, alpha, config=CONFIG, **options):
    """A replay on the host and one on the device, whose ranks have equal generators."""
    storages = (
        HostStorage(slots * steps, steps, alpha),
        DeviceStorage(slots * steps, steps, alpha, None, spec, CPU, **options),
    )
    return [Replay(storage, Trainer(config, Collective(), CPU)) for storage in storages]


def contents(unrolls):
    batch = Sequences(unrolls, Trainer(CONFIG, Collective(), CPU))
    every = unrolls.observations.every
    return (
        unrolls.steps,
        unrolls.origin,
        every(),
        every(after=True),
        batch.seen(),
        batch.now(batch.memory.starts.flatten()),
    )


@settings(max_examples=25)
@given(
    steps=st.integers(1, 5),
    reach=st.integers(1, 4),
    slots=st.integers(1, 9),
    end_chances=st.lists(st.sampled_from([0, 0, 0.2, 1]), min_size=1, max_size=7),
    image=st.booleans(),
)
def test_both_storages_give_the_same_transitions_and_sequences(steps, reach, slots, end_chances, image):
    spec, batches = recorded(np.random.default_rng(0), steps, reach - 1, end_chances, image=image)
    host, device = replays = both(spec, slots, steps, 0.0)
    for batch in batches:
        for replay in replays:
            replay.add(as_tensors(batch))
        index = np.arange(len(host))
        assert len(device) == len(host)
        for n_step in {1, reach}:
            assert_close(*(tuple(replay.transitions(index, n_step, 0.9)) for replay in replays))
    assert_close(*(contents(replay.sequences(index, reach)) for replay in replays))
    assert_close(*(contents(replay.unrolls_at(index)) for replay in replays))
    saved = (replay.storage.unrolls(replay.storage.held) for replay in replays)
    assert_close(*(contents(as_tensors(packed)) for packed in saved))


@pytest.mark.parametrize("prioritized", [False, True])
def test_both_storages_draw_the_same_steps_with_the_same_weights(prioritized):
    rng = np.random.default_rng(0)
    spec, batches = recorded(rng, 16, 2, [0.1] * 8)
    replays = both(spec, 11, 16, 0.6 * prioritized, configured(DQN, algo=dict(prioritized=prioritized)))
    for batch in batches:
        errors, reads = torch.tensor(rng.normal(size=176)), []
        for replay in replays:
            replay.add(as_tensors(batch))
            reads.append([replay.read(draw) for draw in replay.draws(3)])
            place = reads[-1][0].place
            replay.reprioritize(place, errors[place])
            replay.reprioritize_unrolls(place[:1], errors[:1])
        for on_host, on_device in zip(*reads, strict=True):
            assert on_host.place.tolist() == on_device.place.tolist()
            assert_close(tuple(on_host[1:]), tuple(on_device[1:]))
    assert_close(*(replay.storage.priorities(replay.storage.held) for replay in replays))


def test_both_storages_spend_the_same_uses():
    spec, batches = recorded(np.random.default_rng(0), 4, 0, [0.1] * 5)
    replays = both(spec, 6, 4, 1.0, by_uses=True)
    for batch in batches:
        for replay in replays:
            replay.add(as_tensors(batch), np.full((ENVS, 4), 3.0))
        for _ in range(3):
            assert_close(*(contents(replay.spend(ENVS)) for replay in replays))


@given(st.lists(st.sampled_from([0, 0, 1e-9, 0.1, 3, 1e9]), min_size=1, max_size=200).filter(any))
def test_the_tree_never_finds_a_step_without_a_priority(priorities):
    tree, values = DeviceSumTree(len(priorities), CPU), torch.tensor(priorities, dtype=torch.float64)
    tree.set(torch.arange(len(values)), values)
    edges = torch.cat([values[:1] * 0, values.cumsum(0), 1.001 * tree.total[None]])
    assert (values[tree.find(edges)] > 0).all()
    large = values > 1e-6 * tree.total
    assert tree.find((values.cumsum(0) - values / 2)[large]).tolist() == large.nonzero()[:, 0].tolist()


def test_observations_are_stored_about_once():
    spec, batches = recorded(np.random.default_rng(0), 32, 0, [0.005] * 20, image=True)
    storage = DeviceStorage(20 * 32, 32, 0.0, None, spec, CPU)
    for batch in batches:
        storage.add(batch)
    assert sum(part["observation"].nbytes for part in (storage._seen, storage._finals)) < 1.1 * 640 * 36 * 36


def test_a_replay_that_cannot_fit_is_refused_before_it_is_allocated():
    spec, [batch] = recorded(np.random.default_rng(0), 4, 0, [0.1])
    with pytest.raises(
        InputError, match=r"needs [\d,.]+ GiB more on cpu.*Lower algo.replay_capacity to [\d,]+ "
    ):
        DeviceStorage(10**13, 4, 0.6, None, spec, CPU).add(batch)


@pytest.mark.parametrize("image", [False, True])
def test_checkpoints_pass_between_the_storages_and_any_numbers_of_ranks(tmp_path, monkeypatch, image):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 20_000 if image else 500)
    rng, names = np.random.default_rng(0), itertools.count()
    spec, batches = recorded(rng, 4, 1, [0.2] * 8, image=image)

    def archived(ranks, on_device):
        storages = [both(spec, 12 // ranks, 4, 1.0)[on_device].storage for _ in range(ranks)]
        store, fence = Checkpoints(tmp_path), Fence(tmp_path)
        return storages, [ReplayArchive(storage, store, fence, lambda: None) for storage in storages]

    def rows(storages):
        found = []
        for storage in storages:
            drawn = storage.transitions(np.arange(len(storage)), 2, 0.5)
            slots = np.argsort(np.array(storage.held) % storage.slots)
            parts = [*drawn.observation.values(), *drawn[1:4], *drawn.next_observation.values()]
            parts.append(storage.priorities(storage.held)[slots])
            found += np.column_stack([np.asarray(part).reshape(len(storage), -1) for part in parts]).tolist()
        return np.array(sorted(found))

    storages, archives = archived(1, on_device=False)
    for batch in batches:
        storages[0].add(batch, rng.random((ENVS, 4)))
    expected = rows(storages)
    for ranks, on_device in (2, True), (3, True), (1, False):
        shards = [archive.save(f"{next(names)}.h5") for archive in archives]
        storages, archives = archived(ranks, on_device)
        assert [archive.load(shards, rank, ranks) for rank, archive in enumerate(archives)] == [[]] * ranks
        assert_close(rows(storages), expected, atol=1e-6, rtol=0)
        for archive in archives:  # so that each storage writes its own segments
            archive._pieces, archive._saved = [], 0


def bits_config(**sections):
    algo = dict(
        hindsight="future", hindsight_steps=4, prioritized=False, unroll_steps=4, replay_capacity=4096
    )
    base = DQN | dict(
        env=dict(factory="toy_goal_tensors:Bits"), algo=DQN["algo"] | algo, learner=dict(envs=32)
    )
    return configured(base, **sections)


def relabelled(shows_final=True, **algo):
    """Every stored step as it was and as the replay gives it, and the storage."""
    config, made = bits_config(algo=algo, env=dict(kwargs=dict(shows_final=shows_final))), Bits.made
    source, algorithm = device_source(config)
    Trainer(config, Collective(), CPU, envs=source._stepping.envs).prepare(algorithm)
    assert Bits.made == made + 1
    for _ in range(8):
        algorithm.replay.add(source.take()[0])
    storage, index = algorithm.replay.storage, torch.arange(len(algorithm.replay))
    changed = storage.transitions(index, 1, 0.5)
    storage._relabel = None
    return storage.transitions(index, 1, 0.5), changed, storage.sequences(index, 4)


@pytest.mark.parametrize("strategy", ["future", "final"])
def test_hindsight_takes_goals_from_the_rest_of_the_episode(strategy):
    real, changed, ahead = relabelled(hindsight=strategy, hindsight_share=1.0)
    goal = changed.observation[DESIRED]
    reached = ahead.observations.every(after=True)[ACHIEVED].unflatten(0, (-1, 4))
    ended = ahead.steps["terminated"] | ahead.steps["truncated"]
    in_episode = ended.cumsum(1) == ended
    matches = (reached == goal[:, None]).all(2) & in_episode
    assert (matches & ended if strategy == "final" else matches).any(1).all()
    if strategy == "future":  # it is the first of four later steps, or the third if that is the same
        assert matches[in_episode.all(1), 0].float().mean() == pytest.approx(0.25 + 0.25 / 4, abs=0.08)
    is_hit = (goal == real.next_observation[ACHIEVED]).all(1)
    assert torch.equal(changed.next_observation[DESIRED], goal)
    assert torch.equal(changed.reward[:, 0], is_hit.float() - 1)
    assert torch.equal(changed.discount, real.discount * ~is_hit)  # as real hits end episodes


def test_hindsight_changes_only_its_share_and_no_step_whose_outcome_is_unknown():
    real, changed, ahead = relabelled(shows_final=False, hindsight_share=0.5)
    ended = (ahead.steps["terminated"] | ahead.steps["truncated"])[:, 0]
    differs = (changed.observation[DESIRED] != real.observation[DESIRED]).any(1)
    assert not differs[ended].any()
    assert torch.equal(changed.reward[ended], real.reward[ended])
    assert 0.4 < differs[~ended].float().mean() < 0.55
    assert (changed.discount[changed.reward[:, 0] == 0] == 0).all()


@pytest.mark.slow
def test_hindsight_learns_on_a_tensor_env_and_goes_on_after_a_restart():
    algo = dict(name="dqn", hindsight="future", discount=0.9, steps_per_update=32, epsilon=dict(steps=10_000))
    base = dict(
        env=dict(factory="toy_goal_tensors:Bits", kwargs=dict(bits=10)),
        algo=algo | dict(hindsight_steps=10, batch_size=256, target_every_updates=25),
        model=dict(hidden=[128]),
        learner=dict(envs=32),
        eval=dict(every_steps=None),
    )
    for steps in 20_000, 50_000:
        serial(base, stop=dict(env_steps=steps))
    rows = [row for row in read_rows(RunDir.open(Path("run")).metrics, "main") if "episode/success" in row]
    assert rows[-1]["episode/success"] > 0.7  # chance is below 1%
