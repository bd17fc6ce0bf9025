"""Trains DQN with categorical values (C51) on CartPole."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-c51",
    env=dict(id="CartPole-v1"),
    # A reward of 1 at each step is worth up to 1 / (1 - discount), which is 100.
    algo=dict(name="dqn", distribution="categorical", min_value=0, max_value=100),
    eval=dict(every_steps=2_500),
    stop=dict(env_steps=100_000, eval_return=475),
)
