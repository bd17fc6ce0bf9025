"""Trains SAC on HalfCheetah, which needs the `mujoco` extra."""

from easydict import EasyDict

config = EasyDict(
    name="halfcheetah-sac",
    env=dict(id="HalfCheetah-v5"),
    algo=dict(name="sac", warmup_steps=5_000, temperature=1.0),
    eval=dict(every_steps=10_000),
    stop=dict(env_steps=100_000),
)
