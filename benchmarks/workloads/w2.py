"""W2: PPO on Pong, with the Nature CNN."""

config = dict(
    env=dict(id="PongNoFrameskip-v4"),
    algo=dict(name="ppo", unroll_steps=128, batch_steps=1024, epochs=4, minibatch_size=256),
    learner=dict(ranks_per_node=2),
    collector=dict(count=1, envs=8),
    eval=dict(every_steps=None),
)
