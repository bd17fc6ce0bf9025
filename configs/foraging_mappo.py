"""Trains two agents to collect food that neither can lift alone, with MAPPO. It needs the `teams` extra.

The agents share 1 for all the food, so the best return, which is their mean, is 0.5.
"""

from easydict import EasyDict

config = EasyDict(
    name="foraging-mappo",
    env=dict(id="lbforaging:Foraging-5x5-2p-1f-coop-v3"),
    algo=dict(name="mappo", learning_rate=2e-3, discount=0.95, epochs=6),
    eval=dict(every_steps=50_000, episodes=32),
    stop=dict(env_steps=200_000),
)
