"""EnvPool's envs, by id and from a user's factory."""

import envpool
import numpy as np
import pytest
from gymnasium.vector import VectorWrapper

from hpcrl.config import EnvConfig
from hpcrl.core.errors import InputError
from hpcrl.envs import make_envs
from hpcrl.spaces.privileged import privileged_keys

STILL = np.zeros((2, 1), np.float32)


def by_id(task, **keys):
    return EnvConfig(id=f"EnvPool/{task}", **keys)


def unseeded(num_envs):
    return envpool.make("Pendulum-v1", "gymnasium", num_envs=num_envs)


class WithoutSeeds(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset()


def wrapped(num_envs):
    return WithoutSeeds(unseeded(num_envs))


def firsts(envs, seed):
    """Returns a number for each first observation of two episodes."""
    found = envs.reset([seed] * 2)["observation"][:, 0].tolist()
    return found + [envs.step(STILL) for _ in range(3)][-1].observation["observation"][:, 0].tolist()


@pytest.mark.parametrize("source", [dict(id="EnvPool/Pendulum-v1"), dict(factory=f"{__name__}:unseeded")])
def test_the_seed_of_a_reset_decides_the_episodes(source):
    envs, again = (make_envs(EnvConfig(**source, max_episode_steps=2), 2, seed=seed) for seed in (0, 1))
    first, other = firsts(envs, 10), firsts(envs, 2**31 - 2)
    assert len({*first, *other}) == 8
    assert firsts(envs, 10) == firsts(again, 10) == first


def test_a_pool_whose_wrapper_drops_seeds_follows_the_seed_of_the_run_and_role():
    config = EnvConfig(factory=f"{__name__}:wrapped")
    roles = [dict(seed=0), dict(seed=1), dict(seed=0, first_index=2), dict(seed=0)]
    *different, again = (firsts(make_envs(config, 2, **role), 0) for role in roles)
    assert len({number for one in different for number in one}) == 12
    assert again == different[0]


@pytest.mark.slow
def test_football_is_made_once_with_the_roles_seed_because_its_pools_leak(monkeypatch):
    made, make = [], envpool.make
    monkeypatch.setattr(
        envpool, "make", lambda *args, **kwargs: made.append(make(*args, **kwargs)) or made[-1]
    )
    for seed in (0, 1):
        envs = make_envs(EnvConfig(factory="hpcrl.games.football:make"), 1, seed=seed)
        envs.reset([5])
        assert envs.layers[-1]._pool is made[-1]
    assert made[0].config["seed"] != made[1].config["seed"]


@pytest.mark.parametrize("limit", [3, 203])
def test_a_time_limit_replaces_the_tasks_own_and_gives_the_final_observation(limit):
    envs = make_envs(by_id("Pendulum-v1", max_episode_steps=limit), 2)
    own = envpool.make("Pendulum-v1", "gymnasium", num_envs=2, seed=7, max_episode_steps=1000)
    envs.reset([7, 7]), own.reset()
    steps, theirs = zip(*[(envs.step(STILL), own.step(STILL)) for _ in range(limit)], strict=True)
    assert [one.truncated.all() for one in steps] == [False] * (limit - 1) + [True]
    assert not steps[-1].terminated.any()
    assert steps[-1].final["observation"].tolist() == theirs[-1][0].tolist()
    assert [one.score for one in steps[-1].episodes] == pytest.approx(sum(one[1] for one in theirs), rel=1e-5)


@pytest.mark.slow
def test_dict_observations_keep_their_scalars_and_groups():
    envs = make_envs(by_id("WalkerWalk-v1"), 2)
    envs.reset([0, 0])
    observation = envs.step(np.zeros((2, 6), np.float32)).observation
    assert observation["observation.height"].ravel() == pytest.approx([1.3, 1.3], abs=0.1)
    assert privileged_keys(make_envs(by_id("Go1JoystickFlatTerrain-v1"), 1).spec) == ["privileged_state"]


@pytest.mark.parametrize(("kwargs", "threads"), [({}, 3), ({"num_threads": 2}, 2)])
def test_threads_follow_the_roles_cores(kwargs, threads):
    envs = make_envs(by_id("Pendulum-v1", kwargs=kwargs), 4, threads=3)
    assert envs.layers[-1].config["num_threads"] == threads


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_ataris_lives_and_clipping_change_no_return(training):
    aids = dict(episodic_life=True, reward_clip=True)
    envs = make_envs(by_id("SpaceInvaders-v5", kwargs=aids), 1, training=training)
    own = envpool.make("SpaceInvaders-v5", "gymnasium", num_envs=1, seed=3, **aids if training else {})
    envs.reset([3]), own.reset()
    fire, steps, score = np.ones(1, np.int64), [], 0
    while not (steps and steps[-1].episodes):
        steps.append(envs.step(fire))
        score += own.step(fire)[4]["reward"][0]
    assert [one.score for one in steps[-1].episodes] == [score]
    assert sum(one.terminated[0] for one in steps) == (3 if training else 1)
    assert (max(one.reward.max() for one in steps) == 1) == training


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("Pendulm-v1", {}, "EnvPool has no task 'Pendulm-v1'. Did you mean Pendulum-v1?"),
        ("Pendulum-v1", {"gravity": 1}, "has no setting 'gravity'. It has: base_path, "),
        ("Pendulum-v1", {"batch_size": 1}, "Leave out batch_size"),
    ],
)
def test_bad_input_is_refused(task, kwargs, message):
    with pytest.raises(InputError, match=message):
        make_envs(by_id(task, kwargs=kwargs), 2)
