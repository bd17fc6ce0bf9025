"""The one kind of job, on this machine: its watchdog, its slots, and a platform from another package."""

import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import hpcrl as library
from harness import HPCRL, PPO, ROOT, hpcrl, toy, until
from hpcrl import InputError, RunError
from hpcrl.checks.preflight import class_answer
from hpcrl.client import control, foreground, starting
from hpcrl.client.where import Where
from hpcrl.config.class_answers import with_answer
from hpcrl.config.fields import merged
from hpcrl.config.loading import load
from hpcrl.placement import Node, Share, transform
from hpcrl.placement.sharing import transform_in_slot
from hpcrl.platforms import memory
from hpcrl.platforms.local.capacity import runs_that_fit
from hpcrl.store.identity import Launch, Packing, Sizes, SlurmOptions
from hpcrl.store.rundir import RunDir

REWARD = "env.kwargs.reward"
PLAIN = dict(env=dict(id="CartPole-v1"), algo=dict(name="ppo"), collector=dict(count=1))
REPLAY = dict(algo=dict(name="dqn"))
SHORT = PPO | dict(env=toy("Paid"), stop=dict(env_steps=128), eval=dict(every_steps=128, episodes=1))


def statuses(path):
    found = library.status(path) if any(Path(path).glob("**/run.json")) else []
    return found if isinstance(found, list) else [found]


def saved(path):
    return [status for status in statuses(path) if status.state == "running" and status.checkpoint_env_steps]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "count"),
    [(["run"], 1), (["run", f"--sweep={REWARD}=1,2", "--parallel=2"], 2), (["tune"], 2)],
    ids=["run", "sweep", "search"],
)
def test_a_watchdog_replaces_a_dead_coordinator_and_the_other_run_goes_on(run, tmp_path, command, count):
    tune = dict(space={REWARD: [1, 2]}, trials=2, parallel=2, sampler="random")
    env = toy("Paid", reward=1, gate=str(tmp_path / "gate"))
    run.write(PPO, env=env, stop=dict(env_steps=1280), coordinator=dict(hang_seconds=600), tune=tune)
    process = subprocess.Popen([*HPCRL, *command, run.config_file, "--run-dir", run.path, "--no-check"])
    try:
        until(lambda: len(saved(run.path)) == count)
        os.kill(saved(run.path)[0].roles[0].pid, signal.SIGKILL)
        assert statuses(run.path)[0].state in ("pending", "running")
        until(lambda: statuses(run.path)[0].incidents)
        (tmp_path / "gate").touch()
        assert process.wait(120) == 0
    finally:
        process.terminate()
    found = statuses(run.path)
    assert [(status.state, status.env_steps) for status in found] == [("completed", 1280)] * count
    assert [status.restarts for status in found] == [1, 0][:count]


@pytest.mark.slow
def test_a_hung_coordinator_is_replaced_and_the_run_saves_if_its_command_is_killed(run):
    run.write(PPO, coordinator=dict(hang_seconds=4)).start().progressed()
    os.kill((coordinator := run.role("coordinator")).pid, signal.SIGSTOP)
    run.replaced(coordinator)
    steps = run.progressed().env_steps
    run.process.kill()
    until(lambda: not run.processes())
    assert (run.status.state, run.status.restarts) == ("stopped", 1)
    assert run.status.checkpoint_env_steps == run.status.env_steps >= steps


@pytest.mark.slow
def test_another_package_adds_a_platform(run, tmp_path, monkeypatch):
    (metadata := tmp_path / "packages/background-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: background\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hpcrl.schedulers]\nbackground = toy_platform:Background\n")
    for folder in metadata.parent, ROOT / "tests":
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        monkeypatch.syspath_prepend(folder)
    run.write(PPO).command("submit", "--platform=background", "--no-check")
    (job,) = run.progressed().job_ids
    os.kill(int(job), signal.SIGUSR2)
    assert run.until(lambda status: status.restarts == 1 and status.state == "running").job_ids != [job]
    run.command("stop")
    assert (run.status.state, run.processes()) == ("stopped", [])
    assert run.command("resume", "--dry-run", "--no-check").stdout == "1 process(es)\n"
    refusal = hpcrl("submit", run.config_file, "--platform=pbs", expect=2).stderr
    assert "Choose one of: background, k8s, slurm" in refusal


