"""Trains PPO on Pong from pixels, with the Nature CNN. It needs the `atari` extra."""

from easydict import EasyDict

config = EasyDict(
    name="pong-ppo",
    env=dict(id="PongNoFrameskip-v4"),
    algo=dict(
        name="ppo",
        unroll_steps=64,
        batch_steps=1024,
        minibatch_size=256,
        epochs=3,
        clip=0.2,
        learning_rate=4e-4,
    ),
    collector=dict(count=1, envs=16),
    eval=dict(every_steps=50_000, episodes=4),
    stop=dict(env_steps=4_000_000, eval_return=15),
)
