"""Whole runs on one machine, and what goes wrong with them."""

import os
import resource
import signal

import psutil
import pytest

import hpcrl as library
from harness import DQN, PPO, in_process, serial, toy, until
from hpcrl import RunError
from hpcrl.config.fields import merged
from hpcrl.store.rundir import RunDir

IMPATIENT = dict(hang_seconds=4)


def test_an_envs_exception_ends_the_run_with_its_traceback_first(run):
    error = (
        run.write(PPO, env=toy("Faulty", fault="raise"), learner=dict(ranks_per_node=2))
        .command("run", expect=1)
        .stderr
    )
    traceback, frame, _, message, role, _ = error.splitlines()
    assert traceback.startswith("Traceback")
    assert "toys.py" in frame
    assert (message, role) == ("ValueError: the simulator fell over", "(in collector-0)")
    assert run.status.state == "failed"
    assert run.processes() == []


@pytest.mark.slow
def test_an_exception_in_one_rank_ends_them_all(run):
    run.write(DQN, learner=dict(ranks_per_node=2)).start().progressed()
    resource.prlimit(run.role("learner-1").pid, resource.RLIMIT_FSIZE, (100, 100))
    assert run.process.wait() == 1
    status = run.status
    assert "The disk is full" in status.reason
    assert status.reason.endswith("(in learner-1)")
    assert run.processes() == []
    run.command("resume", "--set", "learner.ranks_per_node=1", "--set", "stop.updates=1")
    assert run.status.replay_size == run.status.env_steps == status.checkpoint_env_steps


@pytest.mark.slow
def test_a_crash_loop_fails_and_shows_where(run):
    run.write(PPO, env=toy("Faulty", fault="crash"), coordinator=dict(max_fruitless_starts=2))
    refusal = run.command("run", expect=2).stderr
    assert ("toys.py" in refusal, "killed by SIGSEGV" in refusal) == (True, True)
    error = run.command("run", "--no-check", expect=1).stderr
    assert error.startswith("collector-0 was killed by SIGSEGV")
    assert "toys.py" in error
    assert run.log("collector-0").count("collector-0 starts") == 2


@pytest.mark.slow
def test_a_collector_whose_env_hangs_is_replaced_while_learning_goes_on(run, tmp_path):
    trigger = tmp_path / "trigger"
    run.write(PPO, env=toy("Faulty", fault="hang", trigger=str(trigger)), coordinator=IMPATIENT)
    run.start().progressed()
    learner = run.role("learner-0")
    trigger.touch()
    until(lambda: "was stuck for 4 s" in run.log("coordinator"))
    assert 'toys.py", line' in run.log("collector-0")  # the watchdog's stack
    assert run.progressed().restarts == 0
    assert run.role("learner-0") == learner


@pytest.mark.slow
def test_a_dead_hung_or_terminated_rank_restarts_its_group_from_the_checkpoint(run):
    run.write(DQN, learner=dict(ranks_per_node=2), coordinator=IMPATIENT).start()
    for restarts, fault in enumerate([signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], 1):
        saved, collector = run.progressed().checkpoint_env_steps, run.role("collector-0")
        os.kill(run.role("learner-1").pid, fault)
        status = run.until(lambda status: status.restarts == restarts)  # noqa: B023
        assert status.replay_size == status.env_steps >= saved
    run.progressed()
    assert run.role("collector-0") == collector
    run.command("stop")
    assert run.process.wait() == 0
    run.assert_one_curve()
    assert run.processes() == []


@pytest.mark.slow
def test_roles_exit_without_their_coordinator_and_the_run_resumes(run):
    saved = run.write(DQN).start().progressed().checkpoint_env_steps
    run.process.send_signal(signal.SIGSTOP)  # or it would start another
    os.kill(run.role("coordinator").pid, signal.SIGKILL)
    run.process.kill()
    until(lambda: not run.processes())
    status = run.status
    assert (status.state, status.roles) == ("failed", [])
    assert "hpcrl resume" in status.reason
    run.command("resume", "--set", f"stop.env_steps={status.env_steps + 20_000}")
    assert run.status.replay_size == run.status.env_steps > saved
    run.assert_one_curve()


