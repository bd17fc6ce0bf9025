"""Weights through time, `hpcrl clean`, and `hpcrl sync` with the trackers' real clients."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

import hpcrl as library
from harness import DQN, HPCRL, PPO, Terminal, hpcrl, in_process, serial, until
from hpcrl import InputError
from hpcrl.results.trackers.base import RunInfo
from hpcrl.results.trackers.weights_and_biases import WandbRun
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.rundir import RunDir

EVALUATED = PPO | dict(eval=dict(every_steps=128, episodes=1))


def train_to(steps, run_dir="run", **overrides):
    return library.resume(run_dir, overrides={"stop.env_steps": steps, **overrides}, check=False)


def store_of(run_dir="run"):
    return Checkpoints(RunDir(Path(run_dir)).checkpoints("main"))


def test_kept_weights_are_those_of_their_step_and_roll_back_with_the_run():
    serial(PPO, checkpoint=dict(keep_every_steps=200), stop=dict(env_steps=256))
    early = library.load_policy("run").model.state_dict()
    train_to(640)
    assert list(store_of().kept()) == [0, 256, 512, 640]
    torch.testing.assert_close(library.load_policy("run", at=200).model.state_dict(), early, atol=0, rtol=0)
    for at, steps in ("0", 0), ("4e2", 512), ("512", 512):
        assert (
            json.loads(in_process("eval", "run", "--at", at, "--episodes", 1, "--json").stdout)["env_steps"]
            == steps
        )
    for at in 300, 800:
        with pytest.raises(InputError, match="nearest are at: 0, 256, 512, 640"):
            library.load_policy("run", at=at)

    for number in store_of().numbers()[:-1]:  # as if the run had been killed before it saved again
        shutil.rmtree(store_of().folder / f"{number:06d}")
    train_to(384)
    assert list(store_of().kept()) == [0, 256]


def test_clean_says_what_goes_and_keeps_the_results():
    for name, base in ("dqn", DQN), ("ppo", PPO):
        serial(base, f"runs/{name}", checkpoint=dict(keep_every_steps=128), stop=dict(env_steps=256))
        train_to(512, f"runs/{name}")
    before = library.load_policy("runs/dqn").evaluate(2), library.metrics("runs")
    said = in_process("clean", "runs", "--dry-run").stdout
    assert [line.split()[-1] for line in said.splitlines()[1:3]] == ["no", "yes"]
    terminal = Terminal(*HPCRL, "clean", "runs")
    assert "can never be resumed" in terminal.expect("Delete these files?")
    terminal.type("n\n")
    assert (terminal.wait(), len(store_of("runs/dqn").numbers()) > 1, any(Path().rglob("replay/*"))) == (
        0,
        True,
        True,
    )

    assert "Freed" in in_process("clean", "runs", "--yes").stdout
    assert [len(store_of(f"runs/{name}").numbers()) for name in ("dqn", "ppo")] == [1, 1]
    assert not any(Path().rglob("replay/*"))
    assert (library.load_policy("runs/dqn").evaluate(2), library.metrics("runs")) == before
    assert library.load_policy("runs/dqn", at=128).env_steps == 128
    assert [status.state for status in library.status("runs")] == ["completed"] * 2
    assert "nothing to delete" in in_process("clean", "runs").stdout
    assert train_to(640, "runs/ppo").env_steps == 640
    with pytest.raises(InputError, match="deleted the replay"):
        train_to(640, "runs/dqn")


@pytest.fixture
def trackers(monkeypatch, tmp_path):
    for name, value in dict(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_CACHE_DIR=tmp_path / "cache",
        WANDB_CONFIG_DIR=tmp_path / "cache",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_TRACKING_URI=(tmp_path / "store").as_uri(),
    ).items():
        monkeypatch.setenv(name, str(value))


def in_mlflow(*names):
    """The config and the (step, value) pairs of each named metric, of the store's only run."""
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("hpcrl").experiment_id])
    curves = [
        [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, name)] for name in names
    ]
    return run.data.params["algo.name"], curves


