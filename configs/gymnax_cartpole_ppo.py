"""Trains PPO on gymnax's CartPole. The learner rank steps 1,024 envs itself, in JAX."""

config = dict(
    name="gymnax-cartpole-ppo",
    env=dict(id="gymnax/CartPole-v1"),
    algo=dict(
        name="ppo",
        unroll_steps=32,
        batch_steps=1024 * 32,
        minibatch_size=1024 * 8,
        epochs=4,
        learning_rate=2e-3,
    ),
    learner=dict(envs=1024),
    eval=dict(every_steps=250_000),
    stop=dict(env_steps=3_000_000, eval_return=475),
)
