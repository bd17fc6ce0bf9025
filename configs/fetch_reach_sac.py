"""Trains SAC with hindsight replay to move a robot arm.

It needs `pip install gymnasium-robotics "mujoco==3.3.7"`.
"""

from easydict import EasyDict

config = EasyDict(
    name="fetch-reach-sac",
    env=dict(id="gymnasium_robotics:FetchReach-v4"),
    model=dict(hidden=[64, 64]),
    algo=dict(name="sac", hindsight="future", discount=0.95, learning_rate=1e-3),
    collector=dict(envs=2),
    eval=dict(every_steps=2_000, episodes=20),
    stop=dict(env_steps=30_000, eval_return=-3),
)
