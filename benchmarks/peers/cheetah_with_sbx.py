"""Trains on HalfCheetah in SBX and prints the final mean return: cheetah_with_sbx.py sac|td3 SEED."""

import sys

import numpy as np
from sbx import SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

name, seed = sys.argv[1], int(sys.argv[2])
settings = dict(
    learning_rate=3e-4,
    batch_size=256,
    learning_starts=5_000,
    train_freq=1,  # of the 8 envs together
    gradient_steps=8,
    policy_kwargs=dict(net_arch=[256, 256]),
    seed=8 * seed,  # env i is seeded with this plus i
)
if name == "td3":
    settings["action_noise"] = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
model = {"sac": SAC, "td3": TD3}[name]("MlpPolicy", make_vec_env("HalfCheetah-v5", 8), **settings)
model.learn(100_000)
print(evaluate_policy(model, make_vec_env("HalfCheetah-v5", 10, seed=1_000), n_eval_episodes=10)[0])