@pytest.mark.slow
def test_a_coordinator_that_was_only_paused_cannot_write_after_a_takeover(run):
    run.write(PPO).start().progressed()
    old, paused = run.process, run.role("coordinator").pid
    os.kill(paused, signal.SIGSTOP)
    run.until(lambda status: status.unresponsive)
    run.start().progressed()
    os.kill(paused, signal.SIGCONT)
    assert old.wait() == 1
    assert "Another coordinator has taken this run over" in run.output.read_text()
    assert run.progressed().restarts == 1
    assert psutil.Process(run.role("coordinator").pid).ppid() == run.process.pid

    os.kill(run.role("coordinator").pid, signal.SIGSTOP)
    run.command("stop")  # which has to end it by force
    assert (run.status.state, run.process.wait()) == ("stopped", 0)
    until(lambda: not run.processes())
    run.assert_one_curve()


@pytest.mark.parametrize("base", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_non_finite_loss_is_named_and_never_saved(tmp_path, base):
    algo = dict(loss="squared") if base is DQN else dict(normalize_returns=False)
    config = merged(base, dict(env=toy("Faulty", fault="huge reward"), algo=algo))
    with pytest.raises(RunError, match="the loss became non-finite"):
        library.run(config, run_dir="run", serial=True, check=False)
    assert not list(tmp_path.glob("run/checkpoints/*/*/manifest.json"))


@pytest.mark.slow
def test_a_run_outlives_a_hangup_and_an_env_worker_and_leaves_no_simulator_even_if_it_is_moved(run):
    label = str(run.path / "simulator")

    def simulators():
        return [one for one in psutil.process_iter(["cmdline"]) if label in (one.info["cmdline"] or [])]

    sections = dict(collector=dict(workers=2), coordinator=dict(hang_seconds=1e12, start_seconds=1e12))
    run.write(PPO, env=toy("Simulated", label=label), **sections)
    run.start(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).progressed()  # as nohup does
    run.process.send_signal(signal.SIGHUP)
    collector, first = run.role("collector-0"), simulators()
    worker = next(one.parent() for one in first if collector.pid in [up.pid for up in one.parents()])
    assert worker.pid != collector.pid
    worker.kill()
    run.replaced(collector)
    status = run.progressed()
    assert status.restarts == 0
    assert "An env's subprocess died" in status.incidents[0].text
    assert "collector-0" in run.command("status").stdout.partition("incident")[2]

    os.kill(run.role("collector-0").pid, signal.SIGKILL)
    moved = run.path.rename(run.path.with_name("moved"))
    assert run.process.wait() == 1
    assert "was moved or deleted while the run was live" in run.output.read_text()
    assert "was moved from" in RunDir(moved).record().reason
    until(lambda: not simulators())
    assert not run.path.exists()


def test_a_stop_reaches_a_resume_that_is_still_starting(run, monkeypatch):
    serial(PPO, run.path, stop=dict(updates=2))
    claim = RunDir.claim

    def stopped_just_before(self, after):
        in_process("stop", run.path)
        return claim(self, after)

    monkeypatch.setattr(RunDir, "claim", stopped_just_before)
    in_process("resume", run.path, "--set", "stop.updates=100000")
    assert (run.status.state, run.status.reason) == ("stopped", "stopped by hpcrl stop")
    monkeypatch.undo()
    serial(PPO, run.path, stop=dict(updates=run.status.updates + 2))
    assert run.status.state == "completed"  # that stop is not meant for a later start


def test_rows_that_someone_else_has_added_to_the_metrics_are_skipped(run):
    serial(PPO, run.path, stop=dict(updates=4))
    with (run.dir.metrics / "main.jsonl").open("a") as file:
        file.write('{"note": "x"}\n[1]\n{"kind": "train", "env_steps": "many"}\n')
    in_process("plot", run.path, "--metric", "train/loss", "-o", "curve.png")
    serial(PPO, run.path, stop=dict(updates=8))
    run.assert_one_curve()


@pytest.mark.slow
def test_five_ranks_go_on_as_their_collectors_come_and_go(run):
    run.write(DQN, learner=dict(ranks_per_node=5), collector=dict(count=2)).start("--no-check")
    run.progressed()
    for count in 1, 3:
        run.command("scale", "--collectors", count)
        run.until(lambda status: sum(role.kind == "collector" for role in status.roles) == count)  # noqa: B023
        run.progressed()
    os.kill(run.role("collector-0").pid, signal.SIGKILL)
    status = run.progressed()
    assert (status.restarts, status.replay_size) == (0, status.env_steps)
