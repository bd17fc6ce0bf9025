"""W7: SAC on gymnax's Pendulum, with 1,024 envs, 256x256 networks, and 2 updates for each of their steps."""

config = dict(
    env=dict(id="gymnax/Pendulum-v1"),
    algo=dict(name="sac", batch_size=2_048, steps_per_update=512, warmup_steps=8_192),
    learner=dict(envs=1_024, compile=True),  # as by default, but without the first minute of eager updates
    eval=dict(every_steps=None),
)
