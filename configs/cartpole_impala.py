"""Trains IMPALA on CartPole."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-impala",
    env=dict(id="CartPole-v1"),
    algo=dict(name="impala", learning_rate=2e-3, batch_steps=256, unroll_steps=16),
    collector=dict(envs=16),
    stop=dict(env_steps=1_000_000, eval_return=475),
)
