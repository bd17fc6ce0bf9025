"""Trains two-against-two Pommerman on the full board by self-play, in under an hour on one core.

The policy gets hand-made features and a mask of suicidal moves, and its matches end at the first death.
docs/tutorials/pommerman.md has the details, and its scores in the whole game.
"""

from easydict import EasyDict

config = EasyDict(
    name="pommerman-self-play",
    env=dict(
        factory="hpcrl.games.pommerman:Teams",
        kwargs=dict(observation="features", mask_suicide=True, sudden_death=True, max_steps=400),
    ),
    model=dict(hidden=[128, 64], activation="relu", shared=True),
    algo=dict(
        name="ppo",
        learning_rate=1e-3,
        discount=0.98,
        gae_lambda=0.85,
        entropy_weight=0.01,
        reward_weights=[0.3, 0.1, 0.7, -0.5],
        value_per_channel=False,
        normalize_observations=False,
        unroll_steps=32,
        batch_steps=8192,
        minibatch_size=1024,
        epochs=3,
    ),
    league=dict(
        matchmaker="self_play",
        kwargs=dict(window=4),
        period_steps=250_000,
        eval_opponent="hpcrl.games.pommerman:simple_agent",
    ),
    collector=dict(envs=256),
    eval=dict(every_steps=None, envs=dict(whole=dict(kwargs=dict(sudden_death=False, max_steps=800)))),
    stop=dict(periods=16),
)
