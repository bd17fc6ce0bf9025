"""Trains two-against-two Pommerman by prioritized fictitious self-play.

To learn in minutes on a CPU, it has an 8x8 board, short matches, and a view that is centred on the agent.
Power-ups, dead enemies and the agent's own death add to the reward.
"""

from easydict import EasyDict

config = EasyDict(
    name="pommerman-small-league",
    env=dict(
        factory="hpcrl.games.pommerman:Teams", kwargs=dict(side=8, max_steps=100, observation="centred")
    ),
    model=dict(hidden=[128, 64], activation="relu", shared=True),
    algo=dict(
        name="ppo",
        learning_rate=1e-3,
        discount=0.97,
        gae_lambda=0.9,
        entropy_weight=0.02,
        reward_weights=[0.5, 0.5, 0.5, -0.3],
        normalize_observations=False,
        unroll_steps=32,
        epochs=3,
    ),
    league=dict(matchmaker="pfsp", period_steps=50_000),
    collector=dict(envs=64),
    eval=dict(every_steps=None),
    stop=dict(periods=16),
)
