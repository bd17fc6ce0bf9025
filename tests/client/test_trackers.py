"""What `hpcrl sync` sends, with MLflow's own client and file store."""

import json
import math
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness import PPO, in_process, serial, toy
from hpcrl.cli import app


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    return mlflow.MlflowClient()


def test_an_interrupted_sync_goes_on_with_each_point_once_and_no_credential(client, monkeypatch):
    from mlflow.store.tracking.file_store import FileStore

    serial(PPO, env=toy("Echo"), stop=dict(env_steps=128))
    config = json.loads(Path("run/config.json").read_text())
    config["env"]["kwargs"] |= dict(api_key="FAKE-1", url="http://me:FAKE-2@localhost")
    Path("run/config.json").write_text(json.dumps(config))
    rows = [("eval", 64, 1.0), ("eval", 128, None), ("retest", 128, 2.0)]
    with Path("run/metrics/main.jsonl").open("w") as file:
        for kind, steps, value in rows:
            row = dict(kind=kind, time=float(steps), env_steps=steps, updates=0, seconds=1.0)
            print(json.dumps(row | {"return": value}), file=file)

    write = FileStore._log_run_metric

    def interrupted(store, run, metric):
        if (metric.key, metric.step) == ("eval/time", 128):
            raise OSError("interrupted")
        write(store, run, metric)

    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "_log_run_metric", interrupted)
        assert CliRunner().invoke(app, ["sync", "run", "--to", "mlflow"]).exit_code == 1
    for _ in range(2):
        in_process("sync", "run", "--to", "mlflow")

    (run,) = client.search_runs([client.get_experiment_by_name("hpcrl").experiment_id])
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    for key, points in histories.items():
        assert [point.step for point in points] == ([64, 128] if key.startswith("eval/") else [128])
    assert math.isnan(histories["eval/return"][1].value)
    assert histories["retest/return"][0].value == 2
    assert run.data.params["env.kwargs.url"] == "http://***@localhost"
    assert not [path for path in Path("mlruns").rglob("*") if path.is_file() and b"FAKE" in path.read_bytes()]
