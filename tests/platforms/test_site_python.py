"""The profile's own Python, with shells in place of an engine. tests/cluster has real Apptainer."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness import PPO, ROOT
from hpcrl.checks.image import SiteChecks
from hpcrl.cli.handover import belongs_at_site, hand_over, return_to_callers_folder
from hpcrl.compat.loading import load_any
from hpcrl.config.loading import load
from hpcrl.core.errors import InputError
from hpcrl.core.installation import LEFT_OUT
from hpcrl.platforms.site_profile import load_profile
from hpcrl.platforms.site_python import CannotStart, agent_python, python_of, require_fitting
from hpcrl.platforms.slurm.job_builders import training_job
from hpcrl.store.code import freeze, using_frozen
from hpcrl.store.identity import Launch, Site

WITHOUT_TORCH = f"import sys; sys.modules.update(dict.fromkeys({LEFT_OUT}))\n"


def image_with(**modules):
    """Returns a site whose Python alone finds the modules, and makes it the profile's."""
    folder = Path("image/site-packages").absolute()
    folder.mkdir(parents=True)
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    wrapper = ("env", f"PYTHONPATH={folder}:{ROOT}")
    Path("hpcrl.toml").write_text(f"wrapper = {json.dumps(wrapper)}\npython = {json.dumps(sys.executable)}\n")
    return Site(wrapper=wrapper, python=sys.executable)


def test_the_install_without_torch_has_all_other_dependencies_with_the_same_ranges():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    own = (ROOT / "containers/requirements.txt").read_text().partition("\n\n")[0].splitlines()
    expected = [line for line in whole if not line.startswith((*LEFT_OUT, "tensorboard"))]
    assert [line for line in own if not line.startswith("#")] == expected
    assert len(expected) == len(whole) - len(LEFT_OUT) - 1


def test_all_that_runs_outside_an_image_imports_without_torch():
    folders = [ROOT / "hpcrl" / name for name in ("cli", "client", "platforms", "compat")]
    files = [path.relative_to(ROOT) for folder in folders for path in folder.rglob("[a-z]*.py")]
    program = WITHOUT_TORCH + "".join(f"import {'.'.join(path.with_suffix('').parts)}\n" for path in files)
    done = subprocess.run(
        [sys.executable, "-c", program + "import hpcrl; hpcrl.submit; hpcrl.Callback; hpcrl.load_policy"],
        capture_output=True,
        text=True,
    )
    assert "InputError: hpcrl.load_policy needs torch" in done.stderr.splitlines()[-1], done.stderr


def test_a_config_may_import_what_only_the_image_has():
    image_with(only_there="WIDTH = 48\ndef make(size): ...")
    Path("config.py").write_text(
        "import only_there\n"
        "config = dict(env=dict(factory=only_there.make, kwargs=dict(size=(2, 3))), algo=dict(name='ppo'),\n"
        "              model=dict(hidden=[only_there.WIDTH]))"
    )
    env = dict(factory="only_there:make", kwargs=dict(size=(2, 3)))
    expected = load(dict(name="config", env=env, algo=dict(name="ppo"), model=dict(hidden=[48]), seed=3))
    assert load_any(Path("config.py"), {"seed": 3}) == expected


def test_another_hpcrl_in_the_image_is_refused():
    site = image_with()
    assert require_fitting(site)["torch"].startswith("2.")
    other = shutil.copytree(ROOT / "hpcrl", "image/site-packages/hpcrl", ignore=lambda *_: ["__pycache__"])
    with Path(other, "core/clock.py").open("a") as file:
        file.write("# of another commit\n")
    with pytest.raises(InputError, match="another version of hpcrl"):
        require_fitting(site)


def test_a_wrapper_that_drops_the_environment_is_refused():
    with pytest.raises(InputError, match="--cleanenv"):
        require_fitting(Site(wrapper=("env", "-i"), python=sys.executable))


