"""Trains DQN with hindsight replay to flip 15 bits. The return is the success rate."""

from easydict import EasyDict

config = EasyDict(
    name="bit-flipping-dqn",
    env=dict(factory="hpcrl.games.bit_flipping:BitFlipping", kwargs=dict(bits=15)),
    model=dict(hidden=[256]),
    algo=dict(
        name="dqn",
        hindsight="future",
        n_step=1,
        discount=0.9,
        epsilon=dict(steps=5_000, end=0.1),
    ),
    eval=dict(every_steps=2_500, episodes=200),
    stop=dict(env_steps=100_000, eval_return=0.95),
)
