"""Trains TD3+BC offline on Pendulum. docs/how-to/offline.md shows how to record the two files."""

from easydict import EasyDict

config = EasyDict(
    name="pendulum-td3-bc",
    env=dict(id="Pendulum-v1"),
    model=dict(hidden=[64, 64]),
    algo=dict(
        name="td3",
        bc_alpha=20,  # above the paper's 2.5, as most of the data is not worth cloning
        dataset=["expert.h5", "random.h5"],
        learning_rate=1e-3,
        batch_size=128,
        discount=0.95,
        target_step=0.02,
    ),
    eval=dict(every_steps=2_000, episodes=50),
    stop=dict(updates=8_000),
)
