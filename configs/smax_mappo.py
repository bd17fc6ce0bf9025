"""Trains three marines against SMAX's scripted enemy, with MAPPO. It needs the `jaxmarl` extra."""

config = dict(
    name="smax-mappo",
    env=dict(id="JaxMARL/HeuristicEnemySMAX", kwargs=dict(scenario="3m")),
    model=dict(hidden=[64, 64], activation="relu"),
    algo=dict(
        name="mappo",
        learning_rate=3e-3,
        learning_rate_schedule="linear",
        entropy_weight=0.005,
        unroll_steps=32,
        batch_steps=256 * 32,
        minibatch_size=1024,
        epochs=3,
    ),
    learner=dict(envs=256),
    eval=dict(every_steps=300_000, episodes=256),
    stop=dict(env_steps=1_500_000),
)
