"""This module implements `TrackerRun` for Weights & Biases."""

import os
import shutil
from pathlib import Path

from hpcrl.core.errors import require
from hpcrl.results.trackers.base import RunInfo, TrackerRun, values_of
from hpcrl.store.metrics import Row
from hpcrl.store.record import LIVE_STATES

_EXIT_CODES = {"completed": 0, "failed": 1}
_INTERRUPTED = 255  # what W&B's own client reports after Ctrl-C


class WandbRun(TrackerRun):
    """A W&B run with the id of the hpcrl run.

    Offline, W&B cannot resume a run. So each sync writes all rows, and then removes the earlier folder.
    """

    def __init__(self, info: RunInfo, project: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = require("wandb", "wandb", "Syncing to W&B")
        # This machine is not the one that trained, so nothing about it is recorded.
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
            x_update_finish_state=info.state not in LIVE_STATES,  # an offline folder does not keep this
        )
        self._run = run = wandb.init(
            id=info.id,
            project=project or os.environ.get("WANDB_PROJECT", "hpcrl"),
            name=info.name,
            group=info.group,
            resume="allow",
            settings=settings,
        )
        run.config.update(info.config, allow_val_change=True)
        run.define_metric("*", step_metric="env_steps")
        run.summary["hpcrl/state"] = info.state
        self._exit_code = _EXIT_CODES.get(info.state, _INTERRUPTED)
        self._folder = Path(run.dir).parent
        self.place = str(self._folder) if run.offline else run.url

    def last_time(self, kind: str) -> float | None:
        return None if self._run.offline else self._run.summary.get(f"{kind}/time")

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log({"env_steps": row["env_steps"], **values_of(row)})

    def close(self) -> None:
        pattern = f"offline-run-*-{self._run.id}*"  # a second sync within one second gets a suffix
        earlier = list(self._folder.parent.glob(pattern)) if self._run.offline else []
        self._run.finish(exit_code=self._exit_code)
        for folder in earlier:
            if folder != self._folder:
                shutil.rmtree(folder)
