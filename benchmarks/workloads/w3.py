"""W3: plain 3-step DQN on Pong, with the Nature CNN."""

config = dict(
    env=dict(id="PongNoFrameskip-v4"),
    algo=dict(
        name="dqn",
        batch_size=32,
        steps_per_update=4,
        n_step=3,
        replay_capacity=100_000,
        warmup_steps=1_000,
        double=False,
        dueling=False,
        epsilon=dict(start=0.05, end=0.05),
    ),
    collector=dict(count=1, envs=8),
    eval=dict(every_steps=None),
)
