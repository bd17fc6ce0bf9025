"""At sites with strict rules, the doctor's profile takes a run through a wall limit."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness import hpcrl, toy, until
from hpcrl.platforms.site_profile import load_profile
from slurm import assert_continues, queue, shell, unsaved

# Checkpoints are rare, so that only a save at the wall limit can account for the last steps.
DQN = harness.DQN | dict(
    env=toy("Slow"), learner=dict(device="cpu", gpus_per_rank=1), checkpoint=dict(every_seconds=3600)
)


def site(name):
    return pytest.mark.slurm(conf="", flags=("--site", name))


def refusal_of_submit(run):
    return run.write(DQN).command("submit", "--partition", "gpu", "--no-check", expect=2).stderr


def run_doctor(outdated=""):
    """Runs the doctor, and returns the details of its findings. Only the fake GPUs may fail."""
    Path("hpcrl.toml").write_text(f'time = "1m"\n{outdated}')
    done = hpcrl("doctor", "--partition", "gpu", "--save", "--json", expect=1)
    findings = json.loads(done.stdout)["findings"]
    assert [one["check"] for one in findings if one["verdict"] == "failed"] == ["GPUs"], done.stdout
    assert queue() == list(Path().glob("hpcrl-doctor-*")) == []
    return {one["check"]: one["detail"] for one in findings}


def train_through_the_limit(run):
    """Returns the first job's line from scontrol."""
    run.write(DQN).command("submit", "--partition", "gpu")
    steps, job = unsaved(run), shell("scontrol", "--oneliner", "show", "job", run.status.job_ids[0])
    steps = max(steps, run.until(lambda status: status.state == "pending").env_steps)
    assert_continues(run, 1, steps)
    assert "after the wall limit" in run.log("job")
    run.command("stop")
    until(lambda: not queue(), 30)
    return job


@site("no-memory")
def test_a_site_that_forbids_memory_requests_requeues_and_submissions_from_jobs(run):
    assert "Do not ask for memory here." in refusal_of_submit(run)
    found = run_doctor('[sbatch]\nmem = "8G"\n')
    assert "Submit from a login node." in found["submit"]
    assert found["requeue"].startswith("refused: ")
    assert (load_profile().sbatch, load_profile().chain) == ({"mem": False}, 3)
    assert "Requeue=0" in train_through_the_limit(run)


@site("fixed-cores")
def test_a_site_that_fixes_the_cores_for_each_gpu_and_allows_one_node(run):
    assert "This queue gives 3.0 cores with each GPU" in refusal_of_submit(run)
    found = run_doctor("chain = 3 # found by hpcrl doctor\n[sbatch]\ncpus-per-gpu = 4\n")
    assert found["nodes"].startswith("a job has one")
    profile = load_profile()
    assert (profile.sbatch, profile.partitions, profile.cluster.mpi) == ({"cpus-per-gpu": 3}, {}, "pmi2")
    assert not profile.chain
    assert "NumCPUs=3 " in train_through_the_limit(run)


@site("whole-nodes")
def test_a_site_that_allocates_whole_nodes_and_enforces_memory(run):
    hog = ["srun", "--mem=100M", sys.executable, "-c", "import time; x = b'x' * 2**28; time.sleep(60)"]
    killed = subprocess.run(hog, capture_output=True, text=True, timeout=120)
    assert (killed.returncode > 0, "Exceeded job memory limit" in killed.stderr) == (True, True)
    until(lambda: not queue())
    run_doctor()
    profile = load_profile()
    assert (profile.sbatch, profile.partitions["gpu"].usable_cpus) == ({}, 6)
    assert profile.partitions["gpu"].whole_nodes
    assert "NumCPUs=8 " in train_through_the_limit(run)
    assert "memory limit" not in run.log("job") + run.log("learner-0")
