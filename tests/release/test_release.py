"""What users wrote and stored with a release must work with this code. Never edit a fixture to pass."""

import contextlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import msgspec
import pytest
import safetensors.numpy

import hpcrl as library
from harness import hpcrl, in_process
from hpcrl.algos import Draw
from hpcrl.client import foreground
from hpcrl.client.request import Request
from hpcrl.client.sweep import requests
from hpcrl.client.where import Where
from hpcrl.config.loading import load, parse_overrides
from hpcrl.envs.tensor import TensorEnvs
from hpcrl.platforms.job.job import unobserved
from hpcrl.platforms.run_status import read_status
from hpcrl.platforms.site_profile import load_profile
from hpcrl.results.standings import standings
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir
from interface import describe_interface, parameters

HERE = Path(__file__).parent
RELEASES = {name: json.loads((HERE / f"{name}.json").read_text()) for name in ("8d682b5", "b515117")}
STORED = [(release, path) for release in RELEASES for path in RELEASES[release]["runs"]]
RESUMED = [(release, path) for release, path in STORED if path.startswith("runs/") and path != "runs/goal"]
# The fixtures also list names that no manual showed, and so promised nothing.
UNDOCUMENTED = re.compile(r".*:(PPO|DQN|SAC|R2D2)\.(update|batch)|.*:Unrolls\.(observations|unpacked)")
NAMES = [
    (release, name)
    for release in RELEASES
    for name in RELEASES[release]["interface"]["names"]
    if not UNDOCUMENTED.fullmatch(name)
]
# The manual shows the methods of what `make_optimizer` and `make_replay` return, and not their modules.
MODULES = {"hpcrl.algos.optimizer": "hpcrl.learning.optimizer", "hpcrl.replay": "hpcrl.learning.replay"}
# Users are given these, and never build them.
GIVEN = ("League", "Player", "Trainer", "Unrolls", "Minibatch", "LossBatch", "Batch")

each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def release():
    return "b515117"


@pytest.fixture
def stored(tmp_path, release):
    """Unpacks the release's files into the test's folder, and returns what the release read from them."""
    with tarfile.open(HERE / f"{release}.tar.gz") as archive:
        archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return RELEASES[release]


def resume(path, *settings):
    """In this process, which saves starting one. The run's frozen code is what trains."""
    request = Request.from_run(RunDir.open(path), parse_overrides(settings), load_profile(), check=False)
    if not request.is_done():
        foreground.train([request], Where(serial=True), contextlib.nullcontext(), unobserved, is_sweep=False)
    return library.status(path)


def released_part(now, released):
    """Leaves out the fields that later releases have added."""
    if isinstance(released, dict):
        return {field: released_part(now[field], value) for field, value in released.items()}
    return now


def latest_optimizer_state(path):
    return safetensors.numpy.load_file(max(Path(path).glob("checkpoints/main/*/trainer.safetensors")))


@pytest.mark.parametrize(("release", "path"), STORED)
def test_a_run_opens_with_every_status_field_and_evaluates_to_the_same_returns(stored, path, monkeypatch):
    monkeypatch.setattr(TensorEnvs, "may_start_midway", False)  # to score the episodes that were stored
    expected = stored["runs"][path]
    status = msgspec.to_builtins(read_status(RunDir.open(path)))
    assert released_part(status, expected["status"]) == expected["status"]
    returns = library.load_policy(path).evaluate(episodes=8, seed=1)
    assert returns == pytest.approx(expected["returns"], rel=1e-3)  # CPUs round differently


@pytest.mark.parametrize(("release", "path"), RESUMED)
def test_a_run_resumes_with_its_replay_optimisers_and_curve(stored, path):
    before, rows = stored["runs"][path]["status"], read_rows(Path(path, "metrics"), "main")
    moments, steps = latest_optimizer_state(path), before["env_steps"] + 256
    status = resume(path, f"stop.env_steps={steps}")
    assert (status.state, status.restarts, status.env_steps, status.warnings) == ("completed", 1, steps, [])
    assert status.replay_size == (
        before["replay_size"] if path == "runs/offline" else before["replay_size"] and steps
    )
    assert read_rows(Path(path, "metrics"), "main")[: len(rows)] == rows
    if path != "runs/league":  # whose next player starts with a new optimiser
        for name in [name for name in moments if name.endswith("/steps")]:
            assert latest_optimizer_state(path)[name].max() == status.updates > moments[name].max() > 0


