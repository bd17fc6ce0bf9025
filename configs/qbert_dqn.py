"""Trains prioritized 3-step DQN on Qbert, on two nodes with two ranks each. It needs the `atari` extra.

The hyperparameters are those of DI-engine's Qbert example for DIJob.
"""

from easydict import EasyDict

config = EasyDict(
    name="qbert-dqn",
    env=dict(id="QbertNoFrameskip-v4"),
    algo=dict(
        name="dqn",
        learning_rate=1e-4,
        discount=0.99,
        batch_size=32,
        n_step=3,
        max_weights_age=192,  # so that all 32 envs step at once
        steps_per_update=16 / 3,
        target_every_updates=100,
        loss="squared",
        replay_capacity=400_000,
        warmup_steps=1_000,
        prioritized=True,
        priority_beta=0.0,  # no importance weights
        priority_beta_updates=0,
        epsilon=dict(schedule="exponential", start=1.0, end=0.05, steps=250_000),
    ),
    learner=dict(nodes=2, ranks_per_node=2),
    collector=dict(count=2, envs=16),
    eval=dict(episodes=8),
    stop=dict(env_steps=10_000_000, eval_return=30_000),
)
