"""Hopper to a return of 1,500."""

config = dict(
    env=dict(id="Hopper-v5"),
    algo=dict(name="ppo"),
    collector=dict(envs=16),
    eval=dict(every_steps=16_384, episodes=5),
    callbacks=[dict(name="confirmed:Confirmed", kwargs=dict(goal=1500))],
    stop=dict(env_steps=1_000_000),
)
