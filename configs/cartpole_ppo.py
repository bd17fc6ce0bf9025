"""Trains PPO on CartPole. It solves the task in seconds on a laptop."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-ppo",
    env=dict(id="CartPole-v1"),
    algo=dict(name="ppo"),
    stop=dict(env_steps=200_000, eval_return=475),
)
