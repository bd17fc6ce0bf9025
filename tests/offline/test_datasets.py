"""Datasets as other libraries write them give the transitions, and the shares of steps, that they hold."""

import contextlib
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from harness import DQN, PPO, configured
from hpcrl import InputError
from hpcrl.envs import Spec
from hpcrl.offline.replay_shard import ReplayShard
from hpcrl.offline.shard import DatasetShard
from hpcrl.replay import HostStorage
from hpcrl.results.recording import record
from hpcrl.store.digests import data_digest

NUMBER = spaces.Box(-np.inf, np.inf, (1,))
SPEC = Spec.of(NUMBER, spaces.Discrete(2))
BC = PPO | dict(algo=dict(name="bc", dataset="data.h5"))
# How each kind of flat file writes its flags, from whether each row terminates or times out.
FLAGS = {
    "d4rl": lambda ends, cuts: dict(terminals=ends, timeouts=cuts),
    "minari": lambda ends, cuts: dict(terminations=ends, truncations=cuts),
    "gymnasium": lambda ends, cuts: dict(terminated=ends, truncated=cuts),
    "d3rlpy 1": lambda ends, cuts: dict(terminals=1.0 * ends, episode_terminals=1.0 * (ends | cuts)),
    "dones": lambda ends, cuts: dict(dones=(ends | cuts)[:, None], timeouts=cuts[:, None]),
}


def save(path="data.h5", **arrays):
    if path.endswith(".npz"):
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)


def counting(steps, start=0):
    """Each row sees its own number, and that is its reward."""
    numbers = np.arange(start, start + steps, dtype=np.float32)
    return dict(observations=numbers[:, None], actions=np.zeros(steps, int), rewards=numbers)


def replayed(dataset="data.h5", n_step=1, spec=SPEC, **sections):
    config = configured(DQN, algo=dict(dataset=dataset, unroll_steps=4, n_step=n_step), **sections)
    with contextlib.closing(ReplayShard(config, spec)) as shard:
        replay = HostStorage(4 * shard.replay_unrolls, 4)
        replay.add(shard.draw(0, 0))
    return replay.transitions(np.arange(len(replay)), n_step, 0.5)


def transitions(*arguments, **options):
    """Returns the set of (observation, reward, discount, next observation, or None after a termination)."""
    drawn = replayed(*arguments, **options)
    columns = (*drawn.observation.values(), drawn.reward, drawn.discount, *drawn.next_observation.values())
    return {(*row[:3], row[3] if row[2] else None) for row in np.column_stack(columns).tolist()}


def returns_by_hand(episodes, n_step):
    """An episode is its observations, one more than its steps, and whether it terminates."""
    expected = set()
    for seen, terminates in episodes:
        for start in range(len(seen) - 1):
            stop = min(start + n_step, len(seen) - 1)
            reward = sum(0.5**age * value for age, value in enumerate(seen[start:stop]))
            is_over = terminates and stop == len(seen) - 1
            expected.add(
                (seen[start], reward, *((0, None) if is_over else (0.5 ** (stop - start), seen[stop])))
            )
    return expected


