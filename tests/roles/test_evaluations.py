"""Whole runs make every evaluation and every update, and their curves owe nothing to timing or luck."""

import itertools
import signal

import psutil
import pytest

import hpcrl as library
from harness import DQN, KUHN, PPO, serial, until
from hpcrl.runtime.coordinator import coordinator
from hpcrl.runtime.learner import aggregator
from hpcrl.runtime.learner.learner import ends_row
from hpcrl.store import weights
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

LOTTERY = dict(id=None, factory="toy_evaluations:Lottery")


def curve(run_dir, kind, metric="return"):
    rows = read_rows(RunDir.open(run_dir).metrics, "main")
    return [(row["env_steps"], row["updates"], row.get(metric)) for row in rows if row["kind"] == kind]


@pytest.fixture
def eager_coordinator(monkeypatch):
    """Makes a serial run report, vote and look at its signals after every update, as a slow one would."""
    monkeypatch.setattr(aggregator, "_REPORT_SECONDS", 0.0)
    monkeypatch.setattr(aggregator, "_VOTE_SECONDS", 0.0)
    monkeypatch.setattr(coordinator, "_CHECK_SECONDS", 0.0)


def test_training_waits_for_a_slow_evaluator_and_a_kill_of_everything_loses_no_evaluation(run, tmp_path):
    gate = tmp_path / "gate"
    run.write(
        PPO,
        env=dict(id=None, factory="toy_evaluations:Gated", kwargs=dict(gate=str(gate))),
        eval=dict(every_steps=128, episodes=2, envs=dict(slow=dict(kwargs=dict(is_gated=True)))),
        checkpoint=dict(keep_every_steps=128),
        stop=dict(env_steps=1024),
    )
    run.start("--no-check")
    status = run.until(lambda s: s.checkpoint_env_steps == 256 and s.time_shares.get("evaluating", 0) > 0.3)
    assert (status.env_steps, run.rows("eval")) == (256, [])
    for process in [psutil.Process(run.process.pid), *run.processes()]:
        process.send_signal(signal.SIGKILL) if process.is_running() else None
    run.process.wait()
    until(lambda: run.status.state == "failed")
    gate.touch()
    library.run(run.config_file, run_dir=run.path, serial=True, check=False)
    assert [(row["env_steps"], row["updates"]) for row in run.rows("eval")] == [
        (128 * iteration, 4 * iteration) for iteration in range(1, 9)
    ]


@pytest.mark.usefixtures("eager_coordinator")
@pytest.mark.parametrize(("grace", "stopped_at"), [(aggregator.GRACE_SECONDS, 256), (0.0, 0)])
def test_a_stop_within_an_iteration_loses_no_update_and_no_evaluation(monkeypatch, grace, stopped_at):
    """The stop waits for the iteration's end. If that takes too long, the iteration is made again."""
    sections = dict(
        algo=dict(name="toy_evaluations:Interrupted"),
        checkpoint=dict(every_seconds=300),
        eval=dict(every_steps=128, episodes=1),
        stop=dict(env_steps=512),
    )
    whole = serial(DQN, "whole", **sections)
    _, updates, _ = curve("whole", "eval")[1]
    monkeypatch.setattr(aggregator, "GRACE_SECONDS", grace)
    monkeypatch.setenv("INTERRUPT_AT", str(updates - 4))
    stopped = serial(DQN, **sections)
    assert (stopped.state, stopped.env_steps) == ("stopped", stopped_at)
    monkeypatch.delenv("INTERRUPT_AT")
    assert serial(DQN, **sections).updates == whole.updates
    assert [row[:2] for row in curve("run", "eval")] == [row[:2] for row in curve("whole", "eval")]


def test_the_training_curve_is_the_same_however_often_the_run_reports_and_saves(request):
    sections = dict(env=LOTTERY | dict(kwargs=dict(pay=1.0)), deterministic=True, stop=dict(env_steps=1024))
    serial(PPO, "quick", checkpoint=dict(every_seconds=300), **sections)
    request.getfixturevalue("eager_coordinator")
    serial(PPO, "slow", checkpoint=dict(every_seconds=1e-3), **sections)
    assert curve("quick", "train") == curve("slow", "train")
    assert [row[0] for row in curve("quick", "train")] == list(range(128, 1025, 128))


def test_a_league_evaluates_each_periods_own_weights_though_the_player_then_starts_anew():
    league = dict(matchmaker="psro", period_steps=128)
    serial(KUHN, league=league, eval=dict(every_steps=128, episodes=1), stop=dict(periods=2))
    run = RunDir.open("run")
    assert [row[0] for row in curve("run", "eval")] == [128, 256]
    best = run.best_weights("main").read_bytes()
    snapshot = run.snapshot(f"main-{weights.metadata(best).progress.env_steps // 128}").read_bytes()
    assert weights.encode(weights.decode(best)) == weights.encode(weights.decode(snapshot))


def test_rows_thin_out_but_stay_within_a_hundredth_of_the_run():
    rows = [iteration for iteration in range(2**16 + 1) if ends_row(iteration)]
    assert (rows[:256], len(rows)) == (list(range(1, 257)), 256 + 8 * 128)
    assert all(later - earlier <= max(1, earlier / 100) for earlier, later in itertools.pairwise(rows))


def test_luck_meets_a_goal_but_the_retests_and_later_plays_are_independent():
    sections = dict(env=LOTTERY, eval=dict(every_steps=128, episodes=1), stop=dict(eval_return=0.5))
    retests, played = [], set()
    for seed in range(8):
        serial(PPO, f"run{seed}", seed=seed, **sections)
        *earlier, last = curve(f"run{seed}", "eval")
        (retest,) = curve(f"run{seed}", "retest")
        policy = library.load_policy(f"run{seed}")
        assert all(row[2] < 0.5 for row in earlier) and last[2] >= 0.5
        assert (retest[0], policy.weights, policy.env_steps) == (last[0], "best", last[0])
        retests.append(retest[2])
        played |= set(policy.evaluate(1))
    assert (abs(sum(retests) / 8) < 0.5, len(set(retests)), len(played)) == (True, 8, 8)
