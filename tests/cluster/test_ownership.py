"""Commands cancel only the jobs of the very directory that they are given."""

import json
import shlex
import subprocess
from pathlib import Path

import hpcrl as library
from harness import HPCRL, PPO, hpcrl, until
from hpcrl.store.rundir import RunDir
from slurm import queue, shell

HELD = "--partition", "cpu", "--no-check", "--sbatch", "hold"


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_a_copy_is_stopped_and_resumed_while_the_original_goes_on(run):
    run.write(PPO).command("submit", "--partition", "cpu", "--collector-partition", "cpu", "--no-check")
    run.progressed()
    jobs = queue()
    for name in "copy", "older":
        subprocess.run(["cp", "-a", run.path, name], check=False)  # old checkpoints may vanish meanwhile
    edit(Path("older/run.json"), lambda data: data["launch"].pop("folder"))  # as an earlier release wrote it

    assert library.stop("copy").state == "stopped"
    hpcrl("resume", "copy", "--no-check", "--sbatch", "hold")
    assert library.stop("copy").state == "stopped"
    edit(Path("older/status.json"), lambda data: data.update(state="pending", roles=[]))
    assert library.stop("older").state == "stopped"
    assert (queue(), run.progressed().restarts) == (jobs, 0)
    run.command("stop")
    assert queue() == []


def test_a_job_id_that_has_gone_to_another_job_is_not_cancelled(run):
    run.write(PPO).command("submit", *HELD)
    own = run.status.job_ids
    stranger = shell("sbatch", "--parsable", "--hold", "--job-name=config", "--wrap=true")
    hpcrl("submit", run.config_file, "--run-dir", "other", *HELD)
    jobs = queue()
    for job_ids in [stranger], RunDir(Path("other")).record().job_ids:
        edit(run.path / "status.json", lambda data, ids=job_ids: data.update(state="pending", job_ids=ids))
        assert library.stop(run.path).state == "stopped"
    assert queue() == jobs

    edit(run.path / "run.json", lambda data: data["launch"].pop("folder"))  # as an earlier release wrote it
    edit(run.path / "status.json", lambda data: data.update(state="pending", job_ids=own))
    library.stop(run.path)
    assert queue() == [job for job in jobs if job.split()[0] not in own]


def test_a_queued_sweep_is_cancelled_by_its_own_folder_alone(run):
    for flags in ["--runs-per-job", "1"], ["--runs-per-job", "2"]:
        run.write(PPO).command("submit", "--seeds", "0-1", *HELD, *flags)
        jobs = queue()
        shell("cp", "-a", run.path, f"copy-{flags[1]}")
        hpcrl("stop", f"copy-{flags[1]}")
        for path in Path(f"copy-{flags[1]}").glob("*/run.json"):  # as an earlier release wrote them
            edit(path, lambda data: data["launch"].pop("folder"))
        hpcrl("stop", f"copy-{flags[1]}")
        assert queue() == jobs != []
        run.command("stop")
        assert queue() == []


def test_a_queued_search_is_cancelled_by_its_own_folder_alone(run):
    tune = dict(space={"algo.epochs": [1, 2]}, trials=2, parallel=1, metric="train/return")
    run.write(PPO, tune=tune, stop=dict(updates=2)).command("tune", *HELD)
    jobs = queue()
    shell("cp", "-a", run.path, "copy")
    library.stop("copy")
    for path in Path("copy").glob("*/run.json"):  # as an earlier release wrote them
        edit(path, lambda data: data["launch"].pop("folder"))
    library.stop("copy")
    assert queue() == jobs != []
    run.command("stop")
    assert queue() == []


def test_a_requeued_job_of_the_users_own_script_is_cancelled(run):
    command = shlex.join(map(str, [*HPCRL, "run", run.write(PPO).config_file, "--run-dir", run.path]))
    flags = "--parsable", "--partition=cpu", "--cpus-per-task=4", "--requeue", "--job-name=my | job"
    job = shell("sbatch", *flags, f"--wrap=exec {command} --no-check")
    until(run.dir.exists)
    run.progressed()
    shell("scontrol", "requeuehold", job)
    until(lambda: queue() == [f"{job} PENDING my | job"])
    run.command("stop")
    assert queue() == []
