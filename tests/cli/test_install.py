import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from harness import ROOT

INSTALL = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed"]


@pytest.mark.slow
def test_a_copy_installed_from_git_trains_outside_the_checkout(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    # It borrows the dependencies. A folder named in a .pth file is not searched for the editable hpcrl.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([python, *INSTALL, f"git+{ROOT.as_uri()}"], check=True)
    assert str(packages) in subprocess.check_output(
        [python, "-c", "import hpcrl; print(hpcrl.__file__)"], text=True
    )

    shutil.copy(ROOT / "configs/cartpole_ppo.py", tmp_path)
    command = [tmp_path / "env/bin/hpcrl", "run", "cartpole_ppo.py", "--set=stop.updates=1", "--serial"]
    subprocess.run(command, check=True)
    status = json.loads(subprocess.check_output([tmp_path / "env/bin/hpcrl", "status", "--json"]))
    assert "reached stop.updates (1)" in status[0]["reason"]


@pytest.mark.slow
def test_a_wheel_that_only_pythonpath_finds_works_in_every_role(tmp_path, run):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    subprocess.run([sys.executable, *INSTALL, "--target", "target", *tmp_path.glob("*.whl")], check=True)
    venv.create(tmp_path / "bare", symlinks=True)
    environment = os.environ | {"PYTHONPATH": f"target:{sysconfig.get_path('purelib')}", "PATH": os.defpath}
    run.config_file.write_text("import hpcrl.algos\n" + (ROOT / "configs/cartpole_ppo.py").read_text())
    settings = ["--set=stop.updates=1", "--set=learner.ranks_per_node=2", "--run-dir", run.path]
    command = [tmp_path / "bare/bin/python", "-m", "hpcrl", "run", run.config_file, *settings]
    subprocess.run(command, env=environment, check=True)
    assert (run.status.state, len(run.status.weights_digests), len(run.rows("eval"))) == ("completed", 2, 1)
    assert not (run.dir.code / "hpcrl").exists()
