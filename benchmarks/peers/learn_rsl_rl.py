"""Trains PPO on Hover in rsl_rl. The settings are `envs`, `reward_scale` and those of `make_runner`."""

import os

import torch
from hover_runner import Adapter, make_runner
from lesson import lesson

torch.set_num_threads(len(os.sched_getaffinity(0)))
torch.manual_seed(lesson.seed)
envs = Adapter(lesson.settings.pop("envs"), lesson.seed, lesson.settings.pop("reward_scale", 1.0))
envs.env.stagger()  # as hpcrl does
runner = make_runner(envs, **lesson.settings)
batch_steps = envs.num_envs * lesson.settings["steps"]


@torch.inference_mode()
def mean_return(seed):
    tested, policy = Adapter(lesson.episodes, seed), runner.get_inference_policy()
    returns, is_running = torch.zeros(lesson.episodes), torch.ones(lesson.episodes, dtype=torch.bool)
    while is_running.any():
        _, reward, is_done, _ = tested.step(policy(tested.get_observations()))
        returns += reward * is_running
        is_running &= ~is_done
    return returns.mean()


env_steps = 0
for stage in lesson.stages():
    iterations = -((env_steps - stage) // batch_steps)
    runner.learn(iterations)
    env_steps += iterations * batch_steps
    lesson.record(env_steps, mean_return(seed=stage + lesson.seed))
