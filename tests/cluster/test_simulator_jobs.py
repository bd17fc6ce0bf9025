import os

from harness import ROOT
from slurm import occupy, queue, shell, unsaved

PYTHON = ROOT / ".venv-mjlab/bin/python"
# Checkpoints are rare, so that only a save on the signal can account for the last steps.
CONFIG = """
import hpcrl

config = hpcrl.task_config(
    "mjlab/Mjlab-Cartpole-Balance",
    envs=32,
    nodes=2,
    learner=dict(gpus_per_rank=0),
    eval=dict(every_steps=None),
    checkpoint=dict(every_seconds=3600),
)
"""


def test_mjlab_on_two_ranks_is_preempted_and_goes_on(run):
    run.config_file.write_text(CONFIG)
    arguments = [run.config_file, "--run-dir", run.path, "-p", "gpu", "--no-check"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "WANDB_MODE": "disabled"}
    shell(PYTHON, "-m", "hpcrl", "submit", *arguments, env=variables)
    steps, urgent = unsaved(run), occupy("gpu2")
    run.until(lambda status: status.state == "pending" and f"{urgent} RUNNING wrap" in queue())
    shell("scancel", urgent)
    status = run.until(lambda status: status.restarts == 1 and status.state == "running")
    assert status.checkpoint_env_steps >= steps
    later = run.until(lambda later: later.env_steps > status.env_steps + 2048 and len(run.rows("train")) > 1)
    assert len({role.host for role in later.roles if role.kind == "learner"}) == 2
    assert (len(later.weights_digests), len(set(later.weights_digests))) == (2, 1)
    run.assert_one_curve()
