"""Trains R2D2 on CartPole with its velocities hidden."""

from easydict import EasyDict

config = EasyDict(
    name="blind-cartpole-r2d2",
    env=dict(factory="parts.blind_cartpole:make"),
    model=dict(hidden=[64]),
    algo=dict(
        name="r2d2", learning_rate=2e-3, n_step=5, unroll_steps=8, steps_per_update=8, target_every_updates=50
    ),
    eval=dict(every_steps=2_500),
    stop=dict(env_steps=300_000, eval_return=195),
)
