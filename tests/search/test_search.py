"""Whole searches on this machine."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import hpcrl as library
from harness import HPCRL, PPO, hpcrl, in_process, serial, toy, until
from hpcrl import InputError, RunError
from hpcrl.config.loading import load
from hpcrl.platforms.search_status import read_search
from hpcrl.roles.binding import core_shares
from hpcrl.search.supply import TrialSupply
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.metrics import read_rows
from hpcrl.store.searches import SearchDir, snapshot_path

REWARD = "env.kwargs.reward"
EVALUATED = dict(every_steps=10**6, episodes=1)
PAID = PPO | dict(env=toy("Paid"), eval=EVALUATED, stop=dict(env_steps=1152))


@pytest.mark.slow
def test_asha_prunes_by_the_mean_of_the_seeds_and_the_leaders_config_runs_from_anywhere(run):
    run.config_file.write_text(
        "from __future__ import annotations\nfrom pathlib import Path\nimport toys\n"
        "def make(reward):\n    assert Path(__file__).with_name('toys.py').exists()\n"
        "    return toys.Paid(reward)\n"
        f"config = {PAID!r} | dict(env=dict(factory=make))\n"
        f"tune = dict(space={{{REWARD!r}: [1, 2, 3]}}, trials=3, seeds=2, parallel=1, scheduler='asha')\n"
    )
    printed = run.command("tune", "--serial").stdout
    found = read_search(SearchDir(run.path))
    rewards = [trial.values[REWARD] for trial in found.trials]
    assert sorted(rewards) == [1, 2, 3] != rewards
    for number, trial in enumerate(found.trials):
        lags = rewards[number] < max(rewards[: number + 1])
        assert (trial.state, trial.score) == ("pruned" if lags else "completed", 4 * rewards[number])
        assert min(one.record.main.progress.env_steps for one in trial.runs) == (128 if lags else 1152)
    assert f"The leader is trial {rewards.index(3)}, with eval/return 12: " in printed
    assert "Its ranking score is eval/return 12," in printed

    statuses = json.loads(in_process("status", run.path, "--json").stdout)
    assert {one["state"] for one in statuses} == {"completed"}
    assert any("pruned at 128 env steps" in one["reason"] for one in statuses)
    assert "The search is completed" in in_process("wait", run.path).stdout
    table = in_process("table", run.path).stdout
    assert ("which is pruned" in table, f"| trial {rewards.index(3)}, reward = 3 " in table) == (True, True)
    assert "is scored at 128 env steps" in in_process("table", run.path, "--at", 10).stdout
    in_process("plot", run.path, "-o", "scores.svg")
    assert REWARD in Path("scores.svg").read_text()
    best = library.run(run.path / "best.py", run_dir="best", serial=True)
    assert (best.eval_return, best.trial) == (12, None)

    with pytest.raises(InputError, match="no longer compare"):
        library.resume(run.path, overrides={"stop.env_steps": 9999})
    assert len(library.resume(run.path)) == 6
    # A pruned run may train on by itself, and that does not enter the search.
    pruned = next(one.run for trial in found.trials for one in trial.runs if one.trial.pruned)
    assert library.resume(pruned.path, overrides={"stop.env_steps": 1280}, check=False).env_steps == 1280
    assert [one.score for one in read_search(found.search).trials] == [one.score for one in found.trials]


def test_a_search_whose_first_trials_fail_alike_stops_and_says_why():
    tune = dict(space={"algo.clip": dict(low=0.1, high=0.3)}, trials=50, parallel=2, metric="eval/retrun")
    config = PPO | dict(eval=EVALUATED, stop=dict(env_steps=128), tune=tune)
    with pytest.raises(RunError, match=r"(?s)eval/retrun.*metrics are: .*return.*first trials all failed"):
        library.tune(config, run_dir="search", serial=True, check=False)
    assert len(library.status("search")) <= 4


def test_jobs_that_take_trials_at_the_same_time_double_none():
    tune = dict(space={"algo.clip": dict(low=0.1, high=0.3)}, trials=1, seeds=2)
    library.tune(
        PPO | dict(stop=dict(updates=1), tune=tune | dict(metric="train/loss")),
        run_dir="s",
        serial=True,
        check=False,
    )
    search = SearchDir(Path("s"))
    record, launch = search.record(), search.runs()[0].identity().launch
    record.config["tune"]["trials"] = 10
    search.save_record(record)
    children = []
    for job in "abc":
        if not (pid := os.fork()):
            supply = TrialSupply(search, launch, job)
            try:
                with Path(job).open("w") as taken:
                    while not supply.is_exhausted:
                        print(*[run.path.name] if (run := supply.next_run()) else [], file=taken)
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    taken = {job: Path(job).read_text().split() for job in "abc"}
    assert sorted(name for names in taken.values() for name in names) == [
        run.path.name for run in search.runs()[2:]
    ]
    assert all(run.path.name in taken[run.record().job_ids[0]] for run in search.runs()[2:])
    clips = [run.config().algo.clip for run in search.runs()]
    assert (len(clips), len(set(clips)), clips[::2]) == (20, 10, clips[1::2])


def test_a_users_own_files_of_those_names_make_no_search():
    serial(PPO, run_dir="sweep/trial=1,seed=0", stop=dict(updates=1))
    for name in "search.json", "trial=1,seed=0/trial.json":
        Path("sweep", name).write_text("[]")
    assert [(one.state, one.trial) for one in library.wait("sweep")] == [("completed", None)]


def test_each_run_of_a_job_has_its_own_cores():
    assert core_shares([2, 3, 4, 5, 8, 9, 10], 3) == [[2, 3], [4, 5], [8, 9, 10]]
    assert core_shares([0, 1], 4) == [[0], [0], [1], [1]]


@pytest.mark.slow
def test_a_lagging_member_takes_weights_optimiser_and_values_and_keeps_them_through_a_restart(run):
    """Two ranks, a callback, and rates so low that the weights stay those that were taken."""
    rates = dict(low=1e-13, high=1e-12, log=True)
    tune = dict(space={"algo.learning_rate": rates}, trials=2, parallel=1, scheduler="pbt", every_steps=256)
    tune |= dict(metric="eval/merit")
    settings = dict(callbacks=["toy_research:Merit"], learner=dict(ranks_per_node=2), eval=EVALUATED)
    run.write(PPO, tune=tune, stop=dict(env_steps=768), **settings).command("tune")
    leader, follower = (trial.runs[0] for trial in read_search(SearchDir(run.path)).trials)
    assert leader.trial.exploits == []
    first, second = follower.trial.exploits
    assert [(one.env_steps, one.parent, one.parent_comparison) for one in (first, second)] == [
        (256, 0, 1),
        (512, 0, 2),
    ]

    parent, own, before = (
        weights.decode(snapshot_path(one.run, at).read_bytes())
        for one, at in [(leader, 1), (follower, 2), (follower, 1)]
    )
    # The callback gives the follower one epoch, and a high rate that holds until the first exploit.
    steps = [name for name in parent if name.startswith("trainer/") and "step" in name]
    assert [{int(one[name].max()) for name in steps} for one in (before, parent, own)] == [{4}, {8}, {12}]
    layers = [name for name in parent if name.endswith(".weight")]
    assert not all(np.allclose(before[name], parent[name], atol=1e-6) for name in layers)
    assert all(np.allclose(own[name], parent[name], atol=1e-6) for name in layers)

    def rates_used():
        rows = [row for row in read_rows(follower.run.metrics, "main") if row["kind"] == "train"]
        return {row["env_steps"]: row["learning_rate"] for row in rows if row["env_steps"] in (512, 768)}

    wanted = {512: first.values["algo.learning_rate"], 768: second.values["algo.learning_rate"]}
    assert rates_used() == pytest.approx(wanted, rel=1e-4, abs=0)
    store = Checkpoints(follower.run.checkpoints("main"))
    (store.folder / store.path(store.numbers()[0], "manifest.json")).unlink()  # back to the second comparison
    follower.run.claim().set_state("stopped", "")
    run.command("resume")
    assert library.status(follower.run.path).trial.exploits == [first, second]
    assert rates_used() == pytest.approx(wanted, rel=1e-4, abs=0)
    last = f"trial 1, at the end learning_rate = {second.values['algo.learning_rate']}"
    assert last in in_process("table", run.path).stdout
    assert load(run.path / "best.py").algo.learning_rate == leader.trial.values["algo.learning_rate"]


@pytest.mark.slow
def test_a_search_here_is_stopped_killed_and_resumed_with_each_trial_once(run, tmp_path):
    tune = dict(space={REWARD: [1, 2, 3]}, trials=3, parallel=2)
    run.write(PAID, env=toy("Paid", gate=str(tmp_path / "gate")), eval=dict(every_steps=None), tune=tune)
    search = SearchDir(run.path)

    def started(*command):
        before = [one.record().generation for one in search.runs()] or [0, 0]
        process = subprocess.Popen([*HPCRL, *map(str, command), "--no-check"])
        until(
            lambda: (
                sum(
                    one.record().state == "running" and one.record().generation > at
                    for one, at in zip(search.runs(), before, strict=False)
                )
                == 2
            )
        )
        return process

    process = started("tune", run.config_file, "--run-dir", run.path)

    def learners():
        return [role for one in search.runs() for role in one.record().roles if role.kind == "learner"]

    until(lambda: len(learners()) == 2)
    cores = [psutil.Process(learner.pid).cpu_affinity() for learner in learners()]
    assert not set(cores[0]) & set(cores[1])
    assert "is live" in run.command("resume", expect=2).stderr
    run.command("stop")
    with pytest.raises(InputError, match="unfinished trial"):
        library.resume(search.runs()[0].path, overrides={"algo.clip": 0.3})
    assert (process.wait(), read_search(search).state, len(search.runs())) == (0, "stopped", 2)

    process = started("resume", run.path)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert "3 of 3 runs are left" in hpcrl("wait", run.path, expect=1).stdout
    until(lambda: not run.processes())
    (tmp_path / "gate").touch()
    run.command("resume", "--no-check")
    assert sorted((one.score, one.state) for one in read_search(search).trials) == [
        (4 * n, "completed") for n in (1, 2, 3)
    ]
