import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcrl as library
from harness import HPCRL, PPO, hpcrl, in_process, until
from hpcrl import InputError
from hpcrl.client.sweep import folder_name, parse_axes, parse_seeds, requests
from hpcrl.config.loading import load
from hpcrl.platforms.site_profile import Profile
from hpcrl.store.identity import Identity, Launch
from hpcrl.store.rundir import RunDir

values = st.integers() | st.text(max_size=8) | st.lists(st.integers(), max_size=3)


def test_seeds():
    assert parse_seeds("0-2, 7") == [0, 1, 2, 7]


@pytest.mark.parametrize("text", ["", "4-0", "a", "-1", "1,,2", "0-99999999999"])
def test_bad_seeds(text):
    with pytest.raises(InputError):
        parse_seeds(text)


def test_commas_in_lists_do_not_split():
    axes = parse_axes(["model.hidden=[64,64],[32]", "env.id=A-v0,it's,it's"], "1")
    assert axes == {"model.hidden": [[64, 64], [32]], "env.id": ["A-v0", "it's"], "seed": [1]}


@given(st.lists(values, min_size=1, max_size=4, unique_by=repr))
def test_any_literals_are_swept_as_they_are(chosen):
    assert parse_axes(["key=" + ",".join(map(repr, chosen))], None) == {"key": chosen}


@given(st.lists(values, min_size=2, max_size=2, unique_by=repr))
def test_folder_names_are_safe_and_differ(pair):
    first, second = (folder_name({"env.kwargs.a": value, "seed": 0}) for value in pair)
    assert re.fullmatch(r"a=[\w.,=+-]+", first)
    assert first != second


def test_a_dry_run_shows_one_array_and_its_cost(run):
    flags = ["--seeds", "0-2", "--sweep", "algo.learning_rate=1e-3,3e-4", "--parallel", 2, "--time", "2h"]
    run.write(PPO, learner=dict(gpus_per_rank=1))
    text = run.command("submit", "--dry-run", *flags, env=os.environ | {"PATH": ""}).stdout
    assert "#SBATCH --array=0-5%2" in text
    assert "learning_rate=0.0003,seed=2" in text
    assert "6 run(s), 2 at a time, each with 1 node(s), 4 cores and 1 GPU(s)" in text
    assert "48.0 CPU hours and 12.0 GPU hours" in text
    assert "This machine has no Slurm" in text
    assert not run.path.exists()


def test_a_dry_run_bills_a_partly_filled_job_in_full(run):
    flags = ["--seeds", "0-2", "--runs-per-job", 2, "--time", "1h", "--chain", 3, "--no-check"]
    run.write(PPO, learner=dict(gpus_per_rank=1))
    text = run.command("submit", "--dry-run", *flags, env=os.environ | {"PATH": ""}).stdout
    assert "#SBATCH --array=0-1\n" in text
    assert "16.0 CPU hours and 2.0 GPU hours" in text
    assert "up to 4 times as high" in text


def config_file(name, /, **sections):
    Path(name).write_text(f"config = {PPO | sections!r}")
    return Path(name)


def swept(files, *sweeps, **overrides):
    found = requests(files, None, overrides, parse_axes(sweeps, None), Profile(), check=False)
    return {str(one.run.path.relative_to(Path.cwd())): one.config for one in found}


def test_each_swept_algorithm_takes_the_keys_that_it_has():
    file = config_file("a.py", algo=dict(name="dqn", epochs=3, n_step=2, discount=0.5))
    found = swept([file], "algo.name=ppo,dqn", "algo.clip=0.1,0.3", **{"algo.epsilon.end": 0.5})
    names = ["clip=0.1,name=ppo,seed=0", "name=dqn,seed=0", "clip=0.3,name=ppo,seed=0"]
    assert list(found) == [f"runs/a-sweep/{name}" for name in names]
    ppo, dqn, _ = (one.algo for one in found.values())
    assert (ppo.epochs, dqn.n_step, dqn.epsilon.end, ppo.discount, dqn.discount) == (3, 2, 0.5, 0.5, 0.5)
    with pytest.raises(InputError, match=r"algo\.n_step: unknown key"):
        swept([file], "algo.name=ppo,impala")


def test_several_configs_make_a_sweep_and_need_different_names():
    files = [config_file("a.py"), config_file("b.py", algo=dict(name="dqn"))]
    assert list(swept(files, "env.id=A-v0")) == [
        f"runs/a-b-sweep/name={name},id=A-v0,seed=0" for name in "ab"
    ]
    with pytest.raises(InputError, match="named a"):
        swept([files[0], config_file("c.py", name="a")])


def folders(files, *sweeps, seeds="0", folder="grid", **overrides):
    """Returns the folder of each run of a sweep, and whether it is new. New runs are stored, untrained."""
    place = folder and Path(folder)
    found = {}
    for request in requests(files, place, overrides, parse_axes(sweeps, seeds), Profile(), check=False):
        found[request.run.path.name] = not request.run.exists()
        identity = (
            request.run.identity() if request.run.exists() else Identity(id="a", launch=Launch(cwd="/"))
        )
        request.run.claim().set_up(request.config, identity, request.changes, "")
    return found


