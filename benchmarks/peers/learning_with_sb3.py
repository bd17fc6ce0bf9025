"""learning_with_sb3.py TASK SEED STEPS EVALUATIONS EPISODES: trains PPO at hpcrl's default settings.

It prints each evaluation's mean return, as a JSON list.
"""

import json
import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

task = sys.argv[1]
seed, steps, evaluations, episodes = map(int, sys.argv[2:])
torch.set_num_threads(1)
envs = VecNormalize(make_vec_env(task, 16, seed))
tested = VecNormalize(make_vec_env(task, episodes, seed + 1000), training=False, norm_reward=False)
model = PPO(
    "MlpPolicy",
    envs,
    learning_rate=1e-3,
    n_steps=128,
    batch_size=256,
    policy_kwargs=dict(log_std_init=-0.5),
    seed=seed,
    device="cpu",
)
returns = []
for _ in range(evaluations):
    model.learn(steps // evaluations, reset_num_timesteps=False)
    tested.obs_rms = envs.obs_rms
    returns.append(float(evaluate_policy(model, tested, episodes)[0]))
print(json.dumps(returns))
