"""Holds the controller that scores a trial's run, and applies the search's scheduler to it."""

import json
import logging
import math

import msgspec

from hpcrl.comm.messages import ControllerEvent, Evaluated, Event, Finished, Resumed, Saved, Settings
from hpcrl.config import Config
from hpcrl.config.changes import changes_scores
from hpcrl.config.credentials import hidden
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import stream
from hpcrl.placement import MAIN_GROUP
from hpcrl.runtime.coordinator.controller import Controller
from hpcrl.runtime.coordinator.progress_log import ProgressLog
from hpcrl.search.messages import SEARCH, Reached, Verdict
from hpcrl.search.schedulers import choose_parent, is_pruned, rungs
from hpcrl.search.scores import finite, is_nan, retest_of, score_of
from hpcrl.search.space import algo_settings, optuna, perturbed, require_perturbable
from hpcrl.search.trials import Trial, metric_of, read_trials
from hpcrl.store.files import to_json
from hpcrl.store.rundir import Owner, RunDir
from hpcrl.store.searches import Exploit, SearchDir, TrialRecord, read_trial, snapshot_path, trial_path

log = logging.getLogger(__name__)


class TrialController(Controller):
    """Writes the run's scores to its trial.json, and reads those of the other trials to judge it.

    Decisions do not roll back with a checkpoint, because other trials have acted on them.
    """

    name = SEARCH

    def __init__(self, config: Config, owner: Owner | None) -> None:
        assert config.tune
        self._config, self._tune, self._owner = config, config.tune, owner
        self._kind, _, self._metric = metric_of(config).partition("/")
        self._reached: Reached | None = None  # a comparison that has no verdict yet
        self._verdict: Verdict | None = None
        if self._tune.scheduler == "pbt":
            require_perturbable(config)
        if owner:
            self._search = SearchDir(owner.run.path.parent)
            self._trial = owner.run.patiently(lambda: _trial_of(owner.run))
            changed = [key for one in owner.run.patiently(owner.run.identity).changes for key in one.keys]
            if not self._trial.has_left and any(map(changes_scores, changed)):
                self._trial.has_left = True
                self._save_trial()
            self._is_scored = not self._trial.has_left
            self.goal_met = self._trial.pruned if self._is_scored else None
            if self._tune.scheduler:
                optuna()  # now, as the import could later hold up the heartbeats

    def begin(self, log: ProgressLog) -> None:
        self._log = log

    def order(self, group: str, kind: str) -> Verdict | None:
        return self._verdict if kind == "learner" else None

    def pause_reason(self, group: str) -> str | None:
        return "waiting for the evaluation that the search compares" if self._reached else None

    def on_event(self, group: str, event: Event) -> None:
        if group != MAIN_GROUP:
            return
        if isinstance(event, Resumed):
            self._reached = self._verdict = None
            steps = self._log.record.progress.env_steps
            later = [one.comparison for one in self._trial.exploits if one.env_steps >= steps]
            self._apply_values(min(later, default=math.inf))
        elif isinstance(event, ControllerEvent) and event.controller == SEARCH:
            self._reached = msgspec.convert(event.body, Reached)
        if self._is_scored and isinstance(event, Resumed | Evaluated | Saved | Finished):
            self._update_score(is_last=isinstance(event, Finished) and event.cause == "budget")
        reached = self._reached
        if reached and (self._kind == "train" or self._log.evaluated_steps >= reached.evaluated_steps):
            self._reached = None
            if self._is_scored and reached.comparison > self._trial.judged:
                self._judge(reached)
            self._give_verdict(reached.comparison)

    def save(self) -> None:
        if not self._is_scored or self._kind != "eval":
            return
        score = finite(retest_of(self._log.rows("eval"), self._log.rows("retest"), self._metric))
        if score != self._trial.retest_score:
            self._write(msgspec.structs.replace(self._trial, retest_score=score))  # this may be tried again
            self._trial.retest_score = score

    def _score(self) -> float | None:
        return score_of(self._log.rows(self._kind), self._metric)

    def _update_score(self, *, is_last: bool) -> None:
        score, rows = self._score(), self._log.rows(self._kind)
        # A training metric may come late, as the return of a long episode does.
        if score is None and (rows if self._kind == "eval" else is_last):
            known = sorted({name for row in rows for name in row} - {"format", "kind"})
            raise InputError(
                f"tune.metric is {self._kind}/{self._metric}, for which the run has no value. Its "
                f"{self._kind} metrics are: {', '.join(known) or 'none'}."
            )
        if (finite(score), is_nan(score)) != (self._trial.score, self._trial.is_nan):
            self._take_score(score)
            self._save_trial()

    def _take_score(self, score: float | None) -> None:
        self._trial.score = finite(score)
        self._trial.is_nan = is_nan(score)

    def _save_trial(self) -> None:
        self._write(self._trial)

    def _write(self, trial: TrialRecord) -> None:
        assert self._owner
        self._owner.fence.write(trial_path(self._owner.run), to_json(trial), private=True)

    def _judge(self, reached: Reached) -> None:
        """Writes the score before it reads the others', so one of two runs that tie in time sees both."""
        assert self._owner
        trial, comparison = self._trial, reached.comparison
        self._take_score(self._score())
        trial.scores = trial.scores[: trial.judged] + [trial.score] * (comparison - trial.judged)
        trial.nan_at = [earlier for earlier in trial.nan_at if earlier <= trial.judged]
        if trial.is_nan:
            trial.nan_at += range(trial.judged + 1, comparison + 1)
        self._save_trial()
        trials = self._owner.run.patiently(lambda: read_trials(self._search, self._tune))
        others = [one for one in trials if one.number != trial.number and one.state != "failed"]
        if self._tune.scheduler == "pbt":
            self._exploit(reached, others)
        elif own := next((one for one in trials if one.number == trial.number), None):
            trial.pruned = self.goal_met = own.pruned or self._reason_to_prune(reached, own, others)
        trial.judged = comparison
        self._save_trial()

    def _reason_to_prune(self, reached: Reached, own: Trial, others: list[Trial]) -> str | None:
        """The last of a trial's seeds to reach a rung decides for all, so none has to wait."""
        if own.state == "failed":
            return "pruned, as another seed of its trial has failed"
        for rung in rungs(self._tune, self._trial.judged, reached.comparison):
            if own.is_nan_at(rung):
                return f"pruned at {reached.env_steps:,} env steps, where its score was NaN"
            scores = [its for one in others if (its := one.score_at(rung)) is not None]
            if (score := own.score_at(rung)) is not None and is_pruned(self._tune, score, scores):
                place = 1 + sum(self._tune.sign * (its - score) > 0 for its in scores)
                return (
                    f"pruned at {reached.env_steps:,} env steps, where {score:.6g} was number {place} of "
                    f"{len(scores) + 1}"
                )
        return None

    def _exploit(self, reached: Reached, others: list[Trial]) -> None:
        trial, comparison = self._trial, reached.comparison
        rng = stream(self._config.seed, "population", trial.number, comparison)
        score = math.nan if trial.is_nan else trial.score
        if score is None or not (parent := choose_parent(self._tune, score, comparison, others, rng)):
            return
        theirs = parent.member.trial
        values = perturbed(self._config, theirs.values_before(parent.comparison), rng)
        trial.exploits.append(
            Exploit(comparison, reached.env_steps, theirs.number, parent.comparison, values)
        )
        log.info("Taking the weights of trial %d, with %s.", theirs.number, hidden(values))

    def _give_verdict(self, comparison: int) -> None:
        if self.goal_met:
            return
        exploit = next((one for one in self._trial.exploits if one.comparison == comparison), None)
        if not exploit:
            self._verdict = Verdict(comparison)
            return
        parent = self._search.run(exploit.parent, self._config.seed)
        self._verdict = Verdict(comparison, str(snapshot_path(parent, exploit.parent_comparison)))
        self._apply_values(comparison + 1)

    def _apply_values(self, comparison: float) -> None:
        """Gives the learners the values that hold before that comparison."""
        if self._trial.exploits:
            algo = json.dumps(algo_settings(self._trial.values_before(comparison)))
            self.settings = Settings((self.settings or Settings()).revision + 1, algo)


def _trial_of(run: RunDir) -> TrialRecord:
    """Returns the run's record. A run that has a trial's config but belongs to no search is never scored."""
    if trial := read_trial(run):
        return trial
    if SearchDir.of([run]):
        raise InputError(
            f"{trial_path(run)} is missing or damaged, so the search cannot score this run. Restore it, or "
            "move the run's folder out of the search."
        )
    return TrialRecord(number=0, values={}, has_left=True)