def wandb_records():
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path("wandb").glob("offline-run-*/*.wandb")
    # The file is a LevelDB log: blocks of 32 KiB, with a header of 7 bytes before each piece of a record.
    data, at, pieces, records = path.read_bytes(), 7, b"", []
    while at < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            records, pieces = [*records, Record.FromString(pieces)], b""
    return records


def in_wandb(*names):
    records = wandb_records()

    def values(items):
        return {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}

    rows = [values(one.history.item) for one in records if one.HasField("history")]
    config = {key: value for one in records for key, value in values(one.config.update).items()}
    return config["algo"]["name"], [
        [(row["env_steps"], row[name]) for row in rows if name in row] for name in names
    ]


def own_curves(run_dir):
    return "ppo", [
        [(row["env_steps"], row[name]) for row in library.metrics(run_dir, kind) if name in row]
        for kind, name in (("train", "loss"), ("eval", "return"))
    ]


@pytest.mark.parametrize(("tracker", "read"), [("mlflow", in_mlflow), ("wandb", in_wandb)])
def test_one_run_is_one_tracker_run_without_doubled_or_undone_rows(trackers, tracker, read):
    serial(EVALUATED, stop=dict(env_steps=256))
    with Path("run/metrics/main.jsonl").open(
        "a"
    ) as file:  # as a run leaves it that is killed before it saves
        print(
            json.dumps(dict(kind="train", time=1.0, env_steps=300, updates=9, seconds=9.0, loss=123.0)),
            file=file,
        )
    assert "1 more are newer" in hpcrl("sync", "run", "--to", tracker).stdout
    train_to(512, **{"algo.clip": 0.3})
    for _ in range(2):
        for folder in list(Path("wandb").glob("offline-run-*")):  # as W&B names a second one within a second
            folder.rename(f"{folder}-1")
        hpcrl("sync", "run", "--to", tracker)
    assert read("train/loss", "eval/return") == own_curves("run")
    assert [steps for steps, _ in own_curves("run")[1][1]] == [128, 256, 384, 512]


def test_wandb_is_told_that_a_run_has_finished_only_if_it_completed(trackers):
    import wandb

    told = {}
    try:
        for state in "running", "stopped", "failed", "completed":
            WandbRun(RunInfo("id", "name", "group", {}, state), None).close()
            records = wandb_records()
            (end,) = [record.exit for record in records if record.HasField("exit")]
            summary = {item.key: item.value_json for record in records for item in record.summary.update}
            told[json.loads(summary["hpcrl/state"])] = end.exit_code
    finally:
        wandb.teardown()  # its service is a process
    assert told == dict(running=255, stopped=255, failed=1, completed=0)


def test_a_run_that_fell_behind_its_tracker_is_not_mixed_into_it(trackers):
    serial(EVALUATED, stop=dict(env_steps=128))
    shutil.copytree("run", "older")
    train_to(256)
    in_process("sync", "run", "--to", "mlflow")
    assert "another --project" in hpcrl("sync", "older", "--to", "mlflow", expect=1).stderr


@pytest.mark.slow
def test_sync_follows_a_live_run_through_a_kill_and_python_stops_it(trackers, run):
    run.write(EVALUATED).start("--no-check").progressed()
    assert "is running" in run.command("clean", expect=2).stderr
    with Path("sync.txt").open("w") as output:
        follower = subprocess.Popen([*HPCRL, "sync", run.path, "--to", "mlflow", "--follow"], stdout=output)
    try:
        until(lambda: "sent" in Path("sync.txt").read_text())
        psutil.Process(run.role("learner-0").pid).kill()
        run.until(lambda status: status.restarts)
        run.progressed()
        with pytest.raises(TimeoutError, match="still running"):
            library.wait(run.path, timeout=0)
        assert library.stop(run.path).state == library.wait(run.path).state == "stopped"
        assert follower.wait(120) == 0
    finally:
        follower.kill()
    assert in_mlflow("train/loss", "eval/return") == own_curves(run.path)
