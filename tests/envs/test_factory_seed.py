"""The seed that a factory gets."""

import gymnasium
import pytest

from harness import configured
from hpcrl.roles.envs import make_run_envs
from hpcrl.store.continuation import continuing
from hpcrl.store.identity import Identity, Launch
from hpcrl.store.migrations import stored_config
from toy_teams import Crew

GIVEN = []


def single(seed=7):
    GIVEN.append(seed)
    return gymnasium.make("CartPole-v1")


def team(seed=7):
    GIVEN.append(seed)
    return Crew()


def config_of(factory, algo="ppo"):
    return configured(dict(env=dict(factory=f"{__name__}:{factory}"), algo=dict(name=algo)))


def seeds(config, **role):
    GIVEN.clear()
    make_run_envs(config, 2, **role).close()
    return list(GIVEN)


@pytest.mark.parametrize(("factory", "algo"), [("single", "ppo"), ("team", "mappo")])
def test_it_differs_by_env_and_follows_the_roles_seed(factory, algo):
    config = config_of(factory, algo)
    assert len({*seeds(config, seed=0), *seeds(config, seed=1), *seeds(config, seed=0, first_index=2)}) == 6
    assert seeds(config, seed=1) == seeds(config, seed=1)


def test_a_run_that_began_without_one_keeps_the_factorys_own(tmp_path):
    stored = config_of("single").model_dump(mode="json")
    del stored["env"]["gets_seed"]
    old = stored_config(stored, tmp_path)
    again = continuing(config_of("single"), old, Identity(id="a", launch=Launch(cwd=".")))
    assert seeds(old, seed=1) == seeds(again, seed=2) == [7, 7]
