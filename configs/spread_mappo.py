"""Trains three agents to cover three landmarks, with MAPPO. It needs the `teams` extra."""

from easydict import EasyDict

config = EasyDict(
    name="spread-mappo",
    env=dict(id="PettingZoo/mpe/simple_spread-v4"),
    algo=dict(name="mappo", learning_rate=2e-3, discount=0.9, epochs=8),
    eval=dict(every_steps=25_000, episodes=32),
    stop=dict(env_steps=100_000),
)
