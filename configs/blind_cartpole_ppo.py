"""Trains recurrent PPO on CartPole with its velocities hidden."""

from easydict import EasyDict

config = EasyDict(
    name="blind-cartpole-ppo",
    env=dict(factory="parts.blind_cartpole:make"),
    model=dict(recurrent=True, hidden=[64]),
    algo=dict(name="ppo", learning_rate=2e-3, unroll_steps=16, batch_steps=1024, epochs=6),
    collector=dict(envs=16),
    stop=dict(env_steps=400_000, eval_return=195),
)
