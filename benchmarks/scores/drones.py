"""Hover, a tensor env, to a return of 160."""

config = dict(
    env=dict(factory="hover:Hover"),
    algo=dict(
        name="ppo",
        unroll_steps=24,
        batch_steps=1024 * 24,
        minibatch_size=1024 * 3,
        epochs=5,
        learning_rate=3e-3,
    ),
    learner=dict(envs=1024),
    eval=dict(every_steps=1024 * 24 * 4, episodes=64),
    callbacks=[dict(name="confirmed:Confirmed", kwargs=dict(goal=160))],
    stop=dict(env_steps=10_000_000),
)
