"""Each exits with 2, names the cause and the fix, and changes nothing."""

import os
import subprocess
import sys

import pytest

import hpcrl as library
from harness import DQN, PPO, hpcrl, toy


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(run):
    run.write(DQN, stop=dict(updates=1))
    library.run(run.config_file, run_dir=run.path, serial=True, check=False)
    return run


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (dict(algo=dict(batchsize=1)), "Did you mean algo.batch_size?"),
        (dict(env=dict(id="CartPol-v1")), "Did you mean CartPole-v1?"),
        (dict(env=dict(id="Pendulum-v1")), 'Use algo.name="sac"'),
        (dict(env=toy("Counting", lenght=1)), "unexpected keyword argument 'lenght'"),
        (dict(algo=dict(replay_capacity=10**13)), "Lower algo.replay_capacity"),
    ],
)
def test_configs_that_cannot_train(run, sections, message):
    error = run.write(DQN, **sections).command("run", expect=2).stderr
    assert message in error
    assert f"hpcrl{os.sep}" not in error  # no traceback of its own
    assert not run.path.exists()


def test_several_ranks_without_an_mpi_library(run):
    run.write(PPO, learner=dict(ranks_per_node=2))
    done = run.command("run", expect=2, env=os.environ | {"MPI4PY_LIBMPI": "libnothing.so"})
    assert "pip install mpich" in done.stderr
    assert not run.path.exists()


def test_submitting_without_slurm(run):
    assert (
        "no sbatch on PATH"
        in run.write(PPO).command("submit", expect=2, env=os.environ | {"PATH": ""}).stderr
    )
    assert not run.path.exists()


def test_a_folder_with_someone_elses_files(run):
    (run.path / "epochs/1").mkdir(parents=True)
    (run.path / "config.json").write_text("mine")
    assert "already has config.json" in run.write(PPO).command("run", expect=2).stderr
    assert snapshot(run.path) == {run.path / "config.json": b"mine"}


def test_a_single_run_cannot_hide_a_sweep(finished):
    assert (
        "holds other runs"
        in hpcrl("run", finished.config_file, "--run-dir", finished.path.parent, expect=2).stderr
    )


def test_a_directory_that_holds_another_run_and_changes_that_a_run_cannot_take(finished):
    before = snapshot(finished.path)
    assert "holds another run (seed: 0 -> 1)" in finished.command("run", "--set", "seed=1", expect=2).stderr
    for setting in "model.hidden=[8]", "algo.n_step=1", "algo.name=ppo", "env.id=Acrobot-v1":
        assert "cannot change in mid-run" in finished.command("resume", "--set", setting, expect=2).stderr
    assert "nothing to scale" in finished.command("scale", "--collectors", 2, expect=2).stderr
    assert "It has: coordinator" in finished.command("logs", "nobody", expect=2).stderr
    assert snapshot(finished.path) == before


@pytest.mark.parametrize("name", ["run.json", "checkpoints/main/000001/manifest.json"])
def test_a_newer_format(finished, name):
    (finished.path / name).write_text('{"format": 3}')
    before = snapshot(finished.path)
    assert f"{name} has format 3" in finished.command("resume", "--set", "stop.updates=9", expect=2).stderr
    assert snapshot(finished.path) == before


@pytest.mark.parametrize("command", ["status", "logs", "wait", "stop", "resume", "eval"])
def test_no_such_run(command):
    assert "is not a run directory" in hpcrl(command, "nowhere", expect=2).stderr


def test_commands_for_login_nodes_import_neither_torch_nor_mpi(finished):
    commands = [["--help"], ["submit", finished.config_file, "--run-dir", "new", "--dry-run"]]
    commands += [["plan", finished.config_file], ["status", finished.path], ["logs", finished.path]]
    commands += [["diff", finished.path, finished.path]]
    for arguments in commands:
        command = [sys.executable, "-X", "importtime", "-m", "hpcrl", *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, env=os.environ | {"PATH": ""}
        )
        modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in modules
        assert not modules & {"torch", "mpi4py"}
