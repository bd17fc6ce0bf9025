"""PPO keeps its pace on data from older weights."""

import gymnasium
import numpy as np
import pytest
import torch

import hpcrl as library
from builders import collected, learner_for
from harness import ALGORITHMS, PPO, configured
from hpcrl.config.loading import load


class Bandit(gymnasium.Env):
    """Twenty arms, of which the first pays 1."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == 0), True, False, {}


@pytest.mark.parametrize("name", ["ppo", "mappo", "rnd", "a2c"])
def test_data_is_fresh_by_default(name):
    assert load(dict(env=dict(id="CartPole-v1"), algo=dict(name=name))).cadence.max_lag == 0


@pytest.mark.parametrize("lag", [0, 1])
def test_a_lag_of_one_iteration_costs_a_bandit_only_that_iteration(lag):
    config = dict(
        env=dict(factory=Bandit),
        algo=dict(name="ppo", max_lag=lag),
        stop=dict(env_steps=(3 + lag) * 2048),
        eval=dict(every_steps=None),
    )
    library.run(config, run_dir="run", serial=True, check=False)
    assert library.metrics("run")[-1]["return"] > 0.75  # clipping around the acting policy gives 0.45


@pytest.mark.parametrize(
    "base",
    [PPO, PPO | dict(model=dict(recurrent=True)), PPO | dict(model=dict(shared=True)), ALGORITHMS["mappo"]],
    ids=["separate", "recurrent", "shared", "team"],
)
def test_each_step_is_weighted_by_the_present_policys_ratio_to_the_acting_one(base):
    config = configured(base, algo=dict(max_lag=1, normalize_observations=False))
    algorithm, trainer = learner_for(config)
    unrolls = collected(config, config.cadence.unrolls)
    fresh = next(algorithm.minibatches(unrolls, trainer))
    algorithm, trainer = learner_for(config)
    unrolls.steps["log_prob"] -= np.log(2)  # as if the acting policy had found each action half as likely
    batch = next(algorithm.minibatches(unrolls, trainer))
    torch.testing.assert_close(batch.targets["advantage"], 2 * fresh.targets["advantage"], rtol=1e-4, atol=0)
    assert algorithm.update(batch, trainer, 0.0, 0.2, 0.0, False)["clip_fraction"] == 0
