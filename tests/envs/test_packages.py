"""Envs from other packages, each trained briefly, evaluated and filmed."""

import imageio.v2 as imageio
import numpy as np
import pytest

import hpcrl as library
from harness import PPO, configured, serial
from hpcrl import InputError
from hpcrl.checks.env import try_env

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MINIGRID = dict(id="minigrid:MiniGrid-Empty-Random-5x5-v0")
WITHOUT_MISSION = dict(
    name="gymnasium.wrappers:FilterObservation", kwargs=dict(filter_keys=["direction", "image"])
)
PACKAGES = {
    "highway-env": dict(
        env=dict(id="highway_env:highway-fast-v0", kwargs=dict(config=dict(vehicles_count=3)))
    ),
    "MO-Gymnasium": dict(
        env=dict(id="mo_gymnasium:deep-sea-treasure-v0"), algo=dict(reward_weights=[1, 0.1])
    ),
    "MiniGrid": dict(env=MINIGRID | dict(wrappers=[WITHOUT_MISSION])),
    "PettingZoo": dict(env=dict(id="PettingZoo/classic/rps-v2"), league={}),
    "vector env": dict(env=dict(factory="gymnasium:make_vec", kwargs=dict(id="CartPole-v1"))),
}
BRIEF = PPO | dict(
    env={},
    algo=dict(name="ppo", unroll_steps=8, batch_steps=32, minibatch_size=32, epochs=1),
    eval=dict(every_steps=32, episodes=2, max_episode_steps=6),
    stop=dict(env_steps=32),
)


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_is_trained_evaluated_and_filmed(name):
    status = serial(BRIEF, **PACKAGES[name])
    assert (status.updates, status.warnings, np.isfinite(status.eval_return)) == (1, [], True)
    policy = library.load_policy("run")
    assert policy.evaluate(2) == policy.evaluate(2)
    policy.film("a.gif", seed=1, sample=True)
    frames = np.array([frame[..., :3] for frame in imageio.mimread("a.gif")])
    assert frames[0].std() > 5
    assert (frames != frames[0]).any()


def test_minigrids_text_is_refused_with_the_wrapper_that_leaves_it_out():
    with pytest.raises(InputError, match=r"observation\.mission is a MissionSpace") as refusal:
        try_env(configured(PPO, env=MINIGRID), 1, forgiving=False)
    assert repr(WITHOUT_MISSION) in str(refusal.value)


def test_a_wrapper_may_sum_the_reward_channels():
    linear = dict(name="mo_gymnasium.wrappers:LinearReward", kwargs=dict(weight=[1.0, 0.5]))
    config = configured(PPO, env=PACKAGES["MO-Gymnasium"]["env"] | dict(wrappers=[linear]))
    assert try_env(config, 8, forgiving=False).spec.reward_channels == 1