def test_the_hosts_packages_stay_out_of_a_container_but_not_out_of_another_wrapper(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/of/the/host")
    program = "import os, sys; print(os.environ.get('PYTHONPATH'), sys.flags.no_user_site)"
    for name, expected in ("apptainer", "None 1\n"), ("xvfb-run", "/of/the/host 0\n"):
        Path(name).write_text('#!/bin/sh\nexec "$@"\n')
        os.chmod(name, 0o700)  # noqa: PTH101
        python = python_of(Site(wrapper=(f"./{name}",), python=sys.executable))
        assert subprocess.check_output([*python, "-c", program], text=True) == expected


def test_setup_lines_neither_see_nor_change_a_commands_arguments_and_output():
    Path("activate").write_text("test $# = 0\necho loaded\nset -- other\nexport LOADED=yes")
    python = python_of(Site(setup=("source ./activate",)), set_up=True)
    program = "import os, sys; print(sys.argv[1:], os.environ['LOADED']); sys.exit(3)"
    done = subprocess.run([*python, "-c", program, "a b", "$x", ""], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['a b', '$x', ''] yes\n", "loaded\n")
    assert done.returncode == 3


def test_relative_paths_mean_the_same_though_the_setup_leaves_the_folder(monkeypatch):
    image_with(only_there="")
    Path("hpcrl.toml").write_text('setup = ["cd /"]\n' + Path("hpcrl.toml").read_text())
    Path("seed").write_text("7")
    Path("config.py").write_text(f"import only_there\nconfig = {PPO!r} | dict(seed=int(open('seed').read()))")
    assert load_any(Path("config.py")).seed == 7
    here, started = Path.cwd(), []
    monkeypatch.setattr(os, "execvpe", lambda *call: started.extend(call))
    hand_over(["check", "config.py"])
    monkeypatch.setattr(os, "environ", started[2])
    monkeypatch.chdir("/")
    return_to_callers_folder()
    assert (Path.cwd(), started[1][-2:]) == (here, ["check", "config.py"])


def test_a_python_that_does_not_start_here_is_refused_unless_the_profile_expects_that():
    def versions(site):
        return SiteChecks().versions(site, load(PPO), Path("run"), ".", set_up=True, check=True)

    with pytest.raises(InputError, match=r"(?s)no-such-engine.*--no-check"):
        versions(Site(wrapper=("no-such-engine",)))
    assert versions(Site(wrapper=("no-such-engine",), job_python="/arm/python")) is None
    of_srun = Site(srun={"container-image": "rl.sqsh"})
    assert versions(of_srun) is None
    assert agent_python(of_srun) == ("python3",)
    with pytest.raises(CannotStart):
        require_fitting(of_srun)


def test_a_job_starts_the_python_that_the_profile_names_for_it():
    Path("hpcrl.toml").write_text('setup = ["module load arm"]\njob_python = "/arm/python"')
    script = training_job({}, Launch(cwd=".", site=load_profile().site), "run").text()
    assert "module load arm\n\nexec /arm/python -P" in script


def test_a_callback_that_only_the_image_can_import_is_refused(tmp_path):
    site = image_with(only_there="")
    Path("watching.py").write_text("import hpcrl, only_there\nclass Watch(hpcrl.Callback): ...")
    config, code = load(PPO | dict(callbacks=["watching:Watch"])), tmp_path / "frozen"
    code.mkdir()
    freeze(config, None, code)
    with pytest.raises(InputError, match=r"(?s)only_there.*coordinator runs outside the image"):
        SiteChecks().require_coordinator(site, config, code, ".", set_up=True)


def test_a_repository_beside_the_config_does_not_hide_its_package_in_the_image(tmp_path, monkeypatch):
    for file in "simulator/setup.py", "image/simulator/__init__.py", "frozen/empty":
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text("WHERE = __file__")
    freeze(load(PPO | dict(env=dict(factory="simulator:make"))), None, tmp_path / "frozen")
    monkeypatch.syspath_prepend(tmp_path / "image")
    with using_frozen(tmp_path / "frozen"):
        found = __import__("simulator")
    sys.modules.pop("simulator", None)
    assert str(tmp_path / "image/simulator/__init__.py") == found.WHERE


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("eval run", True),
        ("run c.py --serial", True),
        ("run c.py", False),
        ("eval --help", False),
        ("", False),
    ],
)
def test_which_commands_go_to_the_image(line, expected):
    assert belongs_at_site(line.split()) == expected
