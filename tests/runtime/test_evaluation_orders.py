"""Which evaluations the coordinator orders and accepts, and which weights it keeps as the best."""

import signal

import numpy as np
import pytest
from gymnasium import spaces

from fake_cluster import START, Cluster
from hpcrl.comm import messages as m
from hpcrl.envs import Spec
from hpcrl.runtime.coordinator import progress_log
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints, File, Manifest
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.metrics import read_rows
from hpcrl.store.record import PlayerState, Progress

SPEC = Spec.of(spaces.Discrete(2), spaces.Discrete(2))


class Evaluating(Cluster):
    def __init__(self, folder, **sections):
        super().__init__(folder, eval=dict(every_steps=1), **sections)
        self.files = EvaluationFiles(self.run, self.owner.fence)

    def falls_due(self, *env_steps):
        for steps in env_steps:
            metadata = weights.Metadata(SPEC, self.config.model_dump(), Progress(steps, 1, 1.0))
            self.files.write(steps, weights.encode({"steps": np.array([steps])}, metadata))
            self.tell("learner-0", m.EvaluationDue(steps))

    @property
    def order(self):
        return self.roles["evaluator"].orders.evaluation

    def answer(self, score, order=None):
        order = order or self.order
        self.tell("evaluator", m.Evaluated(order, Progress(order.env_steps, 1, 1.0), score, 0.0))

    def save(self, steps):
        store, file = Checkpoints(self.run.checkpoints("main")), File("none", 0)
        parts = dict(model=file, trainer=file, shards=[], player_state=PlayerState())
        manifest = Manifest(number=store.next_number(), progress=Progress(steps, 1, 1.0), **parts)
        store.commit(self.owner.fence, manifest, keep=2)

    def resume_from(self, steps):
        """Does what restarted ranks do."""
        self.files.roll_back(steps)
        stored = self.files.steps()
        checkpoint = m.Saved(Progress(steps, 1, 1.0), None, []) if steps else None
        self.tell("learner-0", m.Resumed(checkpoint), *map(m.EvaluationDue, stored))

    @property
    def curve(self):
        rows = read_rows(self.run.metrics, "main")
        return [(row["kind"], row["env_steps"], row["return"]) for row in rows if row["kind"] != "train"]

    @property
    def best(self):
        path = self.run.best_weights("main")
        return weights.decode(path.read_bytes())["steps"].item() if path.exists() else None


def test_a_spent_budget_waits_for_every_evaluation_in_order_and_has_no_retest(tmp_path):
    cluster = Evaluating(tmp_path)
    cluster.train()
    cluster.falls_due(32, 64, 128)
    cluster.tell("learner-0", m.Finished("budget", "done"))
    cluster.advance(2 * START)
    assert (cluster.outcome, cluster.run.record().reason) == (None, "evaluating the last weights")
    for score in 1, 3, 2:
        cluster.answer(score)
    assert (cluster.outcome[:2], cluster.best) == (("completed", "done"), 64)
    assert cluster.curve == [("eval", 32, 1), ("eval", 64, 3), ("eval", 128, 2)]


def test_a_goal_ends_the_curve_and_only_a_retest_follows(tmp_path):
    cluster = Evaluating(tmp_path, stop=dict(eval_return=10))
    cluster.train()
    cluster.falls_due(32, 64, 128)
    first = cluster.order
    cluster.answer(9)
    cluster.answer(99, first)  # as a replaced evaluator may
    assert not cluster.roles["learner-0"].orders.stop
    cluster.answer(10)
    assert (cluster.roles["learner-0"].orders.stop, cluster.order) == (True, None)
    cluster.tell("learner-0", m.Finished("ordered", ""))
    assert (cluster.outcome, cluster.order) == (None, m.Evaluation(1, 64, is_retest=True))
    cluster.answer(4)
    assert cluster.outcome[:2] == ("completed", "reached stop.eval_return (10) with 10 at 64 env steps")
    assert cluster.curve == [("eval", 32, 9), ("eval", 64, 10), ("retest", 64, 4)]


@pytest.mark.parametrize(("checkpoint", "best"), [(0, None), (20, 10), (40, 30), (60, 60)])
def test_the_best_weights_roll_back_to_any_checkpoint_that_is_kept(tmp_path, checkpoint, best):
    cluster = Evaluating(tmp_path)
    cluster.train()
    for steps, score in (10, 2), (20, 1), (30, 3), (40, 0), (50, 4), (60, 5):
        cluster.falls_due(steps)
        cluster.answer(score)
        if steps in (20, 40):
            cluster.save(steps)
    assert (cluster.best, cluster.files.steps()) == (60, [10, 30, 60])
    cluster.crash("learners-main")
    cluster.resume_from(checkpoint)
    assert (cluster.best, cluster.order) == (best, None)


def test_old_evaluations_leave_the_memory_but_neither_the_file_nor_the_choice_of_the_best(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(progress_log, "_RECENT_EVALUATIONS", 2)
    cluster, scores = Evaluating(tmp_path), [1, 9, 2, 3, 4, 5]
    cluster.train()
    for steps, score in enumerate(scores, 1):
        cluster.falls_due(steps)
        cluster.answer(score)
    log = cluster.coordinator._groups["main"].log
    assert ([row["env_steps"] for row in log.rows("eval")], cluster.best) == ([2, 5, 6], 2)
    log.log({"return": 0}, log.rows("eval")[1])  # which writes the file anew
    cluster.advance(3)
    assert [score for _, _, score in cluster.curve] == [1, 9, 2, 3, 0, 5]


def test_a_result_for_weights_that_were_rolled_back_does_not_count(tmp_path):
    cluster = Evaluating(tmp_path, stop=dict(eval_return=10))
    cluster.train()
    cluster.falls_due(64)
    stale = cluster.order
    cluster.crash("learners-main")
    cluster.resume_from(0)
    cluster.falls_due(64)
    cluster.answer(99, stale)
    assert (cluster.curve, cluster.best, cluster.order) == ([], None, m.Evaluation(2, 64))


def test_a_goal_that_was_rolled_back_is_not_met(tmp_path):
    cluster = Evaluating(tmp_path, stop=dict(eval_return=10))
    cluster.train()
    cluster.falls_due(64)
    cluster.answer(10)
    cluster.crash("learners-main")
    cluster.resume_from(0)
    assert (cluster.outcome, cluster.roles["learner-0"].orders.stop) == (None, False)
    cluster.tell("learner-0", m.Finished("ordered", ""))  # they had the order before they resumed
    cluster.advance(7)
    assert (cluster.outcome, cluster.attempts()["learner-0"]) == (None, 3)


@pytest.mark.parametrize("is_evaluated", [False, True])
def test_a_job_that_ends_first_leaves_the_evaluation_and_the_retest_to_the_next(tmp_path, is_evaluated):
    cluster = Evaluating(tmp_path, stop=dict(eval_return=10))
    cluster.train()
    cluster.falls_due(128)
    cluster.tell("learner-0", m.Finished("budget", "done"))
    if is_evaluated:
        cluster.answer(10)
    cluster.signals.append(signal.SIGTERM)
    cluster.advance(1)
    assert cluster.outcome.state == "stopped"
    cluster = Evaluating(tmp_path, stop=dict(eval_return=10))
    cluster.resume_from(128)
    cluster.tell("learner-0", m.Finished("budget", "done"))
    if not is_evaluated:
        cluster.answer(10)
    cluster.answer(7)
    assert (cluster.outcome.state, cluster.curve) == ("completed", [("eval", 128, 10), ("retest", 128, 7)])
    assert "eval_return" in cluster.outcome.reason
