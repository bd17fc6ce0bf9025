"""Trains three agents to cover three landmarks, with QMIX. It needs the `teams` extra."""

from easydict import EasyDict

config = EasyDict(
    name="spread-qmix",
    env=dict(id="PettingZoo/mpe/simple_spread-v4"),
    algo=dict(name="qmix", discount=0.9, epsilon=dict(steps=20_000)),
    eval=dict(every_steps=20_000, episodes=32),
    stop=dict(env_steps=60_000),
)
