"""Trains PPO on mjlab's cartpole, with the task's own settings for rsl_rl. It needs mjlab, and no GPU."""

import hpcrl

config = hpcrl.task_config("mjlab/Mjlab-Cartpole-Balance", envs=64, stop=dict(eval_return=49))
