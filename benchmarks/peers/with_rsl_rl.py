"""W5 in rsl_rl: with_rsl_rl.py WORKLOAD FOLDER THREADS."""

import sys
from pathlib import Path

import probe
import torch
from hover_runner import Adapter, make_runner

_, folder, threads = sys.argv[1:]
ENVS, STEPS = 4096, 24

torch.set_num_threads(int(threads))
algorithm = dict(
    num_learning_epochs=5,
    num_mini_batches=4,
    schedule="fixed",
    use_clipped_value_loss=False,
    entropy_coef=0.0,
)
runner = make_runner(Adapter(ENVS, seed=0), STEPS, [128, 128], "tanh", 1.0, algorithm)
runner.iteration_callbacks.append(
    lambda _, iteration, *__: probe.report(Path(folder, "progress.jsonl"), (iteration + 1) * ENVS * STEPS)
)
runner.learn(10**9)
