"""Trains ViZDoom's second stage, a deathmatch against 7 bots, from the weights of doom_navigation.py."""

from easydict import EasyDict

import hpcrl

REWARDS = dict(
    frags=1.0,
    damage=0.005,
    wounds=-0.002,
    ammo=0.03,
    ground=0.02,
    aim=0.02,
    good_shots=0.3,
    bad_shots=-0.02,
    # These earn nothing. The critic predicts them, which teaches the shared CNN to see rivals.
    rival_left=0.0,
    rival_ahead=0.0,
    rival_right=0.0,
)


class DearerMisses(hpcrl.Callback):
    """Raises the cost of a bad shot once the agent can aim. If it is high at first, the agent never fires."""

    def __init__(self, after_steps=200_000):
        self.after_steps = after_steps

    def on_iteration(self, run):
        if run.env_steps >= self.after_steps:
            run.set("algo.reward_weights", list((REWARDS | dict(bad_shots=-0.06)).values()))


config = EasyDict(
    name="doom-bots",
    init_from="runs/doom-navigation",
    env=dict(
        factory="hpcrl.games.doom:BotMatch",
        kwargs=dict(bots=7, seconds=120, rewards=list(REWARDS)),
        return_weights="first",
    ),
    model=dict(channels=[16, 32, 32], hidden=[128], norm="layer"),
    algo=dict(
        name="ppo",
        learning_rate=7e-4,
        learning_rate_schedule="linear",
        discount=0.95,
        gae_lambda=0.8,
        entropy_weight=0.02,
        value_weight=2.0,
        reward_weights=list(REWARDS.values()),
        unroll_steps=32,
        batch_steps=2048,
        minibatch_size=256,
        epochs=3,
    ),
    callbacks=[DearerMisses],
    collector=dict(envs=16),
    eval=dict(every_steps=None),
    checkpoint=dict(keep_every_steps=100_000),
    stop=dict(env_steps=750_000),
)
