"""CartPole to a return of 475."""

config = dict(
    env=dict(id="CartPole-v1"),
    algo=dict(name="ppo"),
    collector=dict(envs=16),
    eval=dict(every_steps=4096),
    callbacks=[dict(name="confirmed:Confirmed", kwargs=dict(goal=475))],
    stop=dict(env_steps=300_000),
)
