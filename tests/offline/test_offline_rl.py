import contextlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcrl as library
from builders import packed_from
from harness import ALGORITHMS, DQN, PPO, configured, serial
from hpcrl import InputError
from hpcrl.algos import ReplayConfig
from hpcrl.envs import Spec, make_envs
from hpcrl.offline import replay_shard
from hpcrl.offline.replay_shard import ReplayShard
from hpcrl.replay import HostStorage
from hpcrl.results.recording import record
from hpcrl.store.metrics import read_rows

SPEC = Spec.of(spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2))
LAYOUTS = [
    "minari",
    "robomimic",
    "robomimic with next",
    "d4rl",
    "d4rl with next",
    "d4rl without timeouts",
    "d4rl with truncations",
]


def write(layout, episodes, without=None):
    """Episodes are (steps, is_terminated). Step t of episode e sees 100 e + t, and that is its reward."""
    parts = []
    for number, (steps, is_terminated) in enumerate(episodes):
        seen, is_last = 100.0 * number + np.arange(steps + 1)[:, None], np.arange(steps) == steps - 1
        arrays = dict(actions=np.arange(steps) % 2, rewards=seen[:-1, 0])
        ends, cuts = is_last & is_terminated, is_last & (not is_terminated)
        arrays |= {
            "minari": dict(observations=seen, terminations=ends, truncations=cuts),
            "robomimic": {"obs/x": seen[:-1], "dones": ends},
            "robomimic with next": {"obs/x": seen[:-1], "next_obs/x": seen[1:], "dones": ends},
            "d4rl": dict(observations=seen[:-1], terminals=ends, timeouts=cuts),
            "d4rl with next": dict(
                observations=seen[:-1], next_observations=seen[1:], terminals=ends, timeouts=cuts
            ),
            "d4rl without timeouts": dict(observations=seen[:-1], next_observations=seen[1:], terminals=ends),
            "d4rl with truncations": dict(observations=seen[:-1], terminals=ends, truncations=cuts),
        }[layout]
        parts.append({name: array for name, array in arrays.items() if name != without})
    with h5py.File("data.h5", "w") as file:
        if layout.startswith("d4rl"):
            file.update({name: np.concatenate([one[name] for one in parts]) for name in parts[0]})
        for number, arrays in enumerate([] if layout.startswith("d4rl") else parts):
            file.create_group(f"episode_{number}" if layout == "minari" else f"data/demo_{number}").update(
                arrays
            )


def transitions(rank=0, ranks=1, n_step=1):
    config = configured(DQN, algo=dict(dataset="data.h5", unroll_steps=4, n_step=n_step))
    with contextlib.closing(ReplayShard(config, SPEC, rank, ranks)) as shard:
        replay = HostStorage(4 * shard.replay_unrolls, 4)
        replay.add(unrolls := shard.draw(0, 0))
        assert (len(unrolls) <= replay.slots, len(shard.draw(256, 0))) == (True, 0)
    drawn = replay.transitions(np.arange(len(replay)), n_step, 0.5)
    columns = (
        drawn.observation["observation"],
        drawn.reward,
        drawn.discount,
        drawn.next_observation["observation"],
    )
    return list(map(tuple, np.column_stack(columns).tolist()))