@given(
    st.data(),
    st.integers(1, 4),
    st.integers(4, 12),
    st.sampled_from(list(FLAGS)),
    st.sampled_from(["h5", "npz"]),
)
def test_a_flat_file_gives_the_transitions_of_its_episodes(data, envs, steps, kind, suffix):
    has_next = envs > 1 or data.draw(st.booleans())
    is_shuffled = has_next and data.draw(st.booleans())
    rows, episodes, seen = [], [], [[1000.0 * env] for env in range(envs)]
    for time in range(steps):
        for env in range(envs):
            end = data.draw(st.sampled_from(["", "", "terminated", "truncated"])) if time else ""
            seen[env].append(seen[env][-1] + 1)
            rows.append((*seen[env][-2:], end == "terminated", end == "truncated"))
            if end or time == steps - 1:
                episodes.append(
                    (seen[env] if has_next or end == "terminated" else seen[env][:-1], end == "terminated")
                )
                seen[env] = [seen[env][-1] + 1]
    now, after, ends, cuts = map(
        np.array, zip(*(data.draw(st.permutations(rows)) if is_shuffled else rows), strict=True)
    )
    name = data.draw(st.sampled_from(["observations", "obs"]))
    arrays = {name: now[:, None]} | ({f"next_{name}": after[:, None]} if has_next else {})
    save(f"data.{suffix}", actions=np.zeros(len(now), int), rewards=now, **arrays, **FLAGS[kind](ends, cuts))
    n_step = 1 if is_shuffled else data.draw(st.integers(1, 3))
    assert transitions(f"data.{suffix}", n_step) == returns_by_hand(episodes, n_step)


def test_d3rlpys_episodes_end_as_it_says():
    arrays = dict(num_episodes=2, version="2.1", terminated_0=True, terminated_1=False)
    for number in 0, 1:
        arrays |= {f"{name}_{number}": array for name, array in counting(3, 10 * number).items()}
    save(**arrays)
    expected = returns_by_hand([([0, 1, 2, 3], True), ([10, 11, 12], False)], 2)
    assert transitions(n_step=2) == expected
    with h5py.File("data.h5", "a") as file:
        for number in 0, 1:
            file.move(f"observations_{number}", f"observations_{number}_0")
    assert transitions(n_step=2, spec=Spec.of(spaces.Tuple([NUMBER]), spaces.Discrete(2))) == expected


def test_an_episodes_own_next_observations_are_used_at_every_step():
    demo = counting(3) | dict(next_observations=[[1.0], [7], [3]], terminals=[0, 0, 1])
    save(**{f"episode_0/{name}": array for name, array in demo.items()})
    assert transitions(n_step=2) == returns_by_hand([([0, 1, 7], False), ([2, 3], True)], 2)


@pytest.mark.parametrize("names", [("obs", "next_observations"), ("observations", "next_obs")])
def test_next_observations_are_found_under_either_name(names):
    arrays = dict(zip(names, ([[0.0], [5]], [[1.0], [6]]), strict=True))
    save(**arrays, actions=[0, 0], rewards=[0.0, 5], terminals=[0, 0])
    assert transitions() == returns_by_hand([([0, 1], False), ([5, 6], False)], 1)


def test_no_step_leads_across_a_time_out_within_a_group():
    demo = counting(4) | dict(terminations=[0, 0, 0, 1], truncations=[0, 1, 0, 0])
    save(**{f"episode_0/{name}": array for name, array in demo.items()})
    assert transitions(n_step=2) == returns_by_hand([([0, 1], False), ([2, 3, 4], True)], 2)


@pytest.mark.parametrize("flags", [[0.99, 0], [np.nan, 1], np.array([b"False", b"True"])])
def test_flags_other_than_0_and_1_are_refused(flags):
    save(**counting(2), terminals=flags)
    with pytest.raises(InputError, match=r"terminals holds .*Give 1 or True"):
        replayed()


def limited():
    return gymnasium.make("CartPole-v1", max_episode_steps=3)


