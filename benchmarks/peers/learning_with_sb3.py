"""learning_with_sb3.py ALGORITHM TASK SEED STEPS EVALUATIONS EPISODES: trains at hpcrl's default settings.

It prints each evaluation's mean return, as a JSON list.
"""

import json
import sys

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

algorithm, task = sys.argv[1:3]
seed, steps, evaluations, episodes = map(int, sys.argv[3:])
torch.set_num_threads(1)
tested, returns = make_vec_env(task, episodes, seed + 1000), []


class Evaluations(BaseCallback):
    def _on_step(self):
        if self.num_timesteps % (steps // evaluations) == 0:
            returns.append(float(evaluate_policy(self.model, tested, episodes)[0]))
        return True


if algorithm == "ppo":
    envs = VecNormalize(make_vec_env(task, 16, seed))
    tested = VecNormalize(tested, training=False, norm_reward=False)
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
    for _ in range(evaluations):  # a callback would evaluate before the last batch is learned
        model.learn(steps // evaluations, reset_num_timesteps=False)
        tested.obs_rms = envs.obs_rms
        returns.append(float(evaluate_policy(model, tested, episodes)[0]))
elif algorithm == "sac":
    model = SAC("MlpPolicy", task, learning_starts=1000, ent_coef="auto_0.2", seed=seed, device="cpu")
    model.learn(steps, Evaluations())
else:
    model = DQN(
        "MlpPolicy",
        task,
        learning_rate=1e-3,
        buffer_size=100_000,
        learning_starts=1000,
        batch_size=128,
        n_steps=3,
        target_update_interval=400,
        exploration_fraction=20_000 / steps,
        seed=seed,
        device="cpu",
    )
    model.learn(steps, Evaluations())
print(json.dumps(returns))
