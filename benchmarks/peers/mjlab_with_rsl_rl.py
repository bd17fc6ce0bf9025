"""A task of mjlab in rsl_rl, as mjlab trains it: mjlab_with_rsl_rl.py TASK ENVS STEPS SEED FILE.

FILE gets a row for each iteration: the env steps so far, the mean reward of a step, and the time.
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

import mjlab.tasks  # noqa: F401
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

task, path = sys.argv[1], Path(sys.argv[5])
envs, steps, seed = map(int, sys.argv[2:5])
torch.set_num_threads(1)
env_settings, settings = load_env_cfg(task), load_rl_cfg(task)
env_settings.scene.num_envs = envs
env_settings.seed = settings.seed = seed
batch_steps = envs * settings.num_steps_per_env
rewards, rows = [], []


class Watched(RslRlVecEnvWrapper):
    def step(self, actions):
        result = super().step(actions)
        rewards.append(result[1].clone())
        if len(rewards) == settings.num_steps_per_env:
            rows.append([(len(rows) + 1) * batch_steps, torch.stack(rewards).mean().item(), time.time()])
            rewards.clear()
        return result


env = Watched(ManagerBasedRlEnv(env_settings, "cpu"), settings.clip_actions)
runner = MjlabOnPolicyRunner(env, dataclasses.asdict(settings))  # without a folder, it logs and saves nothing
runner.learn(steps // batch_steps, init_at_random_ep_len=True)
path.write_text("\n".join(map(json.dumps, rows)))
