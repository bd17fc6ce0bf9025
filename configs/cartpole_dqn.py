"""Trains double, dueling, 3-step DQN on CartPole."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-dqn",
    env=dict(id="CartPole-v1"),
    algo=dict(name="dqn"),
    eval=dict(every_steps=2_500),
    stop=dict(env_steps=200_000, eval_return=475),
)
