"""The coordinator and its supervisor, with a clock, a launcher and a network that the test controls."""

import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_cluster import HANG, START, Cluster
from harness import DQN
from hpcrl import RunError
from hpcrl.comm import messages as m
from hpcrl.runtime.coordinator.controller import Controller
from hpcrl.store.record import Progress


def test_collectors_learn_where_the_ranks_are_once_those_have_resumed(tmp_path):
    cluster = Cluster(tmp_path, learner=dict(ranks_per_node=2))
    assert (cluster.run.record().reason, cluster.roles["collector-0"].orders.learners) == (
        "starting the learners",
        [],
    )
    cluster.train()
    assert cluster.roles["collector-0"].orders.learners == ["tcp://learner-0", "tcp://learner-1"]
    record = cluster.run.record()
    assert (record.state, record.reason, record.main.progress.env_steps, len(record.roles)) == (
        "running",
        "",
        128,
        4,
    )


@pytest.mark.parametrize("name", ["collector-1", "evaluator", "inference-0"])
@pytest.mark.parametrize("fault", ["exit", "silence", "stuck"])
def test_a_role_that_dies_or_hangs_is_replaced_alone(tmp_path, name, fault):
    cluster = Cluster(tmp_path, collector=dict(count=2), eval=dict(every_steps=1), inference=dict(count=1))
    cluster.train()
    victim, before = cluster.roles[name], cluster.attempts()
    victim.is_silent, victim.stuck_seconds = fault == "silence", HANG - 1
    cluster.advance(HANG - 1)
    assert cluster.attempts() == before
    victim.stuck_seconds = HANG + 1 if fault == "stuck" else 0
    cluster.handles[name].ending = "exited with status 3" if fault == "exit" else None
    cluster.advance(4)
    assert (cluster.attempts(), victim.orders.dismissed, cluster.outcome) == (before | {name: 2}, True, None)


