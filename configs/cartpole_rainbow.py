"""Trains Rainbow on CartPole. DQN is double, dueling and 3-step by default."""

from easydict import EasyDict

config = EasyDict(
    name="cartpole-rainbow",
    env=dict(id="CartPole-v1"),
    algo=dict(
        name="dqn",
        distribution="categorical",
        min_value=0,
        max_value=100,
        noisy=True,
        epsilon=dict(start=0, end=0),
        prioritized=True,
    ),
    eval=dict(every_steps=2_500),
    stop=dict(env_steps=100_000, eval_return=475),
)
