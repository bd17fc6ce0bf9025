"""Trains A2C on CartPole."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-a2c",
    env=dict(id="CartPole-v1"),
    algo=dict(name="a2c"),
    eval=dict(every_steps=5_000),
    stop=dict(env_steps=200_000, eval_return=475),
)
