"""W1: PPO on CartPole, with separate 64x64 actor and critic. The runtime's overhead decides this one."""

config = dict(
    env=dict(id="CartPole-v1"),
    algo=dict(name="ppo", unroll_steps=128, batch_steps=2048, epochs=4, minibatch_size=512),
    collector=dict(count=1, envs=16),
    eval=dict(every_steps=None),
)
