"""Trains PPO on Pendulum, whose actions are continuous."""

from easydict import EasyDict

config = EasyDict(
    name="pendulum-ppo",
    env=dict(id="Pendulum-v1"),
    algo=dict(name="ppo", discount=0.95),
    stop=dict(env_steps=300_000, eval_return=-250),
)
