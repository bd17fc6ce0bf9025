import gymnasium
import numpy as np
import pytest
import torch

import hpcrl
from hpcrl import InputError
from hpcrl.config import EnvConfig
from hpcrl.core.seeds import env_seeds
from hpcrl.envs.factory import make_one

TASK = "PushCube-v1"


def adapter(task=TASK, count=2, rendering=False, **kwargs):
    config = EnvConfig(id=f"ManiSkill/{task}", kwargs=kwargs)
    return make_one(config, count, device="cpu", rendering=rendering)


def test_an_episode_is_that_of_the_bare_env():
    env = adapter(max_episode_steps=3)
    bare = gymnasium.make(TASK, sim_backend="cpu", render_backend="cpu")
    observation, _ = env.reset(seed=7)
    expected, _ = bare.reset(seed=env_seeds(np.random.default_rng(7), 3)[2], options=dict(reconfigure=True))
    torch.testing.assert_close(observation[1:], expected)
    assert not torch.equal(observation[0], observation[1])
    for action in torch.rand(3, 2, 8, generator=torch.Generator().manual_seed(0)):
        observation, reward, terminated, truncated, extras = env.step(action)
        expected, paid, *_ = bare.step(action[1:])
        torch.testing.assert_close((extras["final_obs"][1:], reward[1:]), (expected, paid))
    assert (terminated.tolist(), truncated.tolist()) == ([False] * 2, [True] * 2)
    assert not torch.equal(observation, extras["final_obs"])


def test_a_success_ends_the_episode_and_keeps_its_value():
    env = adapter()
    env.reset(seed=0)
    task = env._simulations[1].base_env
    pose = task.obj.pose
    pose.p[:, :2] = task.goal_region.pose.p[:, :2]
    task.obj.set_pose(pose)
    _, _, terminated, truncated, extras = env.step(torch.zeros(2, 8))
    assert extras["success"].tolist() == truncated.tolist() == [False, True]
    assert not terminated.any()


def test_staggered_episodes_end_apart():
    env = adapter(count=3, max_episode_steps=20)
    env.reset(seed=0)
    env.stagger()
    ends = torch.stack([env.step(torch.zeros(3, 8))[3] for _ in range(20)])
    assert ends.sum(0).tolist() == [1, 1, 1]
    assert ends.any(1).sum() > 1


def test_a_picture():
    env = adapter(count=1, rendering=True, human_render_camera_configs=dict(width=64, height=48))
    env.reset(seed=0)
    picture = env.render()
    assert picture.shape == (48, 64, 3)
    assert picture.float().std() > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [(dict(task="PushCube"), TASK), (dict(colour=1), "'colour'"), (dict(count=1024), "the limit is 256")],
)
def test_slips_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        adapter(**options)


def test_a_run_reports_successes():
    config = dict(
        env=dict(id=f"ManiSkill/{TASK}", kwargs=dict(max_episode_steps=4)),
        algo=dict(name="ppo", unroll_steps=16, batch_steps=32, minibatch_size=32, epochs=1),
        learner=dict(envs=2),
        eval=dict(every_steps=None),
        stop=dict(env_steps=64),
    )
    hpcrl.run(config, run_dir="run", serial=True, check=False)
    last = hpcrl.metrics("run", "train")[-1]
    assert (last["env_steps"], last["episode_steps"], last["episode/success"]) == (64, 4, 0)
