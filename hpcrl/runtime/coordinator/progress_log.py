"""Turns the events of a learner group and its evaluator into the group's status and metrics."""

import logging
import math
import time
from collections import deque
from collections.abc import Collection

from hpcrl.comm.messages import Evaluated, Event, Finished, Report, Resumed, Saved, Stats, Survived, Warned
from hpcrl.envs.info import is_success, success_rates
from hpcrl.rollout.episodes import UNENDED
from hpcrl.store.metrics import MetricsWriter, Row
from hpcrl.store.record import Progress, Record
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

_RECENT_SECONDS = 10.0
_RECENT_EVALUATIONS = 256
_MAX_WARNINGS = 20
_TIMES = "seconds/"  # the prefix of timing statistics, which are left out of the metrics
_LONG_EPISODE = 2400  # steps; over two episodes of most benchmarks, as the first may not count
_NO_EPISODE = (
    "No training episode has ended yet, so there is no return; the metric reward_per_step shows the "
    "progress. If the task never ends, set env.max_episode_steps."
)


def note_incident(record: Record, text: str) -> None:
    """Logs a fault that the run survives, and keeps its first line for `hpcrl status`."""
    log.warning(text)
    record.note(text.partition("\n")[0].removesuffix(" Its log ends:"))


class ProgressLog:
    """The writer of one learner group's part of status.json, and of its training and evaluation curves."""

    def __init__(self, owner: Owner, group: str, envs: int) -> None:
        """`envs` is the number of envs that feed the group."""
        self._owner, self._group, self._envs = owner, group, envs
        self.record = owner.record.groups[group]
        self._writer: MetricsWriter | None = None
        self._rows: list[Row] = []
        self.reset()

    def reset(self) -> None:
        """Clears what belongs to one attempt. It is called before each attempt of the group."""
        self.record.steps_per_second = 0.0
        self.training = False
        self.finished: Finished | None = None
        self.evaluated_steps = -1
        self._retested_steps = -1
        self._recent: deque[Report] = deque()
        self._unwritten = Stats()
        self._logged: dict[str, float] = {}  # by a controller, for the next row of the training curve
        self._has_written_logged = False
        self._row = Progress()  # of the latest row of the training curve

    def on_event(self, event: Event) -> None:
        match event:
            case Resumed(checkpoint):
                self._resumed(checkpoint)
                self.record.turn_taking = event.turn_taking
            case Report():
                self._reported(event)
            case Saved():
                self._note_checkpoint(event)
                self.record.checkpoint_time = time.time()
                log.info("Saved a checkpoint at %s.", event.progress)
            case Evaluated():
                self._evaluated(event)
            case Finished():
                self._finished(event)
            case Warned(text):
                self.warn(text)
            case Survived(text):
                note_incident(self._owner.record, text)

    def warn(self, text: str) -> None:
        if text not in self._owner.record.warnings:
            log.warning(text)
            self._owner.record.warnings = [*self._owner.record.warnings, text][-_MAX_WARNINGS:]

    def _resumed(self, checkpoint: Saved | None) -> None:
        record = self.record
        self._row = record.progress = checkpoint.progress if checkpoint else Progress()
        self._writer = self._writer or MetricsWriter(self._owner.run.metrics, self._group, self._owner.fence)
        self._rows = self._writer.roll_back(self._row if checkpoint else None)
        returns = {row["kind"]: row["return"] for row in self._rows if "return" in row}
        record.train_return, record.eval_return = returns.get("train"), returns.get("eval")
        self._successes = {(row["kind"], name) for row in self._rows for name in row if is_success(name)}
        self.evaluated_steps = max((row["env_steps"] for row in self.rows("eval")), default=-1)
        self._retested_steps = max((row["env_steps"] for row in self.rows("retest")), default=-1)
        self._note_checkpoint(checkpoint)
        record.restarts += checkpoint is not None
        self.training = True
        log.info(
            f"Continuing from the checkpoint at {self._row}." if checkpoint else "Training from the start."
        )

    def _finished(self, finished: Finished) -> None:
        self.finished = finished
        if finished.is_saved:
            self._write_row(is_last=True)
        else:
            self.record.progress = self.record.checkpoint or Progress()
            log.info(
                "The stop cannot wait for this iteration, so a resume goes on from %s.", self.record.progress
            )

    def _note_checkpoint(self, checkpoint: Saved | None) -> None:
        self.record.checkpoint = checkpoint.progress if checkpoint else None
        self.record.replay_size = checkpoint.replay_size if checkpoint else None
        self.record.weights_digests = checkpoint.weights_digests if checkpoint else []

    def _reported(self, report: Report) -> None:
        record, progress = self.record, report.progress
        record.progress, record.replay_size = progress, report.replay_size
        record.player = report.player or record.player
        self._recent.append(report)
        while len(self._recent) > 2 and progress.seconds - self._recent[0].progress.seconds > _RECENT_SECONDS:
            self._recent.popleft()
        record.steps_per_second = _rate(self._recent[0].progress, progress)
        recent = Stats()
        for one in self._recent:
            recent.merge(one.stats)
        record.time_shares = self._time_shares(recent)
        record.policy_lag = recent.means().get("policy_lag", record.policy_lag)
        record.train_return = Stats(report.stats).means().get("return", record.train_return)
        if record.train_return is None and 0 < self._envs * _LONG_EPISODE < progress.env_steps:
            self.warn(_NO_EPISODE)
        elif record.train_return is not None and _NO_EPISODE in self._owner.record.warnings:
            self._owner.record.warnings.remove(_NO_EPISODE)
        self._unwritten.merge(report.stats)
        if report.ends_row:
            self._write_row()

    def _time_shares(self, stats: Stats) -> dict[str, float]:
        """Returns each activity's share of the ranks' time, or of the collectors' time for `collecting`."""
        seconds = {
            name.removeprefix(_TIMES): total for name, (total, _) in stats.items() if name.startswith(_TIMES)
        }
        if not (whole := seconds.get("all")):
            return {}
        shares = {name: seconds.get(name, 0.0) / whole for name in ("waiting", "allreduce", "saving")}
        shares |= {name: seconds[name] / whole for name in ("stepping", "evaluating") if name in seconds}
        shares["learning"] = 1 - sum(shares.values())
        collectors = max(1, sum(role.kind == "collector" for role in self._owner.record.roles))
        ranks = max(1, sum(role.kind == "learner" for role in self._owner.record.roles))
        shares["collecting"] = seconds.get("collecting", 0.0) / collectors / (whole / ranks)
        return {name: round(min(max(share, 0.0), 1.0), 3) for name, share in shares.items()}

    def rows(self, kind: str) -> list[Row]:
        """Returns the rows of that kind, less the evaluations that `forget_evaluations` has dropped."""
        return [row for row in self._rows if row["kind"] == kind]

    def forget_evaluations(self, wanted: Collection[int]) -> None:
        """Drops old evaluations from memory, except those at the `wanted` env steps.

        Training rows thin out as a run grows, but these would fill the memory.
        """
        old = {row["env_steps"] for row in self.rows("eval")[:-_RECENT_EVALUATIONS]}.difference(wanted)
        self._rows = [row for row in self._rows if row["kind"] != "eval" or row["env_steps"] not in old]

    def log(self, values: dict[str, float], row: Row | None = None) -> None:
        """Adds a controller's values to one of `rows`, or else to the training rows until the next call.

        If no row comes before the next call, they go into the first one after it.
        """
        if row is None:
            self._logged = values if self._has_written_logged else self._logged | values
            self._has_written_logged = False
        elif self._writer and values:
            self._writer.amend(row, values)

    def _write_row(self, *, is_last: bool = False) -> None:
        """Writes a row if the env steps have grown. Otherwise the last row gets what was logged since."""
        progress = self.record.progress
        if self._writer and progress.env_steps > self._row.env_steps:
            values = {
                name: mean for name, mean in self._unwritten.means().items() if not name.startswith(_TIMES)
            }
            values |= success_rates(self._unwritten) | {"steps_per_second": _rate(self._row, progress)}
            self._add("train", progress, values | self._logged)
            self._row, self._unwritten, self._has_written_logged = progress, Stats(), True
        elif is_last and self._logged and not self._has_written_logged and (rows := self.rows("train")):
            self.log(self._logged, rows[-1])
            self._has_written_logged = True

    def _add(self, kind: str, progress: Progress, values: dict[str, float]) -> None:
        """Writes a row. A success rate that earlier rows had is 0 if episodes ended and none gave its key."""
        assert self._writer
        curve = "eval" if kind == "retest" else kind
        self._successes |= {(curve, name) for name in values if is_success(name)}
        known = [name for its_curve, name in self._successes if its_curve == curve and name not in values]
        failures = {name: 0.0 for name in known if name.rpartition("episode/")[0] + "return" in values}
        self._rows.append(self._writer.add(kind, progress, values | failures))

    def _evaluated(self, result: Evaluated) -> None:
        if not self._writer:
            return
        values = {"return": result.mean_return, "return_std": result.return_std} | result.values
        if any(math.isnan(value) for name, value in values.items() if name.rpartition("/")[2] == "return"):
            self.warn(UNENDED)
        if result.order.is_retest:
            self._retested_steps = result.progress.env_steps
            self._add("retest", result.progress, values)
            log.info("Retest of the weights at %s: mean return %.6g.", result.progress, result.mean_return)
        else:
            self.record.eval_return, self.evaluated_steps = result.mean_return, result.progress.env_steps
            self._add("eval", result.progress, values)
            log.info("Evaluation at %s: mean return %.6g.", result.progress, result.mean_return)

    @property
    def is_retested(self) -> bool:
        """Returns whether the weights that were evaluated last have had a retest."""
        return self._retested_steps == self.evaluated_steps

    @property
    def spent_budget(self) -> str | None:
        """Returns which stop rule on steps, updates or seconds the ranks have met, or None."""
        return self.finished.reason if self.finished and self.finished.cause == "budget" else None

    def flush(self) -> None:
        """Writes the rows that the events have added."""
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _rate(earlier: Progress, later: Progress) -> float:
    seconds = later.seconds - earlier.seconds
    return round((later.env_steps - earlier.env_steps) / seconds, 1) if seconds > 0 else 0.0
