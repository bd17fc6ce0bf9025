"""Searches a wide range of PPO's settings, and prunes the trials that lag. Start it with `hpcrl tune`."""

config = dict(
    name="cartpole",
    env=dict(id="CartPole-v1"),
    algo=dict(name="ppo"),
    stop=dict(env_steps=36_000),
    tune=dict(
        space={
            "algo.learning_rate": dict(low=1e-7, high=1e-1, log=True),
            "algo.entropy_weight": dict(low=1e-4, high=10, log=True),
            "algo.epochs": [1, 3, 10],
        },
        trials=24,
        parallel=2,
        scheduler="asha",
    ),
)
