"""Turns what a learner group and its evaluator report into its status and its curves."""

import logging
import time
from collections import deque

from hpcrl.comm.messages import Evaluated, Event, Finished, Report, Resumed, Saved, Tally, Warned
from hpcrl.config import Config
from hpcrl.errors import RunError
from hpcrl.store.metrics import Curves
from hpcrl.store.record import GroupRecord, Progress
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

_RECENT_SECONDS = 10.0
_MAX_WARNINGS = 20
_TIMES = "seconds/"  # begins the names of a tally that are no part of the curves


class Journal:
    def __init__(self, owner: Owner, config: Config, group: str) -> None:
        self._owner = owner
        self._config = config
        self._group = group
        self.record = owner.record.groups.setdefault(group, GroupRecord())
        self._curves: Curves | None = None
        self.goal_met: str | None = None
        self._notable = False  # something has happened that `status` should show at once
        self._reset()

    def _reset(self) -> None:
        self.training = False
        self.finished: Finished | None = None
        self.evaluated_steps = -1
        self._recent: deque[Report] = deque()
        self._unwritten = Tally()
        self._row = Progress()  # of the latest row of the training curve

    def take_news(self) -> bool:
        notable, self._notable = self._notable, False
        return notable

    def starting(self, last_fault: str, *, counts: bool) -> None:
        """Called before each start of the group. A crash loop ends here."""
        limit = self._config.coordinator.max_fruitless_starts
        if counts and self.record.fruitless_starts >= limit:
            raise RunError(
                f"The learners started {limit} times without reaching a new checkpoint "
                f"(coordinator.max_fruitless_starts). {last_fault}"
            )
        self.record.fruitless_starts += counts
        self.record.steps_per_second, self._notable = 0.0, True
        self._reset()

    def hear(self, event: Event) -> None:
        match event:
            case Resumed(checkpoint):
                self._resumed(checkpoint)
            case Report():
                self._reported(event)
            case Saved():
                self._write_row()
                self._note_checkpoint(event)
                self.record.checkpoint_time, self.record.fruitless_starts = time.time(), 0
                log.info("Saved a checkpoint at %s.", event.progress)
            case Evaluated():
                self._evaluated(event)
            case Finished():
                self.finished = event
                if event.cause == "budget":  # it may start again and again while other groups finish
                    self.record.fruitless_starts = 0
            case Warned(text) if text not in self._owner.record.warnings:
                log.warning(text)
                self._owner.record.warnings = [*self._owner.record.warnings, text][-_MAX_WARNINGS:]
        self._notable |= not isinstance(event, Report)

    def _resumed(self, checkpoint: Saved | None) -> None:
        record = self.record
        self.close()
        self._row = record.progress = checkpoint.progress if checkpoint else Progress()
        self._curves = Curves(
            self._owner.run.metrics, self._group, self._owner.fence, self._row if checkpoint else None
        )
        returns = {row["kind"]: row["return"] for row in self._curves.kept if "return" in row}
        record.train_return, record.eval_return = returns.get("train"), returns.get("eval")
        evaluated = [row["env_steps"] for row in self._curves.kept if row["kind"] == "eval"]
        self.evaluated_steps = max(evaluated, default=-1)
        self._note_checkpoint(checkpoint)
        record.restarts += checkpoint is not None
        self.training = True
        log.info(
            f"Continuing from the checkpoint at {self._row}." if checkpoint else "Training from the start."
        )

    def _note_checkpoint(self, checkpoint: Saved | None) -> None:
        self.record.checkpoint = checkpoint.progress if checkpoint else None
        self.record.replay_size = checkpoint.replay_size if checkpoint else None
        self.record.weights_digests = checkpoint.weights_digests if checkpoint else []

    def _reported(self, report: Report) -> None:
        record, progress = self.record, report.progress
        self._notable |= record.progress.updates == 0 < progress.updates
        record.progress, record.replay_size = progress, report.replay_size
        self._recent.append(report)
        while len(self._recent) > 2 and progress.seconds - self._recent[0].progress.seconds > _RECENT_SECONDS:
            self._recent.popleft()
        record.steps_per_second = _rate(self._recent[0].progress, progress)
        recent = Tally()
        for one in self._recent:
            recent.merge(one.tally)
        record.time_shares = self._time_shares(recent)
        record.policy_lag = recent.means().get("policy_lag", record.policy_lag)
        record.train_return = Tally(report.tally).means().get("return", record.train_return)
        self._unwritten.merge(report.tally)
        # Rows thin out as a run grows: one a second at first, one a minute after some hours.
        if progress.seconds - self._row.seconds >= min(max(0.9, progress.seconds / 200), 60):
            self._write_row()

    def _time_shares(self, tally: Tally) -> dict[str, float]:
        """Of the ranks' time, and for `collecting`, of the collectors'."""
        seconds = {
            name.removeprefix(_TIMES): total for name, (total, _) in tally.items() if name.startswith(_TIMES)
        }
        if not (whole := seconds.get("all")):
            return {}
        shares = {name: seconds.get(name, 0.0) / whole for name in ("waiting", "allreduce", "saving")}
        shares["learning"] = 1 - sum(shares.values())
        collectors = max(1, sum(role.kind == "collector" for role in self._owner.record.roles))
        ranks = max(1, sum(role.kind == "learner" for role in self._owner.record.roles))
        shares["collecting"] = seconds.get("collecting", 0.0) / collectors / (whole / ranks)
        return {name: round(min(max(share, 0.0), 1.0), 3) for name, share in shares.items()}

    def _write_row(self) -> None:
        progress = self.record.progress
        if self._curves and progress.env_steps > self._row.env_steps:
            values = {
                name: mean for name, mean in self._unwritten.means().items() if not name.startswith(_TIMES)
            }
            self._curves.add("train", progress, {**values, "steps_per_second": _rate(self._row, progress)})
            self._row, self._unwritten = progress, Tally()

    def _evaluated(self, result: Evaluated) -> None:
        if not self._curves or result.progress.env_steps <= self.evaluated_steps:
            return
        self.record.eval_return, self.evaluated_steps = result.mean_return, result.progress.env_steps
        self._curves.add(
            "eval", result.progress, {"return": result.mean_return, "return_std": result.return_std}
        )
        log.info("Evaluation at %s: mean return %.6g.", result.progress, result.mean_return)
        goal = self._config.stop.eval_return
        if goal is not None and result.mean_return >= goal and not self.goal_met:
            self.goal_met = (
                f"reached stop.eval_return ({goal:g}) with {result.mean_return:.6g} "
                f"at {result.progress.env_steps:,} env steps"
            )

    @property
    def completion(self) -> str | None:
        """The stop rule that was met, if one was."""
        spent = self.finished.reason if self.finished and self.finished.cause == "budget" else None
        return self.goal_met or spent

    @property
    def awaits_evaluation(self) -> bool:
        evaluating = self.finished is not None and self.finished.evaluating
        return evaluating and self.evaluated_steps < self.record.progress.env_steps

    def close(self) -> None:
        if self._curves:
            self._curves.close()
            self._curves = None


def _rate(earlier: Progress, later: Progress) -> float:
    seconds = later.seconds - earlier.seconds
    return round((later.env_steps - earlier.env_steps) / seconds, 1) if seconds > 0 else 0.0
