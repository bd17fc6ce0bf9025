"""Trains DQN with quantile values (QR-DQN) on CartPole."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-qrdqn",
    env=dict(id="CartPole-v1"),
    model=dict(hidden=[128, 128]),
    algo=dict(name="dqn", learning_rate=2e-3, distribution="quantile", atoms=10),
    eval=dict(every_steps=2_500),
    stop=dict(env_steps=100_000, eval_return=475),
)
