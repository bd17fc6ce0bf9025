"""Trains ViZDoom's first stage, in which the agent learns to move by finding medkits.

It needs the `doom` extra.
"""

from easydict import EasyDict

config = EasyDict(
    name="doom-navigation",
    env=dict(
        factory="hpcrl.games.doom:Navigation",
        kwargs=dict(scenario="health_gathering"),
        return_weights="first",
    ),
    model=dict(channels=[16, 32, 32], hidden=[128], recurrent=True),
    algo=dict(
        name="ppo",
        learning_rate=7e-4,
        discount=0.97,
        entropy_weight=0.005,
        reward_weights=[0.01, 0.05],
        unroll_steps=16,
        batch_steps=1024,
        epochs=3,
    ),
    eval=dict(every_steps=25_000),
    stop=dict(env_steps=1_000_000, eval_return=1_500),
)
