"""A run's copy of the user's code: what goes into it, and what happens once it is lost."""

import shutil
from pathlib import Path

import pytest

import hpcrl as library
from harness import PPO, configured, in_process, serial, toy
from hpcrl import InputError
from hpcrl.store.code import freeze


@pytest.mark.parametrize(
    ("name", "problem"),
    [("", "is missing"), ("origins.json", "has lost origins.json"), ("toys.py", "has lost toys.py")],
)
def test_a_run_that_has_lost_its_code_is_refused_and_its_weights_go_on_in_a_new_one(name, problem):
    sections = dict(env=toy("Echo"), stop=dict(env_steps=128))
    serial(PPO, **sections)
    Path("run/code", name).unlink() if name else shutil.rmtree("run/code")
    before = Path("run/status.json").read_bytes()
    for command in (
        lambda: library.resume("run", overrides={"stop.env_steps": 256}),
        lambda: library.resume("run", overrides={"stop.env_steps": 256}, check=False),
        lambda: in_process("eval", "run"),
    ):
        with pytest.raises(InputError, match=f"run/code, the run's copy of its code, {problem}.*init_from"):
            command()
    assert Path("run/status.json").read_bytes() == before
    assert serial(PPO, "next", init_from="run", **sections).state == "completed"


def test_links_are_followed_unless_they_lead_back_or_nowhere():
    for name in "lab/maze/env.py", "lab/tasks/goal.py", "outside/util.py":
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    links = {
        "lab/maze/up": "..",
        "lab/maze/project": "../..",
        "lab/maze/gone.py": "nothing.py",
        "lab/common": "../outside",
        "outside/back": "../lab",
    }
    for name, target in links.items():
        Path(name).symlink_to(target)
    (code := Path("copy.d")).mkdir()
    freeze(configured(PPO, env=dict(id=None, factory="lab.maze.env:Maze")), None, code)
    copies = sorted(str(path.relative_to(code)) for path in code.rglob("*.py"))
    assert copies == ["lab/common/util.py", "lab/maze/env.py", "lab/tasks/goal.py"]