@settings(max_examples=25)
@given(
    st.sampled_from(LAYOUTS),
    st.lists(st.tuples(st.integers(1, 14), st.booleans()), max_size=4),
    st.integers(1, 3),
    st.sampled_from([4, 12, 1 << 20]),
)
def test_the_ranks_hold_each_true_transition_once(layout, episodes, ranks, chunk_bytes):
    write(layout, episodes := [(20, False), *episodes])
    expected, has_next = set(), layout not in ("robomimic", "d4rl", "d4rl with truncations")
    for number, (steps, is_terminated) in enumerate(episodes):
        for t in range(steps if has_next or is_terminated else steps - 1):
            seen, ends = 100 * number + t, is_terminated and t == steps - 1
            expected.add((seen, seen, 0.5 * (not ends), seen + (has_next or not ends)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay_shard, "_CHUNK_BYTES", chunk_bytes)
        shares = [transitions(rank, ranks) for rank in range(ranks)]
    assert sorted(one for share in shares for one in set(share)) == sorted(expected)
    assert all(len(share) - len(set(share)) < 4 for share in shares)


def test_returns_of_several_steps_end_with_their_episode():
    write("d4rl", [(3, True), (6, False)])
    assert set(transitions(n_step=2)) == {
        (0, 0.5, 0.25, 2),
        (1, 2, 0, 2),
        (2, 2, 0, 2),
        *((seen, 1.5 * seen + 0.5, 0.25, seen + 2) for seen in range(100, 104)),
        (104, 104, 0.5, 105),
    }


def test_a_demo_that_goes_on_after_success_terminates_wherever_it_says():
    write("robomimic with next", [(4, True)])
    with h5py.File("data.h5", "a") as file:
        file["data/demo_0/dones"][2] = True
    assert transitions() == [(0, 0, 0.5, 1), (1, 1, 0.5, 2), (2, 2, 0, 3), (3, 3, 0, 4)]


@pytest.mark.parametrize(
    ("without", "text"),
    [("rewards", "rewards is missing. There are: actions"), ("terminations", "is missing")],
)
def test_a_file_that_only_cloning_can_use_is_refused(without, text):
    write("minari", [(8, True)], without)
    with pytest.raises(InputError, match=text):
        transitions()


def recorded(run, base, **sections):
    config_file = run.write(base, **sections).config_file
    return record(config_file, Path("data.h5"), 4, script="random", seed=0, sample=False)


def test_recorded_stacks_of_frames_share_a_replay_with_collected_ones(run):
    sections = dict(env=dict(id="PongNoFrameskip-v4"), eval=dict(max_episode_steps=16))
    recorded(run, PPO, **sections)
    online, replay = configured(DQN, **sections), HostStorage(1024, 16)
    config = configured(DQN, algo=dict(dataset="data.h5"), **sections)
    with contextlib.closing(ReplayShard(config, make_envs(config.env, 1).spec)) as shard:
        replay.add(shard.draw(0, 0))
    replay.add(packed_from(online, 2))
    drawn = replay.transitions(np.arange(64), 1, 1.0)
    with h5py.File("data.h5") as file:
        pairs = {
            seen[t : t + 2].tobytes()
            for one in file.values()
            for seen in [one["observations"][()]]
            for t in range(16)
        }
    both = np.stack([drawn.observation["observation"], drawn.next_observation["observation"]], 1)
    assert {one.tobytes() for one in both} == pairs


@pytest.mark.parametrize("name", ["r2d2", "sac", "iql", "rainbow with hindsight"])
def test_a_resumed_offline_run_equals_one_that_never_stopped(run, name):
    recorded(run, ALGORITHMS[name])
    same = dict(algo=dict(dataset="data.h5", replay_capacity=16, warmup_steps=0))
    serial(ALGORITHMS[name], stop=dict(updates=4), **same)
    resumed = serial(ALGORITHMS[name], stop=dict(updates=8), **same)
    whole = serial(ALGORITHMS[name], "whole", stop=dict(updates=8), **same)
    assert (resumed.restarts, resumed.weights_digests) == (1, whole.weights_digests)


def test_iqls_actor_rate_follows_a_cosine_on_a_dataset_and_stays_at_its_end(run):
    recorded(run, ALGORITHMS["iql"])
    algo = dict(dataset="data.h5", learning_rate=0.01, actor_decay_updates=6)
    for updates in 4, 8, 12:
        serial(ALGORITHMS["iql"], algo=algo, stop=dict(updates=updates))
    rates = [row["actor_learning_rate"] for row in read_rows(Path("run/metrics"), "main") if "loss" in row]
    assert rates == pytest.approx([0.01, 0.0025, 0])


def test_a_dataset_with_weights_is_refused_only_for_a_new_run(run, monkeypatch):
    recorded(run, ALGORITHMS["iql"])
    with h5py.File("data.h5", "a") as file:
        for episode in file.values():
            episode["weights"] = np.full(len(episode["actions"]), 0.5)
    with pytest.raises(InputError, match="`weights` other than 1"):
        library.run(
            ALGORITHMS["iql"], run_dir="new", overrides={"algo.dataset": "data.h5", "stop.updates": 4}
        )
    assert not Path("new/metrics").exists()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(ReplayShard, "require_equal_weights", lambda shard: None)
        serial(ALGORITHMS["iql"], algo=dict(dataset="data.h5"), stop=dict(updates=4))
    assert library.resume("run", overrides={"stop.updates": 8}).updates == 8


def test_an_offline_run_on_two_ranks_goes_on_online_with_its_data(run):
    recorded(run, ALGORITHMS["iql"])
    run.write(
        ALGORITHMS["iql"],
        algo=dict(dataset="data.h5", replay_capacity=512),
        learner=dict(ranks_per_node=2),
        stop=dict(updates=8),
    )
    run.command("run", "--no-check")
    offline = run.status
    assert (offline.replay_size, len(offline.weights_digests), len(set(offline.weights_digests))) == (
        800,
        2,
        1,
    )
    with pytest.raises(InputError, match="cannot change in mid-run"):
        library.resume(run.path, overrides={"algo.dataset": "other.h5"})
    changes = {"algo.dataset": None, "learner.ranks_per_node": 1, "stop.updates": 16}
    online = library.resume(run.path, overrides=changes, check=False)
    assert online.replay_size == 800 + online.env_steps - offline.env_steps > 800


def test_a_dataset_that_a_users_config_gives_as_its_default_is_learned_from():
    class Own(ReplayConfig):
        dataset: str = "demonstrations.h5"

    assert Own(name="mine:Own").datasets() == ["demonstrations.h5"]
