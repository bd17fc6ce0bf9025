"""W6: PPO on gymnax's CartPole, with 1,024 envs of 32 steps each, and 4 epochs of 4 minibatches."""

config = dict(
    env=dict(id="gymnax/CartPole-v1"),
    algo=dict(name="ppo", unroll_steps=32, batch_steps=32_768, minibatch_size=8_192, epochs=4),
    learner=dict(envs=1_024, compile=True),  # as by default, but without the first minute of eager updates
    eval=dict(every_steps=None),
)
