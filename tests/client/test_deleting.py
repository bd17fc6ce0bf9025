"""hpcrl deletes, overwrites and kills only what is its own and is safe to lose."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

import hpcrl as library
from harness import DQN, PPO, in_process, serial
from hpcrl import InputError
from hpcrl.cli import app
from hpcrl.client import cleaning, control
from hpcrl.core import processes
from hpcrl.core.errors import Superseded
from hpcrl.core.processes import Process, find, this_process
from hpcrl.platforms import silence
from hpcrl.platforms.run_status import read_status
from hpcrl.platforms.scheduler import scheduler_name
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.files import Fence, to_json
from hpcrl.store.identity import KubernetesPlace, Packing
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, read_trial, snapshot_folder

ELSEWHERE = Process(name="coordinator", kind="coordinator", host="elsewhere", pid=1, started=0)


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "run"
    serial(DQN, path, stop=dict(env_steps=256))
    return path


@pytest.fixture
def dqn(_trained):
    """A completed run with a replay, as if it had been trained in runs/dqn."""
    run = RunDir(shutil.copytree(_trained, Path("runs/dqn")))
    relaunch(run, folder=str(run.path))
    return run


def relaunch(run, **fields):
    identity = run.identity()
    identity.launch = replace(identity.launch, **fields)
    (run.path / "run.json").write_bytes(to_json(identity))


def set_running(run, coordinator, *, age=0):
    """Writes the record as a coordinator does whose clock is `age` seconds behind."""
    record = replace(run.record(), state="running", roles=[coordinator], heartbeat=time.time() - age)
    (run.path / "status.json").write_bytes(to_json(record))


def replay_of(run):
    return sorted(run.path.rglob("replay/*"))


def planned(run):
    return cleaning.plan(run, read_status(run), run.latest_generation(), is_named=True)


def resumed(run, steps=384):
    return library.resume(run.path, overrides={"stop.env_steps": steps}, check=False)


@pytest.mark.parametrize(
    ("answer", "is_deleted"), [("n\n", False), ("\n", False), ("", False), ("y\n", True)]
)
def test_nothing_goes_without_a_yes(dqn, answer, is_deleted):
    done = CliRunner().invoke(app, ["clean", "runs"], input=answer)
    assert (replay_of(dqn) == []) == is_deleted
    assert ("give --yes" in str(done.exception)) == (answer == "")


@pytest.mark.parametrize("state", ["stopped", "failed"])
def test_an_unfinished_run_is_cleaned_only_if_it_is_named(dqn, state):
    dqn.claim().set_state(state, "")
    assert "is unfinished" in in_process("clean", "runs", "--yes").stderr
    assert replay_of(dqn)
    in_process("clean", dqn.path, "--yes")
    assert (replay_of(dqn), read_status(dqn).state) == ([], state)


def test_a_run_is_refused_though_its_cleaning_was_cut_short(dqn, monkeypatch):
    remove = Fence.remove

    def interrupted(fence, path):
        remove(fence, path)
        if path.suffix == ".h5":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Fence, "remove", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cleaning.carry_out(planned(dqn))
    with pytest.raises(InputError, match="deleted the replay"):
        resumed(dqn)


def test_a_start_after_the_plan_keeps_its_replay(dqn):
    plan, before = planned(dqn), replay_of(dqn)
    owner = dqn.claim()
    with pytest.raises(InputError, match="Another command"):
        cleaning.carry_out(plan)
    assert (replay_of(dqn), dqn.identity().replay_deleted, owner.fence.is_revoked) == (before, False, False)


@pytest.mark.parametrize("claims_seen", [0, 1])
def test_a_start_that_was_checked_before_the_replay_went_cannot_claim_the_run(dqn, claims_seen):
    plan = planned(dqn)
    cleaning.carry_out(plan)
    with pytest.raises((InputError, Superseded)):
        dqn.claim(after=plan.generation + claims_seen)


@pytest.mark.slow
def test_a_member_that_was_killed_after_a_weight_copy_resumes_after_clean(run):
    space = {"algo.learning_rate": dict(low=1e-5, high=1e-4)}
    tune = dict(space=space, trials=2, parallel=1, scheduler="pbt", every_steps=256, metric="eval/merit")
    settings = dict(callbacks=["toy_research:Merit"], eval=dict(every_steps=10**6, episodes=1))
    run.write(PPO, tune=tune, stop=dict(env_steps=512), **settings).command("tune", "--serial", "--no-check")
    parent, member = SearchDir(run.path).runs()
    assert [exploit.env_steps for exploit in read_trial(member).exploits] == [256]
    store = Checkpoints(member.checkpoints("main"))
    while store.latest()[0].progress.env_steps > 256:
        shutil.rmtree(store.folder / f"{store.numbers()[0]:06d}")
    member.claim().set_state("failed", "")

    for path in run.path, parent.path, member.path:
        in_process("clean", path, "--yes")
    assert snapshot_folder(parent).exists()
    run.command("resume", "--no-check")
    assert read_status(member).state == "completed"
    in_process("clean", run.path, "--yes")
    assert not any(run.path.glob("*/population"))


@pytest.mark.parametrize("stamps", ["the server's", "the writer's"])
def test_a_clock_that_is_ahead_takes_no_live_run_as_dead(dqn, monkeypatch, stamps):
    def beat(*_):
        set_running(dqn, ELSEWHERE, age=240)
        if stamps == "the writer's":
            os.utime(dqn.path / "status.json", (time.time() - 240,) * 2)

    beat()
    monkeypatch.setattr("hpcrl.core.retry.time", SimpleNamespace(sleep=beat))
    status = read_status(dqn)
    assert (status.state, status.unresponsive) == ("running", False)
    with pytest.raises(InputError, match="is running"):
        in_process("clean", dqn.path, "--yes")
    with pytest.raises(InputError, match="already running"):
        resumed(dqn)
    assert replay_of(dqn)


def test_a_run_whose_host_has_died_counts_as_failed(dqn, monkeypatch):
    monkeypatch.setattr(silence, "_WATCH_SECONDS", 0.01)
    set_running(dqn, ELSEWHERE, age=240)
    os.utime(dqn.path / "status.json", (time.time() - 240,) * 2)
    assert read_status(dqn).state == "failed"


@pytest.mark.parametrize("knows_its_folder", [True, False])
def test_a_copy_of_a_live_run_leaves_the_originals_process_alone(dqn, knows_its_folder):
    if not knows_its_folder:  # as an earlier release started it
        relaunch(dqn, folder=None)
    with dqn.log("coordinator").open("a") as log, subprocess.Popen(["sleep", "600"], stdout=log) as process:
        try:
            own = this_process("coordinator", "coordinator")
            coordinator = replace(own, pid=process.pid, started=processes._started(process.pid))
            set_running(dqn, coordinator)
            copy = RunDir(shutil.copytree(dqn.path, Path("copy")))
            status = library.stop(copy.path)
            assert (status.state, status.roles, "is a copy" in status.reason) == ("stopped", [], True)
            assert resumed(copy).replay_size == 384
            assert (process.poll(), read_status(dqn).state) == (None, "running")
        finally:
            process.kill()
    assert (copy.identity().id != dqn.identity().id, copy.original()) == (True, None)


def test_a_copy_has_no_part_in_the_originals_pods_or_shared_jobs(dqn):
    place = KubernetesPlace(name="a", namespace=None, context=None)
    relaunch(dqn, kubernetes=place, packing=Packing(name="a", runs_at_once=2))
    copy = RunDir(shutil.copytree("runs", Path("copies")) / "dqn")
    assert [scheduler_name(run) for run in (dqn, copy)] == ["k8s", None]
    assert [len(control._idle_shared_jobs([run])) for run in (dqn, copy)] == [1, 0]


def test_a_moved_or_linked_run_is_no_copy(dqn):
    run_id = dqn.identity().id
    Path("link").symlink_to(dqn.path)
    assert RunDir(Path("link")).original() is None
    moved = RunDir(dqn.path.rename("moved"))
    assert (resumed(moved).env_steps, moved.identity().id) == (384, run_id)


def test_a_process_from_before_a_reboot_is_not_found():
    process = this_process("a", "a")
    assert [bool(find(replace(process, boot=boot))) for boot in (process.boot, "other")] == [True, False]


def test_the_results_of_a_run_that_lost_files_to_a_purge_are_not_overwritten(dqn):
    shutil.rmtree(dqn.path / "checkpoints")
    (dqn.path / "run.json").unlink()
    with pytest.raises(InputError, match=r"already has .*metrics"):
        serial(DQN, dqn.path)
    dqn.erase([])
    assert any(dqn.metrics.iterdir())


def test_the_files_with_the_config_are_private_and_another_user_is_told_so(_trained, dqn, monkeypatch):
    mirror = RunDir(Path("mirror"))
    mirror.claim()
    mirror.update_mirror("far", {"config.json": b"{}"})
    files = [_trained / name for name in ("config.json", "run.json", "epochs/2/start.json")]
    assert {path.stat().st_mode & 0o777 for path in (*files, mirror.path / "config.json")} == {0o600}

    def denied(path):  # permissions do not stop root, who may be running this test
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "read_bytes", denied)
    monkeypatch.setattr(os, "geteuid", lambda: dqn.path.stat().st_uid + 1)
    for read in dqn.identity, dqn.config:
        with pytest.raises(InputError, match="owner can share it with `chmod"):
            read()


def test_runs_of_different_seeds_are_evaluated_on_different_episodes(dqn):
    other = RunDir(shutil.copytree(dqn.path, Path("runs/other")))
    (other.path / "config.json").write_bytes(to_json(dqn.config().model_dump() | dict(seed=1)))

    def returns(*flags):
        return [
            result["returns"] for result in json.loads(in_process("eval", "runs", "--json", *flags).stdout)
        ]

    for first, second in returns(), returns("--seed", 3):
        assert first != second
    assert returns("--seed", 3) == [first, second]