def test_callbacks_go_on_with_their_state_and_kept_weights_are_found(stored):
    resume("runs/callbacks", "stop.env_steps=768")
    rows = read_rows(Path("runs/callbacks/metrics"), "main")
    assert [row["evaluations"] for row in rows if row["kind"] == "eval"] == [1, 2, 3]
    assert [row["iterations"] for row in rows if row["kind"] == "train"][-1] == 6
    assert [library.load_policy("runs/callbacks", at=at).env_steps for at in (256, 768)] == [256, 768]


def test_the_best_weights_stay_until_better_ones_come(stored):
    assert library.load_policy("runs/goal").weights == "best"
    resume("runs/goal", "stop.eval_return=none", "stop.env_steps=768")
    rows = [row for row in read_rows(Path("runs/goal/metrics"), "main") if row["kind"] == "eval"]
    _, steps = max((row["return"], row["env_steps"]) for row in rows)
    assert (len(rows), library.load_policy("runs/goal", "best").env_steps) == (3, steps)


@pytest.mark.parametrize("name", ["asha", "pbt"])
def test_a_search_has_its_trials_and_its_leader(stored, name):
    now = json.loads(in_process("status", name, "--json").stdout)
    for run, released in zip(now, stored["searches"][name], strict=True):
        assert released_part(run, released) == released | {"run_dir": run["run_dir"]}


@pytest.mark.parametrize("command", [["resume"], ["tune", "asha_config.py", "--run-dir"]], ids=["", "again"])
def test_a_searchs_new_trials_have_the_lag_of_its_first(stored, command):
    hpcrl(*command, "asha", "--no-check", "--set", "tune.trials=4")
    assert [run.config().algo.max_lag for run in RunDir.within(Path("asha"))] == [1] * 4


@each_release
def test_two_ranks_resume_as_two_ranks(stored):
    hpcrl("resume", "runs/dqn", "--no-check", "--set", "stop.env_steps=768")
    status = read_status(RunDir.open("runs/dqn"))
    assert (status.replay_size, len(status.weights_digests), status.warnings) == (768, 2, [])


@each_release
def test_a_league_has_its_table_and_finishes_the_period_that_it_was_in(stored):
    table, expected = standings(RunDir.open("runs/league")), dict(stored["league"])
    assert table.pop("exploitability") == pytest.approx(expected.pop("exploitability"), abs=1e-4)
    assert {field: table[field] for field in expected} == expected
    status = resume("runs/league", "stop.env_steps=none", "stop.periods=3")
    assert (status.reason, status.env_steps) == ("reached stop.periods (3)", 3 * 256)


@each_release
def test_a_sweep_is_read_as_one(stored):
    assert [one["state"] for one in json.loads(hpcrl("status", "sweep", "--json").stdout)] == [
        "completed"
    ] * 2
    hpcrl("export", "sweep", "-o", "sweep.csv")
    assert "seed=1" in Path("sweep.csv").read_text()
    assert resume("sweep/seed=1", "stop.env_steps=640").restarts == 1


@pytest.mark.parametrize("name", ["dqn", "sac", "bc", "qmix", "subclass"])
@pytest.mark.parametrize("folder", ["seed=0", "renamed"])
def test_a_sweep_that_is_run_again_finds_its_runs(stored, name, folder):
    Path("again").mkdir()
    path, source = Path(f"runs/{name}").rename(f"again/{folder}"), Path(f"{name}_config.py")
    old, new = requests([source], Path("again"), {}, {"seed": [0, 1]}, load_profile(), check=False)
    assert (old.run.path, old.changes, new.run.path.name) == (path.absolute(), {}, "seed=1")