def test_a_sweep_that_grows_in_any_way_keeps_its_runs():
    a, b = config_file("a.py"), config_file("b.py", algo=dict(name="dqn"))
    assert folders([a]) == {"seed=0": True}
    assert folders([a, b]) == {"seed=0": False, "name=b,seed=0": True}
    assert folders([a, b], "algo.discount=0.5,0.99") == {
        "name=a,discount=0.5,seed=0": True,
        "seed=0": False,
        "name=b,discount=0.5,seed=0": True,
        "name=b,seed=0": False,
    }
    assert folders([b], seeds="0-1") == {"name=b,seed=0": False, "seed=1": True}
    Path("grid/seed=0").rename("grid/renamed")
    assert folders([a], **{"stop.updates": 5}) == {"renamed": False}


def test_a_new_run_whose_name_is_taken_gets_its_own_folder():
    files = [config_file("a.py")]
    folders(files)
    for is_new in True, False:
        assert folders(files, **{"algo.discount": 0.5}) == {"seed=0+2": is_new}
    assert folders(files) == {"seed=0": False}


def test_swept_budgets_and_layouts_are_runs_of_their_own():
    files = [config_file("a.py", stop=dict(updates=1))]
    folders(files)
    assert folders(files, "stop.updates=2,1") == {"updates=2,seed=0": True, "seed=0": False}
    assert folders(files, "collector.count=2", **{"stop.updates": 2}) == {"count=2,seed=0": True}
    Path("grid/seed=0").rename("grid/short")
    assert folders(files, **{"stop.updates": 3}) == {"seed=0": True}


def test_a_run_that_took_a_value_in_mid_run_does_not_stand_for_it():
    files = [config_file("a.py")]
    folders(files)
    run = RunDir(Path("grid/seed=0"))
    run.claim().save_config(load(files[0], {"algo.discount": 0.5}), {"algo.discount": (0.99, 0.5)})
    assert folders(files, "algo.discount=0.5") == {"discount=0.5,seed=0": True}


def test_an_added_config_joins_the_default_folder_of_the_others():
    a, b, c = (config_file(f"{name}.py") for name in "abc")
    folders([a], folder=None)
    assert folders([b, a], folder=None) == {"name=b,seed=0": True, "seed=0": False}
    folders([c], folder=None)
    with pytest.raises(InputError, match="runs/a-sweep and runs/c-sweep"):
        folders([a, c], folder=None)


def test_a_sweep_here_outlives_a_failing_run_and_repeats_only_what_is_missing():
    Path("own.py").write_text(
        "from toys import Echo\nclass Fragile(Echo):\n    def step(self, action):\n"
        "        assert self.pay\n        return super().step(action)\n"
    )
    config_file("a.py", env=dict(factory="own:Fragile"), stop=dict(updates=1))
    flags = ["a.py", "--serial", "--no-check", "--seeds", "0-1", "--run-dir", "sweep"]
    with pytest.raises(AssertionError, match="AssertionError"):
        in_process("run", *flags, "--sweep", "env.kwargs.pay=0,1")
    before = library.status("sweep")
    assert [one.state for one in before] == ["failed", "failed", "completed", "completed"]
    in_process("run", *flags, "--sweep", "env.kwargs.pay=1,2")
    assert library.status("sweep")[:4] == before
    after = library.resume("sweep", overrides={"stop.updates": 2}, check=False)
    assert [(one.state, one.updates) for one in after] == [("failed", 0)] * 2 + [("completed", 2)] * 4
    assert {(row["env.kwargs.pay"], row["seed"]) for row in library.metrics("sweep")} == {
        (1, 0),
        (1, 1),
        (2, 0),
        (2, 1),
    }


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "interrupt", "kill"])
def test_the_runs_of_a_sweep_here_are_pending_until_it_ends(how):
    def states():
        return (
            [one.state for one in library.status("sweep")]
            if len(list(Path().glob("sweep/*/run.json"))) == 4
            else []
        )

    config_file("a.py")
    flags = [
        "--seeds",
        "0-3",
        "--run-dir",
        "sweep",
        "--no-check",
        "--parallel=1" if how == "stop" else "--serial",
    ]
    sweep = subprocess.Popen([*HPCRL, "run", "a.py", *flags])
    try:
        until(lambda: states() == ["running", "pending", "pending", "pending"])
        library.stop("sweep/seed=1")
        library.stop("sweep/seed=0")
        until(lambda: states() == ["stopped", "stopped", "running", "pending"])
        if how == "stop":
            hpcrl("stop", "sweep")
        else:
            sweep.send_signal(signal.SIGINT if how == "interrupt" else signal.SIGKILL)
        assert sweep.wait(120) == (-9 if how == "kill" else 0)
    finally:
        sweep.terminate()
    assert states() == ["stopped", "stopped", "failed" if how == "kill" else "stopped", "stopped"]
