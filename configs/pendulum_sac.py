"""Trains SAC on Pendulum."""

from easydict import EasyDict

config = EasyDict(
    name="pendulum-sac",
    env=dict(id="Pendulum-v1"),
    model=dict(hidden=[128, 128]),
    algo=dict(name="sac", learning_rate=1e-3, batch_size=128, replay_capacity=100_000),
    collector=dict(envs=4),
    eval=dict(every_steps=1_000),
    stop=dict(env_steps=30_000, eval_return=-200),
)
