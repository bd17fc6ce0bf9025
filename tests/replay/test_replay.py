import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import ENVS, filled
from hpcrl.config import EnvConfig
from hpcrl.envs import make_envs
from hpcrl.replay import HostStorage
from hpcrl.replay.sumtree import SumTree
from hpcrl.rollout.recorder import Before, Recorder


@given(
    seed=st.integers(0, 99),
    stack=st.sampled_from([1, 4]),
    image=st.booleans(),
    end_chance=st.sampled_from([0.0, 0.1, 0.9]),
    unroll=st.integers(1, 9),
    n_step=st.integers(1, 5),
    slots=st.integers(1, 7),
    rounds=st.integers(1, 6),
)
def test_compact_replay_equals_a_naive_one(seed, stack, image, end_chance, unroll, n_step, slots, rounds):
    replay, rng = HostStorage(slots * unroll, unroll), np.random.default_rng(seed)
    history = filled(replay, rounds, rng, n_step, stack=stack, image=image, end_chance=end_chance)
    assert len(replay) == min(slots, ENVS * rounds) * unroll
    for number in replay.held:
        batch = replay.transitions(number % slots * unroll + np.arange(unroll), n_step, 0.9)
        for i in range(unroll):
            env, start, reward = number % ENVS, number // ENVS * unroll + i, 0.0
            for k, (_, _, result, led_to) in enumerate(history[start : start + n_step]):  # noqa: B007
                reward += 0.9**k * result.reward[env, 0]
                if result.terminated[env] or result.truncated[env]:
                    break
            assert (batch.observation["observation"][i] == history[start][0]["observation"][env]).all()
            assert (batch.next_observation["observation"][i] == led_to[env]).all()
            assert batch.action[i] == history[start][1][env]
            assert batch.reward[i, 0] == pytest.approx(reward, abs=1e-5)
            assert batch.discount[i] == pytest.approx(0 if result.terminated[env] else 0.9 ** (k + 1))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=1500).filter(any), st.floats(0, 1))
def test_the_tree_finds_what_a_running_sum_finds(masses, fraction):
    tree = SumTree(len(masses))
    tree.set(np.arange(len(masses)), np.array(masses, float))
    (found,) = tree.find(np.array([fraction * sum(masses)]))
    assert tree.total == sum(masses)
    assert masses[found] > 0
    assert sum(masses[:found]) - 1e-6 <= fraction * sum(masses) <= sum(masses[: found + 1]) + 1e-6


def test_draws_follow_the_priorities_and_new_steps_get_the_highest():
    replay, rng = HostStorage(100, 2, alpha=0.5), np.random.default_rng(0)
    filled(replay, 1, rng)
    replay.reprioritize(np.arange(4), np.array([1.0, -4.0, 9.0, 16.0]))
    filled(replay, 1, rng)
    expected = np.array([1, 2, 3, 4, 4, 4, 4, 4]) / 26
    index, probability = replay.sample(10_000, rng)
    assert np.bincount(index) / 10_000 == pytest.approx(expected, abs=0.01)
    assert probability == pytest.approx(expected[index], abs=1e-5)


def test_atari_frames_are_stored_about_once_and_compressed():
    envs, rng = make_envs(EnvConfig(id="QbertNoFrameskip-v4"), 2), np.random.default_rng(0)
    recorder, observation = Recorder(envs.spec, 32, 2), envs.reset([0, 1])
    while not recorder.full:
        result = envs.step(action := rng.integers(6, size=2))
        recorder.add(observation, Before.episodes(envs.spec, ENVS), {"action": action}, result, 0)
        observation = result.observation
    unrolls = recorder.cut()
    assert unrolls.steps["position"].max() + 5 == 32 + 2 + 4
    assert unrolls.nbytes / 64 < 2500
