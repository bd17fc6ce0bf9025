"""Trains two-against-two Pommerman. A main agent and its exploiters take turns on one learner group."""

from easydict import EasyDict

config = EasyDict(
    name="pommerman-league",
    env=dict(factory="hpcrl.games.pommerman:Teams"),
    model=dict(encoder="impala", channels=[24], hidden=[128], recurrent=True, lstm_size=64),
    algo=dict(
        name="ppo",
        learning_rate=3e-4,
        gae_lambda=0.8,
        entropy_weight=0.01,
        reward_weights=[1.0, 0.1, 0.3, -0.3],
        unroll_steps=16,
        epochs=2,
    ),
    league=dict(
        matchmaker="exploiters", roles=["main", "main_exploiter", "league_exploiter"], period_steps=1_000_000
    ),
    collector=dict(envs=32),
    eval=dict(every_steps=250_000),
    stop=dict(periods=60),
)
