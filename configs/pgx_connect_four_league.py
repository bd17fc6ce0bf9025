"""Trains pgx's connect four by self-play, in the learner rank. It needs the `pgx` extra.

A scripted bot is the opponent in evaluations, and never in training.
"""

config = dict(
    name="pgx-connect-four-league",
    env=dict(id="pgx/connect_four"),
    model=dict(factory="parts.pgx_connect_four:Lines", hidden=[64], activation="relu", shared=True),
    algo=dict(
        name="ppo",
        learning_rate=3e-3,
        learning_rate_schedule="linear",
        discount=0.95,
        gae_lambda=0.7,
        entropy_weight=0.05,
        unroll_steps=8,
        batch_steps=4096 * 8,
        minibatch_size=2048,
        epochs=1,
    ),
    league=dict(
        matchmaker="self_play",
        kwargs=dict(window=2),
        period_steps=1_000_000,
        eval_opponent="parts.pgx_connect_four:careful",
    ),
    learner=dict(envs=4096),
    eval=dict(every_steps=4_000_000, episodes=400),
    stop=dict(env_steps=20_000_000),
)
