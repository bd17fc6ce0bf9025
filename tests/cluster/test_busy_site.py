"""On a Slurm with accounting, limits and a job_submit plugin, whose controller may fall silent."""

import os
import shlex
import subprocess
import time

import pytest

import harness
from harness import HPCRL, toy, until
from slurm import TESTBED, assert_continues, kill, queue, shell, unsaved

TO_GPU = """
function slurm_job_submit(job) job.partition = job.partition or "gpu"; return slurm.SUCCESS end
function slurm_job_modify() return slurm.SUCCESS end
"""
# With the testbed's own SlurmdTimeout, a controller that wakes up would take every node for dead.
CONF = "AccountingStorageEnforce=limits\nSlurmdTimeout=300"
pytestmark = pytest.mark.slurm(conf=CONF, job_submit=TO_GPU, flags=("--accounting",))

DQN = harness.DQN | dict(env=toy("Slow"), checkpoint=dict(every_seconds=3600))


def incidents(run):
    return " ".join(one.text for one in run.status.incidents)


def test_a_controller_that_is_silent_for_70_s_from_before_the_wall_limits_warning(run):
    run.write(DQN).command("submit", "-p", "cpu", "--time", "1m")
    steps = unsaved(run)
    shell(TESTBED, "pause")
    wakes_at = time.monotonic() + 70
    until(lambda: "Slurm did not answer" in str(run.dir.record().incidents))
    assert run.status.state == "pending"
    until(lambda: time.monotonic() > wakes_at)
    shell(TESTBED, "unpause")
    assert_continues(run, 1, steps)
    assert len(queue()) == 1


def test_submit_waits_for_a_silent_controller_and_follows_the_sites_routing(run):
    shell(TESTBED, "pause")
    command = [*HPCRL, "submit", run.write(DQN).config_file, "--run-dir", run.path, "--sbatch", "hold"]
    command.append("--no-check")  # which would find that torch cannot use the GPU
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as submit:
        assert "Slurm does not answer" in submit.stderr.readline()
        shell(TESTBED, "unpause")
        assert submit.wait() == 0
    assert shell("squeue", "--noheader", "--format=%P %b") == "gpu gres:gpu:1"


def test_exported_variables_count_unless_a_flag_says_otherwise(run):
    shell("sacctmgr", "--immediate", "add", "account", "lab")
    shell("sacctmgr", "--immediate", "add", "user", "root", "account=lab")
    variables = dict(SBATCH_PARTITION="cpu", SBATCH_ACCOUNT="lab", SBATCH_TIMELIMIT="30")
    run.write(DQN).command("submit", "--time", "5m", "--sbatch", "hold", env=os.environ | variables)
    assert shell("squeue", "--noheader", "--format=%P %a %l") == "cpu lab 5:00"


def limit_jobs(count):
    shell("sacctmgr", "--immediate", "modify", "user", "root", "set", f"MaxSubmitJobs={count}")


def test_a_run_trains_with_the_collectors_that_a_job_limit_admits(run, request):
    limit_jobs(1)
    request.addfinalizer(lambda: limit_jobs(-1))
    run.write(DQN, collector=dict(count=3), coordinator=dict(max_fruitless_starts=2))
    run.command("submit", "-p", "cpu", "--collector-partition", "cpu")
    run.until(lambda status: "limit on queued jobs is reached" in status.reason)
    limit_jobs(2)
    unsaved(run)
    assert len(queue()) == 2
    assert "The collectors' array was not accepted" in incidents(run)
    limit_jobs(4)
    until(lambda: len(queue()) == 4)
    assert run.status.restarts == 0


def test_a_sweep_past_the_job_limit_trains_in_turn_in_the_jobs_that_fit(run, request):
    limit_jobs(2)
    request.addfinalizer(lambda: limit_jobs(-1))
    run.write(harness.PPO, stop=dict(updates=4)).command(
        "submit", "-p", "cpu", "--seeds", "0-2", "--no-check"
    )
    assert len(queue()) == 2
    assert run.command("wait").stdout.count("completed at") == 3
    assert queue() == []


def test_a_run_in_someone_elses_batch_job_leaves_that_job_alone(run):
    """As under Jupyter, which Open OnDemand starts in a batch job."""
    command = shlex.join(map(str, [*HPCRL, "run", run.write(DQN).config_file, "--run-dir", run.path]))
    script = f"#!/bin/bash\nbash -c {shlex.quote(command + '; :')}\nsleep 600\n"
    job = shell("sbatch", "--parsable", "-pcpu", "-c4", "--requeue", "-Jjupyter", input=script)
    until(run.dir.exists)
    steps = unsaved(run)
    kill(run.role("coordinator"), "USR2")  # as before the wall limit
    assert run.until(lambda status: status.state == "stopped").checkpoint_env_steps >= steps
    run.command("stop")
    assert queue() == [f"{job} RUNNING jupyter"]
    assert "Restarts=0" in shell("scontrol", "show", "job", job)


def test_a_node_whose_gpu_fails_twice_is_excluded_and_collectors_share_a_step(run):
    model = dict(factory="toy_models:OnABadNode", kwargs=dict(node="gpu1"))
    run.write(DQN, model=model, collector=dict(count=3), learner=dict(device="cpu"))
    run.command("submit", "--no-check")
    (first,) = run.status.job_ids
    run.until(lambda status: status.job_ids != [first] and status.state == "running" and status.updates > 1)
    assert "ExcNodeList=gpu1" in shell("scontrol", "show", "job", run.status.job_ids[0])
    assert "learner-0 had a GPU fault on gpu1: RuntimeError: CUDA error" in incidents(run)
    collector = run.role("collector-2")
    assert len(shell("squeue", "--steps", "--noheader").splitlines()) == 3  # batch, learners, collectors
    shell(TESTBED, "pause")
    kill(collector)  # its replacement needs no new step, and so no answer from Slurm
    until(
        lambda: any(one.name == collector.name and one.pid != collector.pid for one in run.dir.record().roles)
    )
