"""Trains a duel with rocket launchers in ViZDoom, by self-play. It needs the `doom` extra.

To learn in minutes on a CPU, it has a small map, short matches, and positions in place of pixels.
"""

from easydict import EasyDict

config = EasyDict(
    name="doom-duel-league",
    env=dict(
        factory="hpcrl.games.doom:Deathmatch",
        kwargs=dict(players=2, scenario="multi_duel", seconds=60, observation="positions"),
    ),
    algo=dict(
        name="ppo",
        learning_rate=1e-3,
        discount=0.97,
        entropy_weight=0.01,
        reward_weights=[1.0, 0.01],
        batch_steps=1024,
        epochs=6,
    ),
    league=dict(matchmaker="self_play", period_steps=20_000),
    collector=dict(envs=2),
    eval=dict(every_steps=None),
    stop=dict(periods=8),
)
