"""Trains PPO with random network distillation on a task whose only prize is far away."""

from easydict import EasyDict

config = EasyDict(
    name="mountain-car-rnd",
    env=dict(id="MountainCarContinuous-v0"),
    algo=dict(name="rnd"),
    eval=dict(every_steps=10_000),
    stop=dict(env_steps=100_000, eval_return=90),
)
