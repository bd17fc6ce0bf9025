"""This module implements `TrackerRun` for MLflow."""

import itertools
import math
import os
import re

from hpcrl.config.changes import flat
from hpcrl.core.errors import require
from hpcrl.results.trackers.base import RunInfo, TrackerRun, values_of
from hpcrl.store.metrics import Row

_ID_TAG = "hpcrl.id"
_STATUS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_MAX_METRICS, _MAX_PARAMS, _MAX_TEXT = 1000, 100, 5000  # what MLflow takes in one request, and in one value


class MlflowRun(TrackerRun):
    """An MLflow run that has the id of the hpcrl run as a tag."""

    def __init__(self, info: RunInfo, project: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = require("mlflow", "mlflow", "Syncing to MLflow")
        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        client, name = self._client, project or os.environ.get("MLFLOW_EXPERIMENT_NAME", "hpcrl")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{info.id}'")
        tags = {_ID_TAG: info.id, "hpcrl.group": info.group}
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=info.name)
        self._id, self._latest = run.info.run_id, run.data.metrics
        self._state = info.state
        self.place = f"run {self._id} of the experiment {name}"
        self._add_config(info, run.data.params)

    def _add_config(self, info: RunInfo, known: dict[str, str]) -> None:
        """Parameters cannot change in MLflow, so a key that `resume --set` has changed becomes a tag."""
        config = {_key(key): f"{value!s:.{_MAX_TEXT}}" for key, value in flat(info.config).items()}
        new = [self._entities.Param(key, value) for key, value in config.items() if key not in known]
        for start in range(0, len(new), _MAX_PARAMS):
            self._client.log_batch(self._id, params=new[start : start + _MAX_PARAMS])
        for key in [key for key, value in config.items() if known.get(key, value) != value]:
            self._client.set_tag(self._id, f"changed.{key}", config[key])

    def last_time(self, kind: str) -> float | None:
        return self._latest.get(f"{kind}/time")

    def add(self, rows: list[Row]) -> None:
        metric = self._entities.Metric
        each, kinds = [], set()
        for row in rows:
            values = {_key(name): value for name, value in values_of(row).items()}
            if row["kind"] not in kinds:  # a killed sync may have left the first row half written
                kinds.add(row["kind"])
                values = {key: value for key, value in values.items() if not self._has(key, value, row)}
            time = int(1000 * row["time"])
            each.append([metric(key, value, time, row["env_steps"]) for key, value in values.items()])
        # A request has whole rows, and each row's time comes last.
        size = max(1, _MAX_METRICS // max(map(len, each), default=1))
        for start in range(0, len(each), size):
            self._client.log_batch(self._id, metrics=list(itertools.chain(*each[start : start + size])))

    def _has(self, key: str, value: float, row: Row) -> bool:
        """Returns whether MLflow has this value of the row. Only if it is the latest is the history read."""
        latest = self._latest.get(key)
        if latest is None or not (latest == value or math.isnan(value)):
            return False
        return any(point.step == row["env_steps"] for point in self._client.get_metric_history(self._id, key))

    def close(self) -> None:
        if self._state in _STATUS:
            self._client.set_terminated(self._id, _STATUS[self._state])
        else:
            self._client.update_run(self._id, "RUNNING")


def _key(name: str) -> str:
    """Replaces what MLflow does not allow in a key, which it may use as a path."""
    return "/".join(
        part if part.strip(".") else "_" for part in re.sub(r"[^\w./ -]", "_", name)[:240].split("/")
    )
