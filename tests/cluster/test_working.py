"""The doctor, job scripts, terminals on nodes, and sweeps."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness import DQN, HPCRL, PPO, ROOT, Terminal, hpcrl, toy, until
from hpcrl.platforms.run_status import read_statuses
from hpcrl.platforms.site_profile import load_profile
from hpcrl.store.rundir import RunDir
from slurm import OPEN_MPI, TESTBED, occupy, queue, shell


def findings(done):
    return {one["check"]: one for one in json.loads(done.stdout)["findings"]}


def test_the_doctor_finds_pmi2_for_mpich_and_the_gpus_that_torch_cannot_use(tmp_path):
    found = findings(hpcrl("doctor", "-p", "gpu", "--save", "--json", expect=1))
    assert found["MPI launch"]["detail"] == "pmi2 gives one world with MPICH"
    assert [found[name]["verdict"] for name in ("allreduce", "ports", "shared folder", "GPUs")] == [
        "ok",
        "ok",
        "ok",
        "failed",
    ]
    assert "Install a torch" in found["GPUs"]["fix"]
    assert (load_profile().partition, load_profile().cluster.mpi) == ("gpu", "pmi2")
    assert queue() == list(tmp_path.glob("hpcrl-doctor-*")) == []


def test_the_doctor_finds_pmix_for_open_mpi_though_the_profile_is_wrong():
    setup = [f"export {name}={value}" for name, value in OPEN_MPI.items()]
    Path("hpcrl.toml").write_text(f'setup = {setup}\n[cluster]\nmpi = "pmi2"\ninterface = "ib0"\n')
    detail = findings(hpcrl("doctor", "-p", "cpu", "--save", "--json"))["MPI launch"]["detail"]
    assert detail.startswith("pmix gives one world with Open MPI\npmi2: ")
    assert (load_profile().cluster.mpi, load_profile().cluster.interface) == ("pmix", None)


def test_the_doctor_finds_closed_ports_and_a_folder_that_is_not_shared():
    Path("hpcrl.toml").write_text("[cluster]\nport_range = [6818, 6818]\n")  # which slurmd has taken
    assert findings(hpcrl("doctor", "-p", "cpu", "--json", expect=1))["ports"]["verdict"] == "failed"
    found = findings(
        hpcrl("doctor", "-p", "cpu", "--json", expect=1, cwd="/dev/shm")
    )  # each node has its own
    assert found["shared folder"]["verdict"] == "failed"


def sbatch(name, *arguments, flags=()):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # as if the environment were activated
    return shell(
        "sbatch", "--parsable", *flags, ROOT / "sbatch" / name, *arguments, env=os.environ | {"PATH": path}
    )


SCRIPTS = {"one_node.sbatch": (1, 1), "several_nodes.sbatch": (4, 1), "elastic_collectors.sbatch": (1, 2)}


def test_every_script_has_a_test():
    assert {path.name for path in ROOT.glob("sbatch/*.sbatch")} == {*SCRIPTS, "seeds.sbatch"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_and_is_requeued_with_its_frozen_config(run, name):
    run.write(DQN, env=toy("Slow"), learner=dict(device="cpu"))
    job = sbatch(name, run.config_file, "--run-dir", run.path, "--set", "collector.count=1")
    until(run.dir.exists)
    steps = run.progressed().checkpoint_env_steps
    status = run.until(lambda status: len(status.job_ids) == SCRIPTS[name][1])
    assert len(status.weights_digests) == SCRIPTS[name][0]
    run.config_file.write_text("raise RuntimeError('edited')")
    shell("scancel", "--batch", "--signal=USR2", job)
    assert run.until(lambda status: status.restarts == 1).checkpoint_env_steps >= steps
    assert run.progressed().job_ids[0] == job
    run.command("stop")
    assert queue() == []
    assert "#SBATCH --partition=gpu" in run.command("resume", "--dry-run").stdout


def test_the_seeds_script_makes_a_sweep(run):
    run.write(PPO, stop=dict(updates=4), learner=dict(device="cpu"))
    sbatch("seeds.sbatch", run.config_file, run.path, flags=["--array=0-1"])
    until(lambda: not queue())
    statuses = json.loads(run.command("status", "--json").stdout)
    assert [one["state"] for one in statuses] == ["completed"] * 2
    assert statuses[0]["weights_digests"] != statuses[1]["weights_digests"]


@pytest.mark.parametrize("in_salloc", [False, True])
def test_debug_stops_at_a_breakpoint_on_a_compute_node(run, in_salloc):
    run.write(PPO, env=toy("Faulty", fault="breakpoint"), collector=dict(envs=1), learner=dict(device="cpu"))
    command, where = [*HPCRL, "debug", run.config_file], ["--partition=gpu", "--nodelist=gpu2"]
    terminal = Terminal("salloc", *where, *command) if in_salloc else Terminal(*command, *where)
    terminal.expect("(Pdb) ")
    terminal.type("p os.uname().nodename.upper(), self.steps\n")
    terminal.expect("('GPU2', 10)")
    terminal.type("q\n")
    assert terminal.wait() == 0
    until(lambda: not queue())


def test_a_live_run_gives_a_shell_its_stacks_and_a_place_to_a_collector_from_another_node(run):
    run.write(DQN, env=toy("Slow"), learner=dict(nodes=2, gpus_per_rank=0)).command("submit", "-p", "gpu")
    run.progressed()
    terminal = Terminal(*HPCRL, "debug", run.path, "--role", "learner-1")
    terminal.type("echo on-$(hostname); exit\n")
    terminal.expect("on-gpu2")
    assert terminal.wait() == 0
    assert "== learner-1 on gpu2" in run.command("debug", "--stacks").stdout

    guest = Terminal(TESTBED, "exec", "cpu1", *HPCRL, "role", "collector-1", run.path)
    assert run.role("collector-1").host == "cpu1"
    run.command("stop")
    assert guest.wait() == 0
    status = run.status
    assert status.hosts == ["cpu1", "gpu1", "gpu2"]
    assert status.cpu_hours > 0 == status.gpu_hours


def test_run_in_an_interactive_step_saves_before_its_time_is_up(run):
    run.write(DQN, env=toy("Slow"), checkpoint=dict(every_seconds=3600))
    terminal = Terminal("srun", "--time=1", "--pty", *HPCRL, "run", run.config_file, "--run-dir", run.path)
    assert terminal.wait() == 0
    status = run.status
    assert (status.state, status.checkpoint_env_steps) == ("stopped", status.env_steps)
    assert re.fullmatch(r"allocation \d+ ended: the wall limit", status.reason)
    assert "Give --partition" in run.command("resume", expect=2).stderr


def test_a_sweep_in_one_allocation_goes_on_after_a_requeue(run):
    run.write(DQN, env=toy("Slow"), stop=dict(seconds=1e4))
    command = shlex.join(map(str, [*HPCRL, "run", run.config_file, "--run-dir", run.path, "--seeds", "0-1"]))
    job = shell(
        "sbatch", "--parsable", "-pcpu", "-c4", "--requeue", input=f"#!/bin/sh\nexec {command} --no-check"
    ).strip()

    def statuses():
        return read_statuses(RunDir.within(run.path))

    until(lambda: len(found := statuses()) == 2 and found[0].checkpoint_env_steps)
    assert [(one.state, one.job_ids) for one in statuses()] == [("running", [job]), ("pending", [job])]
    assert "its turn" in statuses()[1].reason
    shell("scontrol", "requeue", job)
    until(
        lambda: (
            subprocess.run(
                ["scontrol", "update", f"jobid={job}", "starttime=now"], capture_output=True
            ).returncode
            == 0
        )
    )
    until(lambda: statuses()[0].restarts)
    hpcrl("stop", run.path / "seed=0")
    until(lambda: statuses()[1].env_steps)
    run.command("stop")
    until(lambda: not queue())
    assert [one.state for one in statuses()] == ["stopped", "stopped"]


def test_a_sweep_is_checked_whole_before_anything_is_queued(run):
    for sweep, message in (
        ("algo.discount=0.9,2", "discount=2,seed=0"),
        ("env.id=CartPole-v1,Pendulum-v1", "DQN needs Discrete actions"),
    ):
        assert (
            message in run.write(DQN).command("submit", "--seeds", "0-1", "--sweep", sweep, expect=2).stderr
        )
    run.command("submit", "--seeds", "0-1", "--constraint", "nothing", expect=2)
    assert not run.path.exists()
    assert queue() == []


def test_a_sweep_keeps_its_cap_survives_preemption_and_starts_only_what_is_missing(run):
    run.write(DQN, env=toy("Slow"), eval=dict(every_steps=1000, episodes=1, max_episode_steps=10))
    assert "Submitted 3 of 3" in run.command("submit", "--seeds", "0-2", "--parallel", 2).stdout
    runs = RunDir.within(run.path)

    def statuses():
        return read_statuses(runs)

    until(lambda: [bool(one.checkpoint_env_steps) for one in statuses()] == [True, True, False])
    assert statuses()[2].reason == "JobArrayTaskLimit"
    assert "Every run is live" in run.command("submit", "--seeds", "0-2").stdout
    urgent = occupy("cpu1", "cpu2")
    until(lambda: f"{urgent} RUNNING wrap" in queue())
    shell("scancel", urgent)
    until(lambda: any(one.restarts for one in statuses()))

    run.command("stop")
    assert [one.state for one in statuses()] == ["stopped"] * 3
    assert queue() == []
    run.command("wait", expect=1)
    run.command("resume", "--set", "stop.env_steps=1000", "--parallel", 3)
    run.command("wait")
    assert (
        "Submitted 1 of 4" in run.command("submit", "--seeds", "0-3", "--set", "stop.env_steps=1000").stdout
    )
    run.command("wait")
    run.command("plot", "-o", "figure.svg")
    assert "(4 seeds)" in Path("figure.svg").read_text()


def test_the_manuals_own_algorithm_learns_on_two_nodes(run):
    settings = [
        "--set",
        "learner.nodes=2",
        "--set",
        "learner.ranks_per_node=1",
        "--set",
        "stop.eval_return=150",
    ]
    hpcrl("submit", ROOT / "examples/cartpole_a2c.py", "--run-dir", run.path, "--partition", "cpu", *settings)
    assert "reached stop.eval_return" in run.command("wait").stdout
    first, second = run.status.weights_digests
    assert (first, run.status.hosts) == (second, ["cpu1", "cpu2"])


def test_football_is_imitated_through_submit(run):
    settings = ["--set=stop.eval_return=none", "--set=eval.every_steps=none", "--partition=cpu"]
    hpcrl("submit", ROOT / "configs/football_imitation.py", "--run-dir", run.path, *settings)
    run.until(
        lambda status: status.updates and any(row.get("accuracy", 0) > 0.5 for row in run.rows("train"))
    )
    run.command("stop")
    assert run.status.state == "stopped"
