"""Trains PPO on MuJoCo's Hopper. It needs the `mujoco` extra."""

from easydict import EasyDict

config = EasyDict(
    name="hopper-ppo",
    env=dict(id="Hopper-v5"),
    algo=dict(name="ppo", learning_rate=4e-4, unroll_steps=256, minibatch_size=128),
    collector=dict(envs=8),
    eval=dict(every_steps=20_000),
    stop=dict(env_steps=1_000_000, eval_return=1_500),
)
