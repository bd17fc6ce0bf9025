"""A partition of whole nodes, with a default MPI plugin, billing weights and options for steps."""

import re
from pathlib import Path

import pytest

from harness import PPO
from slurm import TESTBED, shell

CONF = """
MpiDefault=pmi2
PartitionName=whole Nodes=gpu[1-2] OverSubscribe=EXCLUSIVE TRESBillingWeights="CPU=2.0,Mem=1G"
PartitionName=thin Nodes=cpu[1-2] MaxMemPerCPU=500 DefMemPerCPU=500 TRESBillingWeights="CPU=3.0"
"""
pytestmark = pytest.mark.slurm(conf=CONF)


def variables(role):
    entries = shell(TESTBED, "exec", role.host, "cat", f"/proc/{role.pid}/environ").split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def test_every_step_gets_the_profiles_options_and_the_ranks_get_gpus_that_no_one_asked_for(run):
    Path("hpcrl.toml").write_text(
        '[cluster]\nmpi = "site"\n[sbatch]\nmem = false\n[srun]\nexport = "ALL,FROM_PROFILE=yes"\n'
    )
    run.write(PPO, learner=dict(ranks_per_node=2, device="cpu"), eval=dict(every_steps=10**9))
    run.command("submit", "--no-check", "--partition=whole", "--collector-partition=thin")
    run.progressed()  # so both ranks are in one world
    seen = [variables(run.role(name)) for name in ("learner-1", "evaluator", "collector-0")]
    assert [one.get("FROM_PROFILE") for one in seen] == ["yes"] * 3
    assert [one.get("CUDA_VISIBLE_DEVICES") for one in seen] == ["0,1", None, None]
    assert seen[2]["SLURM_CPUS_ON_NODE"] == "4"  # which bring the 2,000 MB of a collector's job


@pytest.mark.parametrize(("partition", "cores"), [("whole", 8), ("thin", 7)])
def test_a_dry_run_gives_the_bill_that_slurm_then_makes(run, partition, cores):
    run.write(PPO, learner=dict(device="cpu"))
    text = run.command("submit", "--no-check", "--dry-run", "--partition", partition).stdout
    directives = [line for line in text.splitlines() if re.match(r"#SBATCH --(?!output|chdir)", line)]
    script = "\n".join(["#!/bin/sh", *directives, "scontrol show job $SLURM_JOB_ID"])
    shell("sbatch", "--wait", "--output=job.txt", input=script)
    found = re.search(r"TRES=cpu=(\d+),.*billing=(\d+)", Path("job.txt").read_text())
    assert int(found[1]) == cores
    assert f"{cores} cores and" in text.partition("at a time")[2]
    assert int(float(re.search(r"([\d.]+) billing hours", text)[1])) == int(found[2])
