"""Trains ViZDoom's second stage by self-play, as TLeague does, from the weights of doom_navigation.py.

Each seat is a Doom process, so it needs many cores. On a few, doom_bots.py learns far more.
"""

from easydict import EasyDict

config = EasyDict(
    name="doom-deathmatch",
    init_from="runs/doom-navigation",
    env=dict(factory="hpcrl.games.doom:Deathmatch", kwargs=dict(players=4, seconds=60)),
    model=dict(channels=[16, 32, 32], hidden=[128], norm="layer"),
    algo=dict(
        name="ppo",
        learning_rate=2e-4,
        entropy_weight=0.005,
        reward_weights=[1.0, 0.01],
        value_warmup_steps=2048,
        unroll_steps=16,
        batch_steps=1024,
        epochs=3,
    ),
    league=dict(matchmaker="self_play", kwargs=dict(window=30), period_steps=500_000),
    collector=dict(envs=2),
    eval=dict(every_steps=250_000, episodes=2),
    stop=dict(periods=40),
)
