"""Trains DQN on Pong with two ranks and two collectors, in the layout of DI-engine's atari_dqn_dist_ddp."""

from easydict import EasyDict

config = EasyDict(
    name="pong-dqn-distributed",
    env=dict(id="PongNoFrameskip-v4"),
    model=dict(channels=[128, 128, 512], hidden=[512], head_hidden=[512]),
    # Each rank draws 32 transitions per update, and makes 10 updates for every 96 steps that it receives.
    algo=dict(
        name="dqn",
        batch_size=64,
        steps_per_update=19.2,
        replay_capacity=200_000,
        target_every_updates=500,
        loss="squared",
        epsilon=dict(schedule="exponential", end=0.05),
    ),
    learner=dict(ranks_per_node=2),
    collector=dict(count=2, envs=8),
    stop=dict(env_steps=10_000_000, eval_return=20),
)
