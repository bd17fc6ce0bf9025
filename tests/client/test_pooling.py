"""The packages that a run records, and what tables and figures say of seeds with other packages or code."""

import importlib.metadata
import json
from pathlib import Path

import msgspec
import pytest

import hpcrl as library
from harness import PPO, in_process, serial
from hpcrl.store import packages
from hpcrl.store.identity import Origin
from hpcrl.store.rundir import RunDir
from written_runs import table, written


def started_with(run, **versions):
    """Gives a written run a start, which knows the main packages alone, or none."""
    identity = run.identity()
    identity.origins = [Origin(time=0, host="node", versions=versions, git_commit=None, git_dirty=None)]
    (run.path / "run.json").write_bytes(msgspec.json.encode(identity))
    return run


def trained_with(run, **versions):
    started_with(run).checkpoints("main").mkdir(parents=True)
    record = dict(format=1, installed=[dict(time=1, versions=versions)])
    (run.checkpoints("main") / "packages.json").write_text(json.dumps(record))


def test_a_run_records_all_packages_once_and_no_address(monkeypatch):
    Path("site/My_Sim-1.2+cpu.dist-info").mkdir(parents=True)
    Path("site/My_Sim-1.2+cpu.dist-info/direct_url.json").write_text(
        '{"url": "https://me:hunter2@localhost/x"}'
    )
    Path("site/old.egg-info").write_text("Name: Old.Style\nVersion: 0.3\n")
    monkeypatch.setattr(packages, "_SEARCH_PATH", ["site", *packages._SEARCH_PATH])
    monkeypatch.setattr(packages, "installed_here", packages.installed_here.__wrapped__)
    serial(PPO, stop=dict(env_steps=128))
    library.resume("run", overrides={"stop.env_steps": 256}, check=False)
    (installed,) = packages.trained_with(RunDir.open("run"))
    assert (installed.versions["my-sim"], installed.versions["old-style"]) == ("1.2+cpu", "0.3")
    for name in "torch", "pytest", "typing-extensions":
        assert installed.versions[name] == importlib.metadata.version(name)
    assert "hunter2" not in Path("run/checkpoints/main/packages.json").read_text()


def test_seeds_with_other_packages_get_a_note_and_methods_do_not():
    trained_with(written(seed=0), torch="2.8", gym="1")
    trained_with(written(seed=1), torch="2.8", gym="1")
    started_with(written(seed=2), torch="2.8")  # which may have had gym too
    trained_with(written(algo=dict(epochs=3)), torch="2.9")
    assert table()["notes"] == []
    trained_with(written(seed=3), torch="2.9")
    note = (
        "The seeds of epochs = 2 on CartPole-v1 trained with different packages: torch (2.8, 2.9), "
        "gym (1, unknown, none)."
    )
    assert table()["notes"] == [note]
    assert note in in_process("plot", "runs", "-o", "curves.svg").stderr


@pytest.mark.parametrize(
    "edit", ["def helper(): pass", "class Maze: size = 2"], ids=["beside the env", "env"]
)
def test_pool_code_makes_seeds_of_runs_with_other_code_and_says_so(edit):
    for seed, source in enumerate(["class Maze: size = 1\n", f"class Maze: size = 1\n{edit}\n"]):
        env = dict(id=None, factory="maze:Maze")
        started_with(written([seed], seed=seed, env=env, files={"maze": source}))
    assert [cell["seeds"] for cell in table()["cells"]] == [1, 1]
    pooled = table("--pool-code")
    assert [(cell["task"], cell["seeds"], cell["mean"]) for cell in pooled["cells"]] == [("Maze", 2, 0.5)]
    caption = ["Runs whose code differs are pooled as seeds in: run."]
    assert pooled["notes"] == caption + ["Maze pools 2 versions of the env's code."] * ("Maze" in edit)
    assert caption[0] in in_process("table", "runs", "--pool-code").stdout
    in_process("plot", "runs", "--pool-code", "-o", "curves.svg")
    assert caption[0] in Path("curves.svg").read_text()


def test_the_version_is_that_of_the_installed_package():
    assert library.__version__ == importlib.metadata.version("hpcrl")
    assert in_process("--version").stdout == f"hpcrl {library.__version__}\n"
