"""Trains two-player Pong by prioritized fictitious self-play. It needs the `atari` and `games` extras.

To learn in minutes on a CPU, it has short matches and reads positions from the RAM in place of pixels.
"""

from easydict import EasyDict

config = EasyDict(
    name="pong-league",
    env=dict(factory="hpcrl.games.pong:TwoPlayerPong", kwargs=dict(observation="positions", max_steps=500)),
    algo=dict(name="ppo", learning_rate=1e-3, discount=0.98, entropy_weight=0.01, epochs=4),
    league=dict(matchmaker="pfsp", period_steps=50_000),
    collector=dict(envs=16),
    eval=dict(every_steps=None),
    stop=dict(periods=10),
)
