"""Trains ViZDoom's first stage: to roam the deathmatch map, alone and unarmed. It needs the `doom` extra."""

from easydict import EasyDict

REWARDS = dict(ground=0.1, ammo=0.05)

config = EasyDict(
    name="doom-navigation",
    env=dict(
        factory="hpcrl.games.doom:BotMatch",
        kwargs=dict(bots=0, armed=False, seconds=60, rewards=list(REWARDS)),
        return_weights="first",
    ),
    model=dict(channels=[16, 32, 32], hidden=[128], norm="layer"),
    algo=dict(
        name="ppo",
        learning_rate=7e-4,
        discount=0.95,
        gae_lambda=0.9,
        entropy_weight=0.03,
        reward_weights=list(REWARDS.values()),
        unroll_steps=32,
        batch_steps=1024,
        minibatch_size=256,
        epochs=3,
    ),
    collector=dict(envs=16),
    eval=dict(every_steps=None),
    stop=dict(env_steps=100_000),
)