@pytest.mark.parametrize("flags", [dict(dones=[0, 0, 1, 0, 1]), dict(terminals=[0, 0, 0, 0, 1])])
@pytest.mark.parametrize(
    "env",
    [
        dict(max_episode_steps=3),
        dict(id=None, factory=limited),
        dict(kwargs=dict(max_episode_steps=3)),
        dict(wrappers=[dict(name="gymnasium.wrappers:TimeLimit", kwargs=dict(max_episode_steps=3))]),
        dict(id="short_poles:ShortPole-v0"),  # whose module only a learner's first rank has imported
    ],
)
def test_the_envs_time_limit_tells_the_time_outs_that_a_file_does_not(flags, env, monkeypatch):
    entry = gymnasium.spec("CartPole-v1").entry_point
    Path("short_poles.py").write_text(
        f"import gymnasium\ngymnasium.register('ShortPole-v0', {entry!r}, max_episode_steps=3)"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    save(**counting(5), **flags)
    expected = returns_by_hand([([0, 1, 2], False), ([3, 4, 5], True)], 1)
    assert transitions(env=env) == expected


def test_a_glob_finds_more_files_than_stay_open_and_their_digest_follows_them(monkeypatch):
    monkeypatch.setattr("hpcrl.offline.dataset._MAX_OPEN_FILES", 1)
    Path("demos").mkdir()
    for number, suffix in enumerate(["h5", "npz", "h5"]):
        episode = counting(2, 10 * number) | dict(observations=counting(3, 10 * number)["observations"])
        save(f"demos/{number}.{suffix}", **episode, terminals=[0, 0])
    assert transitions("demos/*") == returns_by_hand([([n, n + 1, n + 2], False) for n in (0, 10, 20)], 1)

    def digest(dataset):
        return data_digest(Path("code"), configured(BC, algo=dict(dataset=dataset)), Path.cwd())

    assert digest("demos/*") == digest(["demos/0.h5", "demos/1.npz", "demos/2.h5"]) != digest("demos/*.h5")
    with pytest.raises(InputError, match=r"demos/\*\.hdf5 does not exist, matches no file"):
        transitions("demos/*.hdf5")


def test_pickled_arrays_are_refused_only_if_they_are_needed():
    objects = np.array([{"a": 1}, {"a": 2}])
    save("data.npz", **counting(2), terminals=[0, 1], infos=objects)
    assert transitions("data.npz") == returns_by_hand([([0, 1, 2], True)], 1)
    save("data.npz", **counting(2) | dict(observations=objects), terminals=[0, 1])
    with pytest.raises(InputError, match="observations holds pickled objects"):
        transitions("data.npz")


def test_a_file_that_claims_too_many_steps_is_refused_unread():
    with h5py.File("data.h5", "w") as file:
        for name in "observations", "actions", "rewards", "terminals":
            file.create_dataset(name, (10**13, 1), "f4", chunks=(1024, 1))
    with pytest.raises(InputError, match="10,000,000,000,000 steps, and the limit is 1,000,000,000"):
        transitions()


def test_actions_are_clipped_to_each_bound_that_the_env_has_unless_their_units_differ():
    spec = Spec.of(NUMBER, spaces.Box(np.float32([0, 0, -np.inf]), np.float32([4, np.inf, np.inf])))
    actions = np.array([[-3, -3, -30], [1, 1, 1], [3, 3, 3], [9, 9, 90]])
    save(**counting(4) | dict(actions=actions), terminals=[0, 0, 0, 1])
    expected = [[-1, 0, -30], [-0.5, 1, 1], [0.5, 3, 3], [1, 9, 90]]
    assert replayed(spec=spec).action.tolist() == expected
    cloned = DatasetShard(configured(BC), spec).draw(0, 0, 1).steps["teacher_action"][0]
    assert np.unique(cloned, axis=0).tolist() == expected
    save(**counting(4) | dict(actions=57 * actions), terminals=[0, 0, 0, 1])
    with pytest.raises(InputError, match=r"actions are mostly .* Convert them to the env's units"):
        replayed(spec=spec)


def drawn_for_cloning(state_size, unrolls, rank=0, ranks=1):
    """Returns each step's observation and weight, and whether the recurrent state is reset before it."""
    config = configured(BC, algo=dict(unroll_steps=8, burn_in_steps=2))
    with contextlib.closing(DatasetShard(config, SPEC, rank, ranks)) as shard:
        drawn = shard.draw(0, state_size, unrolls)
    seen = drawn.observations(*np.divmod(np.arange(8 * unrolls), 8))["observation"][:, 0].astype(int)
    return seen, drawn.steps["weight"].ravel(), np.roll(drawn.ends.ended.ravel(), 1)


@pytest.mark.parametrize("state_size", [0, 4])
def test_cloning_weighs_every_step_equally_over_all_ranks(state_size):
    save(**counting(40), terminals=np.isin(np.arange(40), [0, 5, 13]))
    draws = [drawn_for_cloning(state_size, 6000, rank, 2) for rank in (0, 1)]
    totals = sum(np.bincount(seen, weight, 40) for seen, weight, _ in draws)
    assert totals / totals.mean() == pytest.approx(np.ones(40), abs=0.08)


def test_a_recurrent_clone_learns_a_step_only_with_its_history():
    starts = [0, 1, 6, 14]
    save(**counting(40), episode_starts=np.isin(np.arange(40), starts))
    history = 0
    for seen, weight, is_reset in zip(*drawn_for_cloning(4, 200), strict=True):
        history = 0 if is_reset else history + 1
        time = seen - max(start for start in starts if start <= seen)
        if weight:
            assert history == time if seen < 14 else min(time, 2) <= history <= time


def test_only_a_recurrent_clone_needs_the_ends_of_episodes():
    save(observations=counting(8)["observations"], actions=np.zeros(8, int))
    assert set(drawn_for_cloning(0, 1)[0]) == set(range(8))
    with pytest.raises(InputError, match="A recurrent model must know where episodes end"):
        drawn_for_cloning(4, 1)


class Tenth(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 10


class Upright(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward - abs(self.unwrapped.state[2])


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


CLIP = dict(name="gymnasium.wrappers:ClipReward", kwargs=dict(min_reward=-1, max_reward=1))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (dict(id="PongNoFrameskip-v4"), [-1, 0, 1, 1]),
        (dict(id="PongNoFrameskip-v4", kwargs=dict(reward_clipping=False)), [-5, 0, 5, 200]),
        (dict(id="PongNoFrameskip-v4", kwargs=dict(reward_clipping=np.False_)), [-5, 0, 5, 200]),
        (
            dict(train_wrappers=[f"{__name__}:Tenth", "gymnasium.wrappers:FlattenObservation", CLIP]),
            [-0.5, 0, 0.5, 1],
        ),
    ],
)
def test_offline_rewards_are_those_that_training_would_get_online(env, expected):
    save(**counting(4) | dict(rewards=[-5, 0, 5, 200]), terminals=[0, 0, 0, 1])
    assert replayed(env=env).reward.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("Upright", "needs more than a reward"), ("Bonus", "has a step")]
)
def test_a_training_wrapper_that_cannot_be_applied_to_a_dataset_is_refused(name, cause):
    save(**counting(4), terminals=[0, 0, 0, 1])
    with pytest.raises(InputError, match=f"{name} {cause}"):
        replayed(env=dict(train_wrappers=[f"{__name__}:{name}"]))


def test_offline_rl_refuses_weights_that_it_would_not_apply():
    save(**counting(4), terminals=[0, 0, 0, 1], weights=[1, 1, 1, 1])
    assert replayed().reward.ravel().tolist() == [0, 1, 2, 3]
    save(**counting(4), terminals=[0, 0, 0, 1], weights=[1, 1, 0, 1])
    with pytest.raises(InputError, match="`weights` other than 1"):
        replayed()


def test_a_recording_has_the_rewards_of_the_envs_wrappers_and_not_of_trainings(run):
    clip = CLIP | dict(kwargs=dict(max_reward=0.5))
    env = dict(wrappers=[clip], train_wrappers=[f"{__name__}:Tenth"], max_episode_steps=3)
    record(run.write(PPO, env=env).config_file, Path("data.h5"), 1, script="random", seed=0, sample=False)
    spec = Spec.of(spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2))
    assert replayed(spec=spec, env=env).reward == pytest.approx(0.05)
