"""What a single run can do on Slurm, a run in a sweep or a search can do."""

import shlex
import subprocess

import pytest

import hpcrl as library
from harness import HPCRL, PPO, toy, until
from slurm import kill, queue, shell

REWARD = "env.kwargs.reward"
STARTS = {
    "run": ["submit"],
    "sweep": ["submit", f"--sweep={REWARD}=1,2", "--runs-per-job=2"],
    "search": ["tune"],
}


def write(run, gate, **sections):
    """Each run saves a checkpoint, and then waits until the gate exists."""
    tune = dict(space={REWARD: [1, 2]}, trials=2, parallel=1, sampler="random")
    env, waiting = toy("Paid", reward=1, gate=str(gate)), dict(hang_seconds=600)
    run.write(PPO, env=env, stop=dict(env_steps=1280), coordinator=waiting, tune=tune, **sections)


def statuses(run):
    found = library.status(run.path)
    found = found if isinstance(found, list) else [found]
    assert not [status.reason for status in found if status.state in ("failed", "stopped")]
    return found


def at_gate(run, count):
    """The statuses, once so many runs have trained, and have all their roles."""
    found = [status for status in statuses(run) if status.state == "running" and status.updates]
    is_whole = all({"learner", "collector"} <= {role.kind for role in status.roles} for status in found)
    return found if len(found) == count and is_whole else []


def assert_all_complete(run, kind):
    run.command("wait")
    assert [(status.state, status.env_steps) for status in statuses(run)] == [("completed", 1280)] * (
        1 if kind == "run" else 2
    )
    until(lambda: not queue())


@pytest.mark.parametrize("kind", STARTS)
def test_several_nodes_elastic_collectors_leaving_a_bad_node_and_a_watchdog(run, tmp_path, kind):
    model = dict(factory="toy_models:OnABadNode", kwargs=dict(node="cpu1"))
    write(run, tmp_path / "gate", model=model, learner=dict(nodes=2, device="cpu", gpus_per_rank=0))
    run.command(
        *STARTS[kind], "-p", "all", "--sbatch=exclude=gpu2", "--collector-partition=gpu", "--no-check"
    )
    first, count = statuses(run)[0].job_ids[0], 2 if kind == "sweep" else 1

    found = until(lambda: at_gate(run, count), 200)
    (job,) = {status.job_ids[0] for status in found}
    assert job != first and "ExcNodeList=cpu1,gpu2" in shell("scontrol", "show", "job", job)
    for status in found:
        assert {role.host for role in status.roles if role.kind == "learner"} == {"cpu2", "gpu1"}
    assert sum("RUNNING hpcrl-collectors" in line for line in queue()) == count

    kill(found[0].roles[0])
    until(lambda: any("The coordinator was killed" in note.text for note in statuses(run)[0].incidents))
    (tmp_path / "gate").touch()
    assert_all_complete(run, kind)
    assert [status.job_ids[0] for status in statuses(run)] == [job] * len(statuses(run))


@pytest.mark.parametrize("kind", ["sweep", "search"])
def test_a_chain_takes_over_twice_and_its_unneeded_link_is_cancelled(run, tmp_path, kind):
    write(run, tmp_path / "gate")
    run.command(*STARTS[kind], "--chain=3", "--no-check")
    jobs = sorted((line.split()[0] for line in queue()), key=lambda job: int(job.partition("_")[0]))
    count = 2 if kind == "sweep" else 1
    assert len(jobs) == 4
    for job in jobs[:2]:
        until(lambda: [status.job_ids for status in at_gate(run, count)] == [[job]] * count)  # noqa: B023
        shell("scancel", "--batch", "--signal=USR2", job)
    (tmp_path / "gate").touch()
    assert_all_complete(run, kind)
    assert {status.job_ids[0] for status in statuses(run)} == {jobs[2]}
    assert "JobState=CANCELLED" in shell("scontrol", "show", "job", jobs[3].partition("_")[0])


@pytest.mark.parametrize("how", ["scancel", "hpcrl stop"])
def test_a_chain_does_not_bring_back_a_run_that_was_ended_in_the_queue(run, how):
    run.write(PPO).command("submit", "--chain=2", "--sbatch=hold", "--no-check")
    assert len(queue()) == 3
    shell("scancel", run.status.job_ids[0]) if how == "scancel" else run.command("stop")
    until(lambda: not queue())
    assert (run.status.state, run.status.env_steps) == ("stopped", 0)


def held_after_a_requeue(run, *arguments):
    """Starts the command by `exec` in a script of the user's own, and returns its job."""
    command = shlex.join(map(str, [*HPCRL, *arguments, "--no-check"]))
    job = shell("sbatch", "--parsable", "-pcpu", "-c4", "--requeue", f"--wrap=exec {command}").strip()
    until(lambda: [path for path in run.path.glob("*/run.json") if library.status(path.parent).job_ids])
    until(lambda: "running" in [status.state for status in library.status(run.path)])
    shell("scontrol", "requeuehold", job)
    until(lambda: [line.split()[:2] for line in queue()] == [[job, "PENDING"]])
    return job


@pytest.mark.parametrize("command", [["run", "--seeds=0-1"], ["tune"]], ids=["sweep", "search"])
def test_a_stop_cancels_the_users_own_requeued_job_with_its_last_run(run, tmp_path, command):
    write(run, tmp_path / "gate")
    held_after_a_requeue(run, *command, run.config_file, "--run-dir", run.path)
    library.stop(statuses(run)[0].run_dir)
    assert len(queue()) == 1  # for the other seed, or the next trial
    run.command("stop")
    until(lambda: not queue(), 10)


def test_a_sweep_that_the_users_own_script_resumes_goes_on_after_a_requeue(run, tmp_path):
    write(run, tmp_path / "gate")
    run.command("submit", "--seeds=0", "--sbatch=hold", "--no-check")
    run.command("stop")
    job = held_after_a_requeue(run, "resume", run.path, "--local")
    (tmp_path / "gate").touch()
    shell("scontrol", "release", job)
    subprocess.run(["scontrol", "update", f"jobid={job}", "starttime=now"], check=False)
    run.command("wait")
    assert [(one.state, one.env_steps, one.job_ids) for one in statuses(run)] == [("completed", 1280, [job])]
