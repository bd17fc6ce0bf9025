"""A run directory in place of a config repeats that run, and `hpcrl diff` tells two runs apart."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hpcrl as library
from harness import ALGORITHMS, KUHN, PPO, ROOT, in_process, serial
from hpcrl import InputError
from hpcrl.client import foreground
from hpcrl.config.fields import merged
from hpcrl.results.recording import record
from hpcrl.store import packages
from hpcrl.store.rundir import RunDir, input_path
from written_runs import changed_at, written

SHORT = dict(stop=dict(env_steps=256), deterministic=True)
SCALED = """\
import gymnasium


def make():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward * {scale})
"""


def repeat(source="run", run_dir="again", **options):
    return library.run(source, run_dir=run_dir, serial=True, check=False, **options)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def diff(first="run", second="again"):
    return json.loads(in_process("diff", first, second, "--json").stdout)


def write_project(scale, **sections):
    Path("scaled.py").write_text(SCALED.format(scale=scale))
    config = merged(PPO | SHORT | dict(env=dict(factory="scaled:make")), sections)
    Path("config.py").write_text(f"config = {config!r}\n")


@pytest.fixture
def project():
    """The run "run", with a seed that its config lacks. The env has been edited since."""
    write_project(scale=1)
    status = repeat("config.py", "run", overrides={"seed": 7})
    write_project(scale=-1)
    return status


@pytest.fixture
def untrained(monkeypatch):
    """Commands write their runs, and train none."""
    monkeypatch.setattr(foreground, "_serve", lambda *arguments, **options: None)


def test_a_repeat_has_the_originals_weights_and_leaves_it_alone(project, capsys):
    before = contents("run")
    assert repeat().weights_digests == project.weights_digests
    assert repeat("config.py", "edited", overrides={"seed": 7}).weights_digests != project.weights_digests
    assert contents("run") == before
    assert "WARNING" not in capsys.readouterr().err
    assert RunDir.open("again").identity().origins[0].repeat_of == project.run_dir
    assert diff() == dict(
        runs=[project.run_dir, str(Path("again").absolute())],
        config={},
        code={},
        data={},
        packages={},
        notes=[],
    )
    assert repeat().restarts == 0  # the same command finds it complete
    assert repeat(overrides={"stop.env_steps": 384}).restarts == 1
    with pytest.raises(InputError, match=r"has completed, but its code has changed since: scaled\.py"):
        repeat(run_dir="edited")


def test_repeats_with_more_seeds_and_other_settings_join_the_original_in_a_table(project):
    in_process("run", "run", "--run-dir", "more", "--seeds", "1,2", "--serial", "--no-check")
    in_process("run", "run", "--run-dir", "other", "--set", "algo.epochs=1", "--serial", "--no-check")
    table = json.loads(in_process("table", ".", "--metric", "train/return", "--json").stdout)
    assert [(cell["method"], cell["seeds"]) for cell in table["cells"]] == [
        ("epochs = 1", 1),
        ("epochs = 2", 3),
    ]
    assert diff("run", "other")["config"] == {"algo.epochs": [2, 1]}


def test_what_cannot_be_repeated_is_refused_and_nothing_is_written(project):
    Path("extra.py").write_text("")
    Path("empty").mkdir()
    Path("link").symlink_to("run")
    before = contents(".")
    for options, message in [
        (dict(run_dir=None), "To repeat run, give a new --run-dir"),
        (dict(run_dir="run"), "needs a directory outside it"),
        (dict(run_dir="link/inside"), "needs a directory outside it"),
        (dict(run_dir="run", seeds=[1]), "is a single run"),
        (dict(source="empty"), "is a folder without runs"),
        (dict(overrides={"algo.name": "dqn"}), "cannot change algo.name"),
        (dict(overrides={"env.factory": "extra:make"}), "does not have extra"),
    ]:
        with pytest.raises(InputError, match=message):
            repeat(**options)
    assert contents(".") == before
    Path("run/code/scaled.py").unlink()
    with pytest.raises(InputError, match=r"has lost scaled\.py"):
        repeat()


def test_a_sweep_is_repeated_run_by_run():
    originals = library.run(PPO | SHORT, run_dir="sweep", seeds=[3, 4], serial=True, check=False)
    repeats = repeat("sweep")
    assert [Path(status.run_dir).name for status in repeats] == ["seed=3", "seed=4"]
    assert [status.weights_digests for status in repeats] == [status.weights_digests for status in originals]
    with pytest.raises(InputError, match="is a sweep, which is repeated by itself"):
        repeat("sweep", "more", seeds=[5])
    with pytest.raises(InputError, match="needs a directory outside it"):
        repeat("sweep", "sweep")
    with pytest.raises(InputError, match="would no longer differ in seed"):
        repeat("sweep", "twins", overrides={"seed": 9})
    Path("all").mkdir()
    Path("sweep/seed=3").rename("all/one")
    Path("sweep").rename("all/sweep")
    with pytest.raises(InputError, match=r"has runs in further folders, such as .*sweep/seed=4"):
        repeat("all", "part")
    assert not (Path("twins").exists() or Path("part").exists())


@pytest.mark.parametrize("config", [KUHN, ALGORITHMS["own"]], ids=["league", "own algorithm"])
def test_other_kinds_of_run_repeat_exactly(config):
    shutil.copy(ROOT / "examples/a2c.py", ".")
    original = serial(config, **merged(SHORT, dict(stop=dict(env_steps=640))))
    Path("a2c.py").write_text("raise RuntimeError")
    assert repeat().weights_digests == original.weights_digests
    assert diff()["config"] == {}


def test_a_repeat_starts_from_the_originals_copy_of_the_weights():
    serial(PPO, "teacher", **SHORT)
    original = serial(PPO, init_from="teacher", **SHORT)
    library.resume("teacher", overrides={"stop.env_steps": 384}, check=False)
    assert repeat().weights_digests == repeat().weights_digests == original.weights_digests
    repeat(run_dir="newer", overrides={"init_from": "teacher"})
    assert list(diff("run", "newer")["data"]) == ["init_from"]
    repeat(run_dir="scratch", overrides={"init_from": None})
    assert not input_path(Path("scratch/code"), "init_from").exists()
    input_path(Path("run/code"), "init_from").unlink()
    with pytest.raises(InputError, match="the run's copy of init_from, is missing"):
        repeat(run_dir="lost")


def test_weights_that_are_named_inside_a_dict_are_read_anew(untrained):
    def save(value):
        safetensors.numpy.save_file({"bias": np.float32([value])}, "part.safetensors")

    pretrained = {"policy_head": "part.safetensors"}
    save(1)
    repeat(PPO | SHORT | dict(model=dict(pretrained=pretrained)), "run")
    save(2)
    repeat()
    repeat(run_dir="newer", overrides={"model.pretrained": pretrained})
    copies = [input_path(Path(run, "code"), "model.pretrained.policy_head") for run in ("again", "newer")]
    assert [safetensors.numpy.load_file(path)["bias"].item() for path in copies] == [1, 2]


def test_a_dataset_is_found_from_anywhere_and_must_be_the_same(monkeypatch, tmp_path):
    def write_dataset(path, seed):
        record(tmp_path / "config.py", Path(path), 2, script="random", seed=seed, sample=False)

    Path("config.py").write_text(f"config = {ALGORITHMS['iql']!r}")
    write_dataset("data.h5", seed=0)
    offline = dict(algo=dict(dataset="data.h5"), stop=dict(updates=4), deterministic=True)
    original = serial(ALGORITHMS["iql"], **offline)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_dataset("data.h5", seed=1)
    assert repeat("../run").weights_digests == original.weights_digests
    Path("../data.h5").rename("moved.h5")
    with pytest.raises(InputError, match=r"has changed since it trained: data\.h5.*--set algo\.dataset"):
        repeat("../run", "changed")
    assert (
        repeat("../run", "moved", overrides={"algo.dataset": "moved.h5"}).weights_digests
        == original.weights_digests
    )
    assert diff("../run", "moved")["data"] == {}
    repeat("../run", "changed", overrides={"algo.dataset": "data.h5"})
    assert list(diff("../run", "changed")["data"]) == ["datasets"]


def test_a_run_that_was_resumed_is_repeated_as_it_ended_with_warnings(project, monkeypatch, capsys):
    here = packages.installed_here()
    upgraded = packages.Installed(0, here.versions | {"numpy": "99.0", "new-package": "1.0"})
    with monkeypatch.context() as patch:
        patch.setattr(packages, "installed_here", lambda: upgraded)
        library.resume("run", overrides={"stop.env_steps": 384, "algo.epochs": 1}, check=False)
    assert (repeat().env_steps, RunDir.open("again").config().algo.epochs) == (384, 1)
    warnings, numpy = capsys.readouterr().err, here.versions["numpy"]
    assert "changed in mid-run: algo.epochs from 2 at 256 steps" in warnings
    assert "was restarted from a checkpoint" in warnings
    assert f"numpy ({numpy} then 99.0, {numpy}), new-package (none then 1.0, none)." in warnings
    assert diff()["packages"] == {
        "numpy": [f"{numpy} then 99.0", numpy],
        "new-package": ["none then 1.0", "none"],
    }


@pytest.mark.parametrize("release", ["8d682b5", "b515117"])
def test_a_releases_runs_are_repeated_with_the_settings_that_they_had(release, untrained, tmp_path):
    with tarfile.open(ROOT / f"tests/release/{release}.tar.gz") as archive:
        archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    for run in RunDir.within(Path("runs")):
        repeat(run.path, again := f"again/{run.path.name}")
        found = diff(run.path, again)
        assert (found["code"], "pytest" in found["packages"]) == ({}, False)
        # A user's class may have gained keys from its base class since.
        changed = [
            key for key, (old, _) in found["config"].items() if old is not None or key == "algo.max_lag"
        ]
        assert not (changed if ":" in run.config().algo.name else found["config"]), again
    assert RunDir.open("again/a2c").config().algo.max_lag == 1  # which only its weights recorded
    if release == "b515117":
        with pytest.raises(InputError, match=r"is a search.*best\.py"):
            repeat("asha", "search")
        repeat("asha/trial=001,seed=0", "trial")
        assert {key.partition(".")[0] for key in diff("asha/trial=001,seed=0", "trial")["config"]} == {"tune"}
        assert not RunDir.open("trial").config().is_trial


def test_submit_takes_a_run_and_this_sites_profile(project, monkeypatch):
    Path("profile.toml").write_text('partition = "gpu"\n[cluster]\ninterface = "lo"\n')
    monkeypatch.setenv("HPCRL_PROFILE", "profile.toml")
    repeat()
    assert diff()["config"] == {"cluster.interface": [None, "lo"]}
    monkeypatch.setenv("PATH", "")
    script = in_process("submit", "run", "--run-dir", "queued", "--dry-run", "--no-check").stdout
    assert "#SBATCH --partition=gpu\n" in script
    assert not Path("queued").exists()


def test_diff_shows_code_and_config_without_credentials():
    def source(password, size):
        return f'KEY = "{password}"\nSIZE = {size}\n'

    runs = [
        written(
            env=dict(kwargs=dict(password=password, shape=(size, size))),
            kubernetes=dict(env=dict(MODE=f"private-{size}")),
            files={"maze": source(password, size), **more},
        )
        for password, size, more in [("hunter-one", 3, {}), ("hunter-two", 5, {"extra": "pass\n"})]
    ]
    changed_at(100, runs[1], {"algo.epochs": (4, 2)})
    found = diff(runs[0].path, runs[1].path)
    assert found["config"] == {
        "env.kwargs.password": ["***", "***"],
        "env.kwargs.shape": [{"!tuple": [3, 3]}, {"!tuple": [5, 5]}],
        "kubernetes.env.MODE": ["***", "***"],
    }
    assert found["code"] == {
        "extra.py": "--- /dev/null\n+++ b/extra.py\n@@ -0,0 +1 @@\n+pass\n",
        "maze.py": "--- a/maze.py\n+++ b/maze.py\n@@ -1,2 +1,2 @@\n"
        '-KEY = "***"\n-SIZE = 3\n+KEY = "***"\n+SIZE = 5\n',
    }
    text = in_process("diff", runs[0].path, runs[1].path).stdout
    assert "Config:\n  env.kwargs.password: '***' -> '***'\n  env.kwargs.shape: (3, 3) -> (5, 5)\n" in text
    assert "Data: no difference found\n" in text
    assert found["code"]["maze.py"] in text
    assert "changed in mid-run: algo.epochs from 4 at 100 steps" in text


def test_diff_hides_credentials_that_overlap_span_lines_or_were_replaced():
    key = "-----BEGIN PRIVATE KEY-----\nAAAA\nBBBB\nCCCC\n-----END PRIVATE KEY-----"
    runs = [
        written(
            env=dict(kwargs=dict(password=password, private_key=key, api_key="the-new-one")),
            files={"maze": f'KEY = """{key}"""\nWORD = {password!r}\nAPI = "the-old-one"\n'},
        )
        for password in ["hunter", "hunter\\the-rest"]
    ]
    changed_at(100, runs[0], {"env.kwargs.api_key": ("the-old-one", "the-new-one")})
    lines = diff(runs[0].path, runs[1].path)["code"]["maze.py"].splitlines()[3:]
    assert lines == [" ***", " ***", ' ***"""', "-WORD = '***'", "+WORD = '***'", ' API = "***"']


def test_diff_tells_an_argument_of_none_from_one_that_is_left_out():
    first, second = (written(env=dict(kwargs=kwargs)).path for kwargs in [{}, {"limit": None}])
    assert diff(first, second)["config"]["env.kwargs.limit"] == ["(left out)", None]
    assert diff(second, first)["config"]["env.kwargs.limit"] == [None, "(left out)"]


def test_a_package_whose_metadata_cannot_be_read_does_not_stop_the_record(monkeypatch):
    for name, author in [("latin", b"\xe9"), ("plain", b"e")]:
        Path(f"{name}.egg-info").write_bytes(
            b"Name: %s\nVersion: 1.5\nAuthor: %s\n" % (name.encode(), author)
        )
    monkeypatch.setattr(packages, "_SEARCH_PATH", [str(Path.cwd())])
    assert packages.installed_here.__wrapped__().versions["plain"] == "1.5"
