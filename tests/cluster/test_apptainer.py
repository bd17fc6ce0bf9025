"""Runs that train inside real Apptainer, from the install without torch that the manual describes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit

from harness import PPO, ROOT
from slurm import queue, shell

APPTAINER = ROOT / ".venv-apptainer/bin/apptainer"  # from `make test-cluster`
LOAD_APPTAINER = f"export PATH=$PATH:{shlex.quote(str(APPTAINER.parent))}"  # as a site's module does
MAX_BYTES = 150 * 10**6

# Only the image has the package `in_image`.
IN_IMAGE = """
import os, sys
from gymnasium.envs.classic_control import CartPoleEnv

def make():
    print("made an env in", os.environ["APPTAINER_NAME"], file=sys.stderr)
    return CartPoleEnv()
"""
CONFIG = f"""
import torch
import in_image

config = {PPO!r} | dict(env=dict(factory=in_image.make), callbacks=["watching:Watch"], stop=dict(updates=20))
config["model"] = dict(hidden=[int(torch.tensor(16))])
config["learner"] = dict(nodes=2, gpus_per_rank=0)
"""
CALLBACK = """
import importlib.util
import hpcrl

class Watch(hpcrl.Callback):
    def on_start(self, run):
        print("the coordinator finds torch:", importlib.util.find_spec("torch"), flush=True)
"""


@pytest.fixture(scope="module")
def small_install(tmp_path_factory):
    """The venv that the manual's commands make."""
    home = tmp_path_factory.mktemp("home")
    manual = (ROOT / "docs/how-to/containers.md").read_text()
    commands = re.search(r"```bash\n(python3 -m venv.*?)```", manual, re.DOTALL)[1]
    commands = commands.replace("~/", f"{home}/").replace("python3", sys.executable)
    shell("bash", "-ec", commands, cwd=ROOT, env=os.environ | {"PYTHONPATH": ""})
    return home / "hpcrl-submit"


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    """Starts a .sif that mounts this machine's Python and torch, as copying them would take minutes."""
    assert APPTAINER.exists(), f"Install it: make {APPTAINER.relative_to(ROOT)}"
    folder = tmp_path_factory.mktemp("image")
    root = folder / "root"
    for name in "usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "opt/site-packages":
        (root / name).mkdir(parents=True)
    for name in "bin", "lib", "lib64", "sbin":
        (root / name).symlink_to(f"usr/{name}")
    for name in "passwd", "group", "hosts", "resolv.conf":
        (root / "etc" / name).touch()
    (root / "opt/site-packages/in_image.py").write_text(IN_IMAGE)
    shutil.copytree(ROOT / "hpcrl", root / "opt/site-packages/hpcrl")
    (root / ".singularity.d/env").mkdir(parents=True)
    (root / ".singularity.d/env/90-environment.sh").write_text(
        "export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/opt/site-packages\n"
    )
    shell("bash", "-c", f"{LOAD_APPTAINER}; apptainer build rl.sif root", cwd=folder)
    mounts = ",".join(["/usr", sys.prefix, sys.base_prefix])
    # Without --no-privs, Apptainer asks for all of root's capabilities, which a test machine may lack.
    return ["apptainer", "exec", "--no-privs", "--bind", mounts, str(folder / "rl.sif")]


def test_two_ranks_train_in_apptainer_from_the_install_without_torch(run, small_install, wrapper):
    Path("leak").mkdir()
    Path("leak/h5py.py").write_text("raise SystemExit('the outer PYTHONPATH is in the image')")
    environment = os.environ | {"PYTHONPATH": str(Path("leak").absolute()), "PYTHONDONTWRITEBYTECODE": ""}

    def hpcrl(*arguments, expect=0):
        command = [small_install / "bin/hpcrl", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    Path("config.py").write_text(CONFIG)
    Path("watching.py").write_text(CALLBACK)
    profile = dict(setup=[LOAD_APPTAINER], wrapper=wrapper, python=sys.executable)
    Path("hpcrl.toml").write_text(tomlkit.dumps(profile))
    hidden = hpcrl("submit", "config.py", "-p", "gpu", "--run-dir", "/srv/run", expect=2)
    assert '"--bind", "/srv"' in hidden

    hpcrl("submit", "config.py", "-p", "gpu", "--run-dir", run.path)
    hpcrl("wait", run.path)
    status = json.loads(hpcrl("status", run.path, "--json"))
    assert (status["state"], status["updates"]) == ("completed", 20)
    assert len(status["weights_digests"]) == 2
    assert len(set(status["weights_digests"])) == 1
    assert "made an env in rl.sif" in run.log("collector-0")
    assert "made an env in rl.sif" in run.log("learner-0")
    assert "the coordinator finds torch: None" in hpcrl("logs", run.path, "job") + run.log("coordinator")
    assert list(run.path.rglob("events.out.tfevents*"))
    assert "torch" in run.dir.identity().origins[0].versions
    assert queue() == run.processes() == []

    assert "made an env in rl.sif" in hpcrl("eval", run.path, "--episodes", "1")
    assert "made an env in rl.sif" in hpcrl("check", "config.py")

    assert not list(small_install.glob("lib/*/site-packages/torch*"))
    assert int(shell("du", "--summarize", "--block-size=1", small_install).split()[0]) < MAX_BYTES
