"""Trains two-player Pong by prioritized fictitious self-play. It needs the `atari` and `games` extras."""

from easydict import EasyDict

config = EasyDict(
    name="pong-league",
    env=dict(factory="hpcrl.games.pong:TwoPlayerPong"),
    algo=dict(name="ppo", learning_rate=2.5e-4, clip=0.1, entropy_weight=0.01, batch_steps=1024, epochs=4),
    league=dict(matchmaker="pfsp", period_steps=500_000),
    eval=dict(every_steps=250_000),
    stop=dict(periods=40),
)
