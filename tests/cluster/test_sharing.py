"""Searches and packed sweeps, whose runs share Slurm jobs."""

import contextlib
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

import hpcrl as library
from harness import HPCRL, PPO, hpcrl, in_process, toy, until
from hpcrl.client import request
from hpcrl.config.loading import load
from slurm import occupy, queue, shell

REWARD = "env.kwargs.reward"
ENDLESS_WAIT = dict(hang_seconds=600)  # the env waits for its gate


def processes(run):
    found = psutil.process_iter(["cmdline"])
    return [one for one in found if str(run.path) in " ".join(one.info["cmdline"] or [])]


def training(run):
    """The runs that wait at the gate, with a checkpoint."""
    statuses = library.status(run.path)
    return [one for one in statuses if one.state == "running" and (one.checkpoint_env_steps or 0) > 128]


@pytest.mark.timeout(600)
def test_a_search_completes_through_a_preemption_a_cancelled_trial_and_a_kill_of_all_jobs(run, tmp_path):
    gate = tmp_path / "gate"
    tune = dict(
        space={REWARD: dict(low=1, high=100)}, trials=12, parallel=2, scheduler="asha", every_steps=1280
    )
    run.write(
        PPO, env=toy("Paid", gate=str(gate)), stop=dict(env_steps=2560), coordinator=ENDLESS_WAIT, tune=tune
    )
    command = [sys.executable, "-X", "importtime", *HPCRL[1:], "tune", run.config_file, "--run-dir", run.path]
    done = subprocess.run([*command, "-p", "cpu"], capture_output=True, text=True)
    assert "Submitted 2 run(s)" in done.stdout, done.stderr
    assert not {"torch", "mpi4py"} & set(done.stderr.split())
    until(lambda: len(training(run)) == 2)
    assert {"SLURM_JOB_ID" in one.environ() for one in processes(run)} == {True}  # none on the login node

    urgent = occupy("cpu1", "cpu2")
    until(lambda: f"{urgent} RUNNING wrap" in queue())
    shell("scancel", urgent)
    until(lambda: any(one.restarts for one in library.status(run.path)) and len(training(run)) == 2)

    cancelled, other = training(run)
    shell("scancel", cancelled.job_ids[0])
    until(lambda: library.status(cancelled.run_dir).state == "stopped")
    # The spare has taken its place, and queued the next spare.
    until(lambda: {one.job_ids[0] for one in training(run)} - {cancelled.job_ids[0], other.job_ids[0]})
    until(lambda: Counter(line.split()[1] for line in queue()) == {"RUNNING": 2, "PENDING": 1})

    shell("scancel", "--user=root", "--state=PENDING")
    for process in processes(run):  # with no time to save
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert "The search is stopped" in run.command("wait", expect=1).stdout
    before = {one.run_dir: one.trial.values for one in library.status(run.path)}
    gate.touch()
    run.command("resume")
    assert "The search is completed" in run.command("wait").stdout

    statuses = library.status(run.path)
    assert [(one.trial.number, one.state) for one in statuses] == [
        (number, "completed") for number in range(12)
    ]
    assert before.items() <= {one.run_dir: one.trial.values for one in statuses}.items() and len(before) < 12
    assert all(one.trial.score == 4 * one.trial.values[REWARD] for one in statuses)
    assert 0 < sum("pruned" in one.reason for one in statuses) < 12
    assert load(run.path / "best.py").env.kwargs["reward"] == max(
        one.trial.values[REWARD] for one in statuses
    )
    assert queue() == processes(run) == []


def test_four_packed_runs_share_a_gpu_outlive_the_wall_limit_and_end_alone(run, tmp_path):
    gate = tmp_path / "gate"
    run.write(PPO, env=toy("Paid", gate=str(gate)), stop=dict(env_steps=2560), coordinator=ENDLESS_WAIT)
    flags = ["-p", "gpu", "--time", "1m", "--runs-per-job", 4, "--no-check"]
    flags += ["--set=learner.gpus_per_rank=1", "--set=learner.device=cpu"]  # the testbed's GPUs are not real
    run.command("submit", "--sweep", f"{REWARD}=1,2,3,4", *flags)
    assert shell("squeue", "--noheader", "--format=%C %b") == "8 gres:gpu:1"
    until(lambda: len(training(run)) == 4)
    (job,) = {one.job_ids[0] for one in library.status(run.path)}

    (tmp_path / "gate2").touch()
    assert "the simulator fell over" in until(
        lambda: (one := library.status(run.path)[1]).state == "failed" and one.reason
    )
    restarts = max(one.restarts for one in library.status(run.path))
    until(lambda: [(one.restarts > restarts, one.job_ids) for one in training(run)] == [(True, [job])] * 3)
    assert "continues after the wall limit" in (run.path / "job.log").read_text()
    hpcrl("stop", training(run)[0].run_dir)

    gate.touch()
    run.command("wait", expect=1)
    statuses = library.status(run.path)
    assert [one.state for one in statuses] == ["stopped", "failed", "completed", "completed"]
    assert json.loads(Path(statuses[0].run_dir, "plan.json").read_text())["gpu_share"] == 0.25
    assert queue() == []
    assert "2 run(s), 2 at a time, up to 2 in a job" in run.command("resume", "--dry-run").stdout


def test_a_stopped_search_leaves_no_job_and_one_that_cannot_be_requeued_gets_a_successor(run, tmp_path):
    tune = dict(space={REWARD: [1, 2]}, trials=2, parallel=1)
    run.write(PPO, env=toy("Paid", gate=str(tmp_path / "gate")), stop=dict(env_steps=2560), tune=tune)
    run.command("tune", "--sbatch", "no-requeue", "--no-check")
    (first,) = until(lambda: training(run))
    shell("scancel", "--batch", "--signal=USR2", first.job_ids[0])
    until(lambda: [one for one in training(run) if one.restarts and one.job_ids != first.job_ids])
    until(lambda: sorted(line.split()[1] for line in queue()) == ["PENDING", "RUNNING"])
    run.command("stop")
    assert ([one.state for one in library.status(run.path)], queue()) == (["stopped"], [])


def test_a_search_that_slurm_refuses_leaves_nothing(run):
    run.write(PPO, stop=dict(updates=1), tune=dict(space={"algo.epochs": [1, 2]}))
    assert "Invalid feature" in run.command("tune", "--constraint", "nothing", "--no-check", expect=2).stderr
    assert (run.path.exists(), queue()) == (False, [])


def test_a_sweep_asks_slurm_and_freezes_the_code_as_often_for_many_runs_as_for_two(run, monkeypatch):
    calls = []

    def counted(function, name):
        return lambda *arguments, **keywords: (
            calls.append(name(arguments)) or function(*arguments, **keywords)
        )

    monkeypatch.setattr(subprocess, "run", counted(subprocess.run, lambda arguments: arguments[0][0]))
    monkeypatch.setattr(request, "freeze", counted(request.freeze, lambda _: "freeze"))
    counts = []
    for seeds in "0-1", "0-19":
        calls.clear()
        flags = ["--seeds", seeds, "-p", "cpu", "--sbatch", "hold", "--no-check"]
        in_process("submit", run.write(PPO).config_file, "--run-dir", seeds, *flags)
        counts.append(Counter(calls))
    assert counts[0] == counts[1]
    assert (counts[1]["sinfo"], counts[1]["freeze"]) == (1, 1)
