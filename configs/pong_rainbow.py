"""Trains Rainbow on Pong, with the paper's settings. DQN is double, dueling and 3-step by default."""

from easydict import EasyDict

config = EasyDict(
    name="pong-rainbow",
    env=dict(id="PongNoFrameskip-v4"),
    model=dict(hidden=[], head_hidden=[512]),
    algo=dict(
        name="dqn",
        distribution="categorical",
        noisy=True,
        epsilon=dict(start=0, end=0),
        prioritized=True,
        priority_alpha=0.5,
        learning_rate=6.25e-5,
        optimizer_kwargs=dict(eps=1.5e-4),
    ),
    stop=dict(env_steps=10_000_000, eval_return=20),
)
