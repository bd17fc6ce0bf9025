"""PPO on MuJoCo's Hopper. It needs the mujoco extra."""

from easydict import EasyDict

config = EasyDict(
    name="hopper-ppo",
    env=dict(id="Hopper-v5"),
    algo=dict(name="ppo", learning_rate=5e-4, batch_steps=4096, minibatch_size=256),
    collector=dict(envs=16),
    eval=dict(every_steps=40_000),
    stop=dict(env_steps=1_000_000, eval_return=1_500),
)