def test_python_runs_a_sweep_and_finds_it_again():
    arguments = dict(run_dir="sweep", serial=True, check=False)
    found = library.run(SHORT, seeds=range(2), sweep={REWARD: np.array([1, 3])}, **arguments)
    assert [(Path(status.run_dir).name, status.eval_return) for status in found] == [
        ("reward=1,seed=0", 4),
        ("reward=1,seed=1", 4),
        ("reward=3,seed=0", 12),
        ("reward=3,seed=1", 12),
    ]
    assert library.run([SHORT], seeds=[1], sweep={REWARD: [3]}, **arguments) == found[3:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(seeds=3), "must be a list or a range"),
        (dict(seeds="0-2"), "must be a list or a range"),
        (dict(seeds=[]), "no value"),
        (dict(seeds=range(10**12)), "a sweep may have"),
        (dict(seeds=[0], sweep=dict(seed=[1])), "swept twice"),
        (dict(seeds=[0], parallel=0), "1 or more"),
    ],
)
def test_a_bad_sweep_from_python_is_refused_and_writes_nothing(arguments, message):
    with pytest.raises(InputError, match=message):
        library.run(SHORT, **arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("sections", "node", "replay_gib", "count"),
    [
        ({}, Node("a", 16), 0, 8),  # a rank and a collector each
        (dict(collector=dict(count=3)), Node("a", 16), 0, 4),
        (dict(collector=dict(count=30)), Node("a", 16), 0, 1),
        ({}, Node("a", 16, gpus=2), 0, 2),
        (dict(learner=dict(device="cpu")), Node("a", 16, gpus=2), 0, 8),
        (dict(coordinator=dict(port=41000)), Node("a", 16), 0, 1),
        (REPLAY, Node("a", 16), 20, 3),  # of 100 GiB
        (REPLAY, Node("a", 16), 0, 1),  # not measured
    ],
)
def test_as_many_runs_fit_as_have_cores_gpus_and_memory(monkeypatch, sections, node, replay_gib, count):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 << 30))
    config = load(merged(PLAIN, sections))
    assert runs_that_fit(config, transform(config, [node], "local"), Sizes(replay_gib << 30)) == count


@pytest.mark.parametrize(("gpus", "taken", "gpu_hours"), [(4, [0, 1, 2, 3], 1), (2, [0, 1, 0, 1], 0.5)])
def test_slots_divide_the_cores_and_the_bill_and_take_turns_over_the_gpus(gpus, taken, gpu_hours):
    plans = [transform_in_slot(load(PPO), [Node("a", 16, gpus)], "slurm", Share(i, 4)) for i in range(4)]
    assert [plan.slot("learner-0").gpu for plan in plans] == taken
    assert {plan.resources([]) for plan in plans} == {(4, gpu_hours)}


def test_a_users_algorithm_is_sized_as_the_class_that_it_extends():
    Path("mine.py").write_text("from hpcrl.algos.ppo import PPO\nclass Mine(PPO):\n    pass\n")
    options, needs = SlurmOptions(frame_bytes=1 << 20), []
    for name in "ppo", "mine:Mine":
        config = load(merged(PLAIN, dict(algo=dict(name=name))))
        if name != "ppo":
            config = with_answer(config, class_answer(config, None, None, "."))
        needs.append(memory.of_roles(transform(config, [Node("a", 4)], "slurm").roles, config, options).total)
    assert needs[0] == needs[1] > 3 * 2048  # three copies of a batch


def test_a_resumed_sweep_keeps_the_limit_that_its_user_gave():
    launch = Launch(cwd=".", packing=Packing(name="a", runs_at_once=1, limit=2))
    assert [Where(parallel=given).after([launch]).parallel for given in (None, 3)] == [2, 3]


def test_each_run_of_a_resumed_sweep_goes_on_in_its_own_way(monkeypatch):
    monkeypatch.setattr(foreground, "_serve", lambda *_, **__: None)
    for name, where in dict(a=Where(serial=True), b=Where(), c=Where(hosts=["localhost"])).items():
        starting.start([SHORT], where, run_dir=Path("sweep", name), overrides={}, check=False)

    def ways_after_resume(**arguments):
        library.stop("sweep")
        library.resume("sweep", check=False, **arguments)
        launches = [run.identity().launch for run in RunDir.within(Path("sweep"))]
        return [(launch.serial, launch.hosts) for launch in launches]

    assert ways_after_resume() == [(True, ()), (False, ()), (False, ("localhost",))]
    assert ways_after_resume(local=True) == [(False, ())] * 3


def test_a_stop_wins_against_a_job_that_claims_a_run_and_a_command_that_adds_one(monkeypatch):
    def write(name):
        starting.start([SHORT], Where(), run_dir=Path("sweep", name), overrides={}, check=False)

    def interfere(run, *_, **__):
        if not Path("sweep/b").exists():
            run.claim()
            write("b")

    monkeypatch.setattr(foreground, "_serve", lambda *_, **__: None)
    monkeypatch.setattr(control, "kill_leftovers", interfere)
    write("a")
    assert [status.reason for status in library.stop("sweep")] == ["stopped by hpcrl stop"] * 2


def test_a_sweep_whose_folder_is_moved_says_so():
    def move(runs):
        if Path("sweep").exists():
            Path("sweep").rename("moved")

    arguments = dict(kind="sweep", run_dir=Path("sweep"), axes=dict(seed=[0, 1]), overrides={}, check=False)
    with pytest.raises(RunError, match="moved or deleted"):
        starting.start([SHORT], Where(serial=True), observer=move, **arguments)
