import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from harness import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, source):
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
        )
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    # It borrows the dependencies. A folder named in a .pth file is not searched for the editable hpcrl.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement]
    subprocess.run([python, "-m", "pip", *install], check=True)
    assert str(packages) in subprocess.check_output(
        [python, "-c", "import hpcrl; print(hpcrl.__file__)"], text=True
    )

    shutil.copy(ROOT / "configs/cartpole_ppo.py", tmp_path)
    subprocess.run([tmp_path / "env/bin/hpcrl", "run", "cartpole_ppo.py", "--set=stop.updates=1"], check=True)
    status = json.loads(subprocess.check_output([tmp_path / "env/bin/hpcrl", "status", "--json"]))
    assert "reached stop.updates (1)" in status[0]["reason"]