def test_a_starting_role_has_start_seconds_unless_the_platform_holds_it_back(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.roles["learner-0"].stuck_seconds, cluster.handles["learners-main"].pending_reason = (
        None,
        "no room",
    )
    cluster.advance(2 * START)
    cluster.handles["learners-main"].pending_reason = None
    cluster.advance(START - 1)
    assert cluster.attempts()["learner-0"] == 1
    cluster.advance(3)
    assert cluster.attempts()["learner-0"] == 2


def test_ranks_that_only_wait_for_a_working_one_do_not_hang_and_all_restart_together(tmp_path):
    cluster = Cluster(tmp_path, learner=dict(ranks_per_node=2))
    cluster.train()
    cluster.roles["learner-0"].stuck_seconds = 10 * HANG
    cluster.advance(2 * HANG)
    assert cluster.attempts()["learner-0"] == 1
    cluster.roles["learner-1"].is_silent = True
    cluster.advance(HANG + 3)
    assert cluster.attempts() == {"learner-0": 2, "learner-1": 2, "collector-0": 1}
    assert cluster.roles["collector-0"].orders.learners == []
    assert cluster.coordinator._supervisor.units["learners-main"].fault.startswith("learner-1 was silent")


@pytest.mark.parametrize(("unit", "role"), [("collector-0", "collector-0"), ("learners-main", "learner-0")])
def test_only_starts_without_progress_make_a_crash_loop(tmp_path, unit, role):
    cluster = Cluster(tmp_path)
    for _ in range(5):
        cluster.roles[role].made_progress = True
        cluster.advance(1)
        cluster.crash(unit)
    cluster.crash(unit)
    cluster.crash(unit)
    with pytest.raises(RunError, match=f"{unit} exited with status 3.\n{unit} started 3 times without"):
        cluster.crash(unit)


def test_the_learners_count_of_starts_outlives_the_coordinator(tmp_path):
    for _ in range(3):
        Cluster(tmp_path).advance(5)
    with pytest.raises(RunError, match="started 3 times without reaching a new checkpoint"):
        Cluster(tmp_path).advance(5)


def test_starts_on_a_node_that_has_stopped_answering_count_only_after_start_seconds(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.loses = lambda: True
    while cluster.now < START - 7:
        cluster.crash("learners-main")
    assert cluster.attempts()["learner-0"] > 10
    with pytest.raises(RunError, match="started 3 times"):
        [cluster.crash("learners-main") for _ in range(5)]


def test_exceptions_are_forgiven_within_the_budget_but_never_a_learners(tmp_path):
    cluster = Cluster(tmp_path, env=dict(error_budget=5))
    for attempt in range(1, 6):  # more than a crash loop has
        assert (cluster.attempts()["collector-0"], cluster.outcome) == (attempt, None)
        cluster.tell("collector-0", m.Failed("ValueError"))
        cluster.advance(2)
    cluster.tell("collector-0", m.Failed("ValueError"))
    assert cluster.outcome[:2] == ("failed", "ValueError\n(in collector-0)")
    cluster = Cluster(tmp_path / "other", env=dict(error_budget=5))
    cluster.tell("learner-0", m.Failed("no GPU", "input"))
    assert cluster.outcome == ("failed", "no GPU\n(in learner-0)", "input")


@settings(max_examples=10)
@given(st.randoms(use_true_random=True))
def test_each_event_counts_once_and_in_order_though_most_messages_are_lost(tmp_path_factory, random):
    heard = Controller()
    heard.on_event = lambda group, event: events.append(event)
    cluster, events = Cluster(tmp_path_factory.mktemp("run"), [heard], coordinator=dict(hang_seconds=1e6)), []
    saved = m.Saved(Progress(128, 1, 1.0), None, ["a"])
    told = [
        m.Resumed(saved),
        *(m.ControllerEvent("x", n) for n in range(50)),
        m.Finished("budget", "done"),
    ]
    cluster.loses = lambda: random.random() < 0.6
    cluster.tell("learner-0", *told)
    while not cluster.outcome:
        cluster.advance(1)
    assert (events, cluster.outcome[:2], cluster.owner.record.main.restarts) == (
        told,
        ("completed", "done"),
        1,
    )


@pytest.mark.parametrize(
    ("how", "reason"), [("request", "stopped by hpcrl stop"), ("signal", "interrupted by SIGTERM")]
)
def test_a_stop_waits_for_the_last_save_and_starts_nothing(tmp_path, how, reason):
    cluster = Cluster(tmp_path)
    cluster.train()
    cluster.run.request_stop() if how == "request" else cluster.signals.append(signal.SIGTERM)
    cluster.advance(3)
    cluster.crash("collector-0")
    assert (cluster.roles["learner-0"].orders.stop, cluster.outcome, cluster.attempts()["collector-0"]) == (
        True,
        None,
        1,
    )
    cluster.tell("learner-0", m.Finished("ordered", ""))
    assert cluster.outcome[:2] == ("stopped", reason)


@pytest.mark.parametrize("is_taken_back", [False, True])
def test_ranks_that_saved_on_a_signal_restart_unless_the_job_is_ending(tmp_path, is_taken_back):
    cluster = Cluster(tmp_path)
    cluster.train()
    cluster.is_taken_back = is_taken_back
    cluster.tell("learner-0", m.Finished("signal", ""))
    cluster.advance(3)
    assert (cluster.attempts()["learner-0"], bool(cluster.outcome)) == (2 - is_taken_back, is_taken_back)


@pytest.mark.parametrize("name", ["learner-0", "collector-0"])
@pytest.mark.parametrize("sign", ["signal", "scheduler"])
def test_an_error_in_a_job_that_is_being_ended_does_not_fail_the_run(tmp_path, name, sign):
    cluster = Cluster(tmp_path)
    cluster.train()
    cluster.is_taken_back = sign == "scheduler"
    cluster.signals.extend([signal.SIGTERM] * (sign == "signal"))
    cluster.tell(name, m.Failed("ImportError: the image is gone"))
    if name != "learner-0":
        assert (cluster.outcome, cluster.roles["learner-0"].orders.stop) == (None, True)
        cluster.tell("learner-0", m.Finished("ordered", ""))
    cause = "SIGTERM" if sign == "signal" else "the scheduler"
    assert cluster.outcome == ("stopped", f"interrupted by {cause}", None)
    assert "the image is gone" in cluster.owner.record.incidents[-1].text


def test_ranks_without_data_fail_the_run_unless_their_collectors_are_queued(tmp_path):
    cluster = Cluster(tmp_path, external=["collector"])
    cluster.train()
    cluster.advance(2 * START)
    assert cluster.run.record().reason == "waiting for collectors"
    cluster.join("collector-0", 7)
    with pytest.raises(RunError, match="The learners got no data for 100 s"):
        cluster.advance(START + 2)


def test_ranks_that_wait_for_a_dataset_blame_it_and_no_collectors(tmp_path):
    cluster = Cluster(tmp_path, base=DQN, algo=dict(dataset="data.h5"))
    cluster.train()
    with pytest.raises(RunError, match=r"start_seconds\)\. They are still reading algo\.dataset"):
        cluster.advance(START + 2)


def test_a_role_started_by_hand_takes_over_and_ends_deterministic_order(tmp_path):
    cluster = Cluster(tmp_path, deterministic=True)
    launched = cluster.roles["collector-0"]
    assert launched.orders.in_order
    by_hand = cluster.join("collector-0", 99, by_hand=True)
    cluster.advance(1)
    assert (launched.orders.dismissed, by_hand.orders.dismissed, by_hand.orders.in_order) == (
        True,
        False,
        False,
    )
    late = cluster.join("collector-0", 1)
    cluster.advance(1)
    assert late.orders.dismissed


def test_scaling_starts_and_ends_collectors_and_is_recorded(tmp_path):
    cluster = Cluster(tmp_path)
    for count in 3, 2:
        cluster.run.request_collectors(count)
        cluster.advance(6)
        assert sum(role.kind == "collector" for role in cluster.run.record().roles) == count
    assert (cluster.roles["collector-2"].orders.dismissed, cluster.run.config().collector.count) == (True, 2)


def test_a_controller_orders_pauses_saves_and_ends_the_run(tmp_path):
    class Counter(Controller):
        name, count, saved = "counter", 0, 0

        def on_event(self, group, event):
            self.count += isinstance(event, m.ControllerEvent)
            self.goal_met = "counted" if self.count == 2 else None

        def order(self, group, kind):
            return [kind, self.count]

        def pause_reason(self, group):
            return "counting"

        def save(self):
            self.saved = self.count

    cluster = Cluster(tmp_path, [counter := Counter()])
    cluster.train()
    cluster.tell("collector-0", m.ControllerEvent("counter", None))
    cluster.advance(2 * START)  # a group that is paused does not starve
    assert [role.orders.controllers["counter"] for role in cluster.roles.values()] == [
        ["learner", 1],
        ["collector", 1],
    ]
    assert (counter.saved, cluster.run.record().reason) == (1, "counting")
    cluster.tell("collector-0", m.ControllerEvent("counter", None))
    cluster.tell("learner-0", m.Finished("ordered", ""))
    assert cluster.outcome[:2] == ("completed", "counted")


@pytest.mark.parametrize("can_move", [True, False])
def test_a_gpu_fault_restarts_the_group_and_a_second_excludes_the_node(tmp_path, can_move):
    cluster = Cluster(tmp_path)
    cluster.exclude = lambda record: can_move
    for attempt, bad_nodes in (2, []), (2 if can_move else 3, ["elsewhere"]):
        cluster.train()
        cluster.tell("learner-0", m.Failed("CUDA error: unspecified launch failure", "gpu"))
        cluster.advance(7)
        assert (cluster.attempts()["learner-0"], cluster.owner.record.bad_nodes) == (attempt, bad_nodes)
    assert cluster.outcome == (("pending", "GPU faults on elsewhere", None) if can_move else None)
    (incident,) = cluster.owner.record.incidents
    assert (incident.count, incident.text[:39]) == (2, "learner-0 had a GPU fault on elsewhere:")


def test_a_scheduler_that_fails_every_start_for_long_is_no_crash_loop(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.train()
    for _ in range(2 * START // 7):
        cluster.handles["collector-0"].is_site_fault = cluster.roles["collector-0"].is_silent = True
        cluster.join = lambda *_: None
        cluster.crash("collector-0")
    assert cluster.outcome is None
    assert cluster.run.record().reason == "waiting for collector-0: the scheduler does not answer"


def test_the_live_collectors_share_all_ranks_between_them(tmp_path):
    cluster = Cluster(tmp_path, learner=dict(ranks_per_node=8), collector=dict(count=4))
    cluster.train()
    collectors = [cluster.roles[f"collector-{index}"] for index in range(4)]
    assert [one.orders.homes for one in collectors] == [[0, 1, 2], [2, 3, 4], [4, 5, 6], [0, 6, 7]]
    collectors[1].is_silent = collectors[2].is_silent = True
    cluster.advance(HANG - 1)
    assert [collectors[index].orders.homes for index in (0, 3)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
