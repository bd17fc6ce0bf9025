"""What a start does with a run whose code or data has changed."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcrl as library
from harness import PPO, configured, in_process, serial
from hpcrl import InputError
from hpcrl.results.experiments import history
from hpcrl.store import digests
from hpcrl.store.rundir import RunDir

PAYING = """from toys import Echo
def make():
    return Echo(pay={})
"""


@pytest.fixture(autouse=True)
def _project():
    config = PPO | dict(env=dict(factory="paying:make"), stop=dict(env_steps=128))
    Path("config.py").write_text(f"config = {config}")
    Path("paying.py").write_text(PAYING.format(1))


def run(**overrides):
    return library.run("config.py", run_dir="run", overrides=overrides, serial=True, check=False)


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def edit_json(path, change):
    data = json.loads(Path(path).read_text())
    change(data)
    Path(path).write_text(json.dumps(data))


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_completed_run_is_done_only_while_its_code_means_the_same(has_digests):
    first = run()
    if not has_digests:
        edit_json("run/run.json", lambda data: data["origins"][0].update(code_digest=None, data_digest=None))
    before = files()
    Path("paying.py").write_text('"""Pays."""\n' + PAYING.format("(\n1  # a step\n)"))
    assert run() == first
    Path("paying.py").write_text(PAYING.format(100))
    for start in (
        run,
        lambda: run(**{"stop.env_steps": 256}),
        lambda: library.submit("config.py", run_dir="run", check=False),
    ):
        with pytest.raises(
            InputError, match=r"its code has changed since: paying\.py\. .* another --run-dir"
        ):
            start()
    assert files() == before
    assert library.resume("run", overrides={"stop.env_steps": 256}, check=False).env_steps == 256
    assert Path("run/code/paying.py").read_text() == PAYING.format(1)


def test_a_sweep_with_changed_code_starts_none_of_its_runs():
    flags = ["run", "config.py", "--serial", "--no-check", "--run-dir", "sweep", "--seeds"]
    in_process(*flags, "1")
    Path("paying.py").write_text(PAYING.format(100))
    with pytest.raises(InputError, match="seed=1 has completed, but its code"):
        in_process(*flags, "0-1")
    assert [path.name for path in Path("sweep").iterdir()] == ["seed=1"]


def test_a_failed_run_goes_on_with_corrected_code(capsys):
    run()
    edit_json("run/status.json", lambda data: data.update(state="failed"))
    Path("paying.py").write_text(PAYING.format(100))
    assert run(**{"stop.env_steps": 256}).env_steps == 256
    assert "that other code made, as this has changed: paying.py." in capsys.readouterr().err
    assert Path("run/code/paying.py").read_text() == PAYING.format(100)


def test_named_weights_may_go_but_not_change():
    serial(PPO, "source", stop=dict(updates=1))
    first = serial(PPO, init_from="source", stop=dict(updates=1))
    assert serial(PPO, init_from="source", stop=dict(updates=1)) == first
    serial(PPO, "source", stop=dict(updates=2))
    with pytest.raises(InputError, match=r"its data has changed since: source \(init_from\)"):
        serial(PPO, init_from="source", stop=dict(updates=1))
    Path("source").rename("elsewhere")
    assert serial(PPO, init_from="source", stop=dict(updates=1)) == first


def write_dataset(action):
    with h5py.File("data.h5", "w") as file:
        file["observations"] = np.zeros((64, 4), np.float32)
        file["actions"] = np.full(64, action)
        file["rewards"] = np.ones(64)
        file["terminals"] = np.arange(64) % 8 == 7


def test_a_run_neither_counts_as_done_nor_goes_on_with_a_changed_dataset():
    cloning = PPO | dict(
        algo=dict(name="bc", dataset="data.h5", batch_steps=32, batch_size=32), stop=dict(updates=1)
    )
    write_dataset(0)
    first = serial(cloning)
    Path("data.h5").rename("first.h5")
    assert serial(cloning) == first
    write_dataset(1)
    with pytest.raises(InputError, match=r"its data has changed since: data\.h5"):
        serial(cloning)
    with pytest.raises(InputError, match=r"has changed since it last trained: data\.h5"):
        library.resume("run", overrides={"stop.updates": 2}, check=False)
    Path("first.h5").replace("data.h5")
    assert library.resume("run", overrides={"stop.updates": 2}, check=False).updates == 2


def test_every_byte_of_a_large_dataset_counts(monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK", 4)
    config = configured(PPO | dict(algo=dict(name="bc", dataset="data.h5")))
    place = Path("code"), config, Path()
    unreadable = digests.data_digest(*place)
    Path("data.h5").write_bytes(bytes(4096))
    whole, sampled = digests.data_digest(*place), digests._files_digest([Path("data.h5")], digests._blocks)
    for recorded in whole, sampled, unreadable, None:
        assert not digests.has_other_datasets([recorded], *place)
    Path("data.h5").write_bytes(bytes(9) + b"!" + bytes(4086))
    os.utime("data.h5", (0, 0))
    assert digests._files_digest([Path("data.h5")], digests._blocks) == sampled
    assert digests.has_other_datasets([whole, unreadable], *place)


def test_an_unused_class_changes_nothing_but_another_precision_or_evaluation_is_refused():
    first = run()
    Path("paying.py").write_text(PAYING.format(1) + "class Harder(Echo):\n    pass\n")
    assert run() == first
    for key, value in ("learner.precision", "bf16"), ("eval.max_episode_steps", 3):
        with pytest.raises(InputError, match=f"completed without this change: {key}"):
            run(**{key: value})
    Path("paying.py").write_text(PAYING.format(1) + "class Echo:\n    pass\n")
    with pytest.raises(InputError, match="its code has changed"):
        run()


def test_a_run_that_failed_before_any_checkpoint_is_of_the_corrected_code_alone():
    Path("paying.py").write_text(PAYING.format("1 / 0"))
    with pytest.raises(library.RunError):
        run()
    Path("paying.py").write_text(PAYING.format(1))
    run()
    assert "+" not in history(RunDir.open("run"))["code"]
