"""A workload in Sample Factory: with_sample_factory.py WORKLOAD FOLDER serial|async."""

import importlib.util
import shutil
import sys
from pathlib import Path

import probe

workload, folder, mode = sys.argv[1:]

# Its ale-py is too old to come with the game. stable-baselines3's environment has a newer one.
roms = Path(importlib.util.find_spec("ale_py").origin).with_name("roms")
if not (roms / "pong.bin").exists():
    shutil.copy(
        next(Path(sys.prefix).with_name(".venv-sb3").glob("lib/*/site-packages/ale_py/roms/pong.bin")), roms
    )

import gymnasium  # noqa: E402
from sample_factory.algo.learning.learner import Learner  # noqa: E402
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args  # noqa: E402
from sample_factory.envs.env_utils import register_env  # noqa: E402
from sample_factory.train import run_rl  # noqa: E402
from sf_examples.atari.atari_params import atari_override_defaults  # noqa: E402
from sf_examples.atari.atari_utils import make_atari_env  # noqa: E402

_train = Learner.train


def train(learner, batch):
    result = _train(learner, batch)
    probe.report(Path(folder, "progress.jsonl"), learner.env_steps)
    return result


def make_cartpole(*_, **__):
    return gymnasium.make("CartPole-v1")


Learner.train = train  # at the top level, so that its learner's process does it too

if __name__ == "__main__":
    register_env("cartpole", make_cartpole)
    register_env("atari_pong", make_atari_env)
    options = {
        "train_dir": folder,
        "device": "cpu",
        "serial_mode": mode == "serial",
        "async_rl": mode == "async",
        "num_workers": 1,
        "worker_num_splits": 1,
        "rollout": 128,
        "num_epochs": 4,
        "num_batches_per_epoch": 4,
        "use_rnn": False,
        "summaries_use_frameskip": False,
        "decorrelate_envs_on_one_worker": False,
        "set_workers_cpu_affinity": False,
        "normalize_input": False,
    }
    if workload == "w1":
        options |= {"env": "cartpole", "num_envs_per_worker": 16, "batch_size": 512, "nonlinearity": "tanh"}
        options |= {"actor_critic_share_weights": False, "batched_sampling": True}
    else:
        options |= {"env": "atari_pong", "num_envs_per_worker": 8, "batch_size": 256}
    argv = [f"--{key}={value}" for key, value in options.items()] + ["--encoder_mlp_layers", "64", "64"]
    parser, _ = parse_sf_args(argv)
    if workload == "w2":
        atari_override_defaults("atari_pong", parser)
    run_rl(parse_full_cfg(parser, argv))
