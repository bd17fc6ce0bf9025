"""Trains TD3 on Pendulum."""

from easydict import EasyDict

config = EasyDict(
    name="pendulum-td3",
    env=dict(id="Pendulum-v1"),
    model=dict(hidden=[128, 128]),
    algo=dict(
        name="td3",
        learning_rate=1e-3,
        batch_size=128,
        discount=0.98,
        target_step=0.02,
        replay_capacity=100_000,
    ),
    collector=dict(envs=4),
    eval=dict(every_steps=1_000),
    stop=dict(env_steps=20_000, eval_return=-200),
)
