"""Trains PPO on LunarLander. It needs the `box2d` extra."""

from easydict import EasyDict

config = EasyDict(
    name="lunarlander-ppo",
    env=dict(id="LunarLander-v3"),
    algo=dict(name="ppo", discount=0.999, gae_lambda=0.98, entropy_weight=0.01, batch_steps=4096, epochs=6),
    collector=dict(envs=16),
    eval=dict(every_steps=40_000),
    stop=dict(env_steps=2_000_000, eval_return=200),
)
