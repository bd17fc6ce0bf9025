"""Pendulum to a return of -200."""

config = dict(
    env=dict(id="Pendulum-v1"),
    model=dict(hidden=[64, 64]),
    algo=dict(name="sac", learning_rate=5e-3, batch_size=128, target_step=0.02, warmup_steps=512),
    collector=dict(envs=8),
    eval=dict(every_steps=1024, episodes=20),
    callbacks=[dict(name="confirmed:Confirmed", kwargs=dict(goal=-200))],
    stop=dict(env_steps=40_000),
)
