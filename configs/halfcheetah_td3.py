"""Trains TD3 on HalfCheetah, which needs the `mujoco` extra."""

from easydict import EasyDict

config = EasyDict(
    name="halfcheetah-td3",
    env=dict(id="HalfCheetah-v5"),
    algo=dict(name="td3", warmup_steps=5_000),
    eval=dict(every_steps=10_000),
    stop=dict(env_steps=100_000),
)