@each_release
def test_a_config_file_continues_its_own_run(stored):
    overrides = {"stop.env_steps": 640}
    status = library.run("sac_config.py", run_dir="runs/sac", overrides=overrides, serial=True, check=False)
    assert (status.restarts, status.replay_size) == (1, 640)


def test_runs_keep_the_lag_that_they_began_with_also_from_their_configs(stored):
    for steps in 640, 768:
        library.run(
            "goal_config.py",
            run_dir="runs/goal",
            overrides={"stop.env_steps": steps},
            serial=True,
            check=False,
        )
        assert RunDir.open("runs/goal").config().algo.max_lag == 1
    resume("runs/a2c", "stop.env_steps=1024")  # a user's class, whose defaults only its weights recorded
    assert RunDir.open("runs/a2c").config().algo.max_lag == 1


def test_an_r2d2_run_on_atari_keeps_the_rewards_and_episodes_that_it_began_with(tmp_path):
    """8d682b5 clipped R2D2's rewards and ended its episodes at a lost life, with env.kwargs empty."""
    stored = load(dict(env=dict(id="QbertNoFrameskip-v4"), algo=dict(name="r2d2"))).model_dump(mode="json")
    for kwargs, expected in (stored["env"]["kwargs"], False), ({}, True):
        stored["env"]["kwargs"] = kwargs
        (tmp_path / "config.json").write_text(json.dumps(stored))
        assert RunDir(tmp_path).config().env.kwargs == dict(episodic_life=expected, reward_clipping=expected)


def test_a_profile_shapes_the_job(stored):
    environment = os.environ | {"HPCRL_PROFILE": "profile.toml", "PATH": ""}
    script = hpcrl("submit", "dqn_config.py", "--dry-run", "--no-check", env=environment).stdout
    for line in "--partition=gpu", "--time=1-00:00:00", "--account=lab", "--exclusive", "--qos=scavenge":
        assert f"#SBATCH {line}\n" in script
    assert "\nexport SITE=1\n" in script


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (
            ["hpcrl.platforms.slurm.batch_job", "runs/dqn"],
            "so this job has nothing to do",
        ),
        (["hpcrl.platforms.slurm.array_task", "runs/dqn"], "The run is completed, so the array is cancelled"),
        (["hpcrl.roles"], "required positional arguments"),
        (["k8s_adapter.keeper"], "/hpcrl/bundle/run.tar.gz"),
        (["k8s_adapter.worker"], "expected 4"),
    ],
)
def test_the_modules_that_queued_jobs_name_still_start(stored, command, output):
    environment = os.environ | {"SLURM_ARRAY_TASK_ID": "0", "PATH": ""}
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, env=environment)
    assert output in done.stdout + done.stderr + "".join(map(Path.read_text, Path().glob("runs/dqn/logs/*")))


@each_release
def test_every_command_flag_and_key_still_exists(release):
    now = describe_interface()
    for part in "commands", "keys", "matchmakers":
        for name, released in RELEASES[release]["interface"][part].items():
            assert set(released) <= set(now[part][name]), name


@pytest.mark.parametrize(("release", "name"), NAMES)
def test_every_name_takes_the_arguments_that_it_took(release, name):
    module, _, member = name.partition(":")
    present = f"{MODULES.get(module, module)}:{member}"
    if member.startswith("Draw."):
        assert member.removeprefix("Draw.") in Draw.__dataclass_fields__
        return
    pkgutil.resolve_name(present)
    if member in GIVEN:
        return
    released, now = RELEASES[release]["interface"]["names"][name], parameters(present)
    positional = [one[:2] for one in released if one[1].startswith("POSITIONAL")]
    assert [one[:2] for one in now[: len(positional)]] == positional
    assert {one[0] for one in released} <= {one[0] for one in now}
    assert {one[0] for one in now if one[2]} <= {one[0] for one in released if one[2]}
