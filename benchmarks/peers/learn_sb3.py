"""Trains in stable-baselines3, or in SBX, which has the same interface.

The settings are the algorithm's arguments, and `envs`, `normalize`, `noise`, `falling` and `activation`.
"""

import importlib

import numpy as np
import torch
from lesson import lesson
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

torch.set_num_threads(1)  # more are slower with networks this small
settings = lesson.settings
count = settings.pop("envs")
first_seed = 1000 * lesson.seed  # env i is seeded with this plus i
envs = make_vec_env(lesson.env, count, first_seed)
tested = make_vec_env(lesson.env, lesson.episodes, first_seed + count)

if normalize := settings.pop("normalize", None):
    envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99), **normalize)
    tested = VecNormalize(tested, training=False, norm_obs=envs.norm_obs, norm_reward=False)
if noise := settings.pop("noise", None):
    shape = envs.action_space.shape
    settings["action_noise"] = NormalActionNoise(np.zeros(shape), np.full(shape, noise))
if activation := settings.pop("activation", None):
    if lesson.library == "sbx":
        function = getattr(importlib.import_module("flax.linen"), activation)
    else:
        function = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[activation]
    settings["policy_kwargs"]["activation_fn"] = function
for name, steps in settings.pop("falling", {}).items():  # linearly, to 0 after so many env steps
    settings[name] = lambda left, first=settings[name], steps=steps: (
        first * max(0.0, 1 - (1 - left) * lesson.steps / steps)
    )

library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[lesson.library])
model = getattr(library, lesson.algorithm.upper())("MlpPolicy", envs, seed=first_seed, **settings)
stages = list(lesson.stages())


def evaluate_if_due():
    if stages and model.num_timesteps >= stages[0]:
        del stages[0]
        if normalize and envs.norm_obs:
            tested.obs_rms = envs.obs_rms
        lesson.record(model.num_timesteps, evaluate_policy(model, tested, lesson.episodes)[0])


def collect_rollouts(*arguments, collect=model.collect_rollouts, **keywords):
    """Evaluates once a batch has been learned. A callback's `on_step` would come before that."""
    evaluate_if_due()
    return collect(*arguments, **keywords)


model.collect_rollouts = collect_rollouts
model.learn(lesson.steps)
evaluate_if_due()
