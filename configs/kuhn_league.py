"""PSRO on Kuhn poker. `hpcrl league` shows the exploitability of its Nash mixture."""

from easydict import EasyDict

config = EasyDict(
    name="kuhn-league",
    env=dict(id="OpenSpiel/kuhn_poker"),
    model=dict(hidden=[32]),
    algo=dict(
        name="ppo",
        learning_rate=5e-3,
        discount=1.0,
        unroll_steps=8,
        batch_steps=2048,
        minibatch_size=512,
        epochs=2,
        normalize_observations=False,
    ),
    league=dict(matchmaker="psro", period_steps=60_000),
    collector=dict(envs=256),
    eval=dict(every_steps=None),
    stop=dict(periods=24),
)
