"""Trains QMIX on the two-step game, where it reaches 8. With algo.mixer="vdn" it settles for 7.

As in the paper, the agents always explore at random, and the targets look one step ahead.
"""

from easydict import EasyDict

config = EasyDict(
    name="two-step-qmix",
    env=dict(factory="parts.two_step:TwoStepGame"),
    algo=dict(name="qmix", learning_rate=3e-3, n_step=1, target_every_updates=50, epsilon=dict(end=1.0)),
    eval=dict(every_steps=2_000, episodes=1),
    stop=dict(env_steps=12_000),
)
