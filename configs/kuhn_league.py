"""Trains PSRO on Kuhn poker. `hpcrl league` shows the exploitability of its Nash mixture."""

from easydict import EasyDict

config = EasyDict(
    name="kuhn-league",
    env=dict(id="OpenSpiel/kuhn_poker"),
    model=dict(hidden=[64]),
    algo=dict(
        name="ppo",
        learning_rate=3e-3,
        discount=1.0,
        entropy_weight=0.04,
        unroll_steps=8,
        batch_steps=4096,
        minibatch_size=1024,
        epochs=3,
        normalize_observations=False,
    ),
    league=dict(matchmaker="psro", period_steps=100_000),
    collector=dict(envs=512),
    eval=dict(every_steps=None),
    stop=dict(periods=20),
)
