"""Trains connect four by self-play. A scripted bot is the opponent in evaluations, and never in training."""

from easydict import EasyDict

config = EasyDict(
    name="connect-four-league",
    env=dict(id="OpenSpiel/connect_four", kwargs=dict(egocentric_obs_tensor=True)),
    model=dict(factory="parts.connect_four:Columns", value_head_hidden=[64]),
    algo=dict(
        name="ppo",
        learning_rate=2e-3,
        discount=0.95,
        gae_lambda=0.7,
        entropy_weight=0.06,
        unroll_steps=16,
        batch_steps=2048,
        minibatch_size=256,
        epochs=2,
    ),
    league=dict(
        matchmaker="self_play",
        kwargs=dict(window=4),
        period_steps=30_000,
        eval_opponent="parts.connect_four:careful",
    ),
    collector=dict(envs=128),
    eval=dict(every_steps=50_000, episodes=200),
    stop=dict(env_steps=3_000_000, eval_return=0.55),
)
