"""A workload in stable-baselines3: with_sb3.py WORKLOAD FOLDER THREADS."""

import sys
from pathlib import Path

import ale_py
import gymnasium
import probe
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

workload, folder, threads = sys.argv[1:]


class Reporter(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_start(self):
        probe.report(Path(folder, "progress.jsonl"), self.model.num_timesteps)


def pong():
    gymnasium.register_envs(ale_py)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=8), 4)


torch.set_num_threads(int(threads))
if workload == "w1":
    model = PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", 16), n_steps=128, n_epochs=4, batch_size=512, device="cpu"
    )
elif workload == "w2":
    model = PPO(
        "CnnPolicy",
        pong(),
        n_steps=128,
        n_epochs=4,
        batch_size=256,
        clip_range=0.1,
        ent_coef=0.01,
        device="cpu",
    )
else:
    model = DQN(
        "CnnPolicy",
        pong(),
        batch_size=32,
        train_freq=1,  # of the 8 envs together
        gradient_steps=2,
        n_steps=3,
        buffer_size=100_000,
        learning_starts=1_000,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        device="cpu",
    )
model.learn(10**9, callback=Reporter())
