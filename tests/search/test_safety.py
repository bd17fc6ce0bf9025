"""A search that meets NaN, purges, rival commands, copies and edits."""

import contextlib
import functools
import json
import os
import shutil
import stat
from pathlib import Path

import msgspec
import pytest

import hpcrl as library
from harness import PPO, in_process, toy
from hpcrl import InputError, RunError
from hpcrl.client import control, foreground, searching
from hpcrl.client.where import Where
from hpcrl.config.loading import load
from hpcrl.platforms.job.job import Job
from hpcrl.platforms.local.serial_job import SerialJob
from hpcrl.platforms.search_status import read_search
from hpcrl.platforms.site_profile import load_profile
from hpcrl.runtime.coordinator.progress_log import ProgressLog
from hpcrl.search.supply import TrialSupply
from hpcrl.search.trials import read_trials
from hpcrl.store.files import to_json
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir, read_trial, trial_path

REWARD = "env.kwargs.reward"
BASE = PPO | dict(
    env=toy("Paid"),
    eval=dict(every_steps=128, episodes=1),
    stop=dict(env_steps=256),
    model=dict(hidden=[4]),
    tune=dict(space={REWARD: [1, 2, 3]}, trials=2, parallel=1, sampler="random"),
)
OBJECTIVE = """
import hpcrl

class Objective(hpcrl.Callback):
    def on_evaluation(self, run, result):
        is_broken = run.get("tune.trial") == {broken} and result["env_steps"] > 128
        run.log(error=float("nan") if is_broken else 0.1 + run.get("tune.trial"))
"""


def _train_here(job, run, index):
    """Saves importing torch for each trial."""
    job._post_mortem = False
    SerialJob._occupy(job, run, index)


@pytest.fixture(autouse=True)
def _trials_train_in_this_process(monkeypatch):
    monkeypatch.setattr(Job, "_occupy", _train_here)


def write_config(code="", **sections):
    Path("config.py").write_text(f"{code}\nconfig = {BASE | sections!r}\n")


def tune(**overrides):
    library.tune("config.py", run_dir="search", overrides=overrides, serial=True, check=False)
    return SearchDir(Path("search"))


def starting():
    where = Where(serial=True)
    return searching.starting(Path("config.py"), Path("search"), {}, load_profile(), where, check=False)


def train(start, observer=lambda _: None):
    foreground.train(start.requests, start.where, start.written(), observer, is_sweep=True)
    return read_search(start.search)


def extend(trials):
    return library.resume("search", overrides={"tune.trials": trials}, check=False)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "_occupy", _train_here)
        write_config()
        tune()
    return folder


@pytest.fixture
def search(_finished):
    """A copy of a search whose two trials have completed."""
    shutil.copytree(_finished, ".", dirs_exist_ok=True)
    return SearchDir(Path("search"))


def test_files_that_hold_the_config_are_private(search):
    files = [search.file, search.best, *map(trial_path, search.runs())]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


def with_objective(broken, env_steps=256, **settings):
    settings = BASE["tune"] | dict(metric="eval/error", direction="minimize") | settings
    module = f"objective_{broken}"  # this process keeps the modules that it has imported
    Path(f"{module}.py").write_text(OBJECTIVE.format(broken=broken))
    write_config(callbacks=[f"{module}:Objective"], tune=settings, stop=dict(env_steps=env_steps))


def test_a_trial_that_has_become_nan_neither_leads_nor_stays_in_best_py():
    with_objective(broken=0)
    status = read_search(search := tune())
    assert [(trial.is_nan, trial.score) for trial in status.trials] == [(True, None), (False, 1.1)]
    assert load(search.best).env.kwargs["reward"] == status.trials[1].values[REWARD]
    printed = in_process("status", "search").stdout
    assert ("NaN" in printed, "The leader is trial 1" in printed) == (True, True)

    leader = status.trials[1].runs[0]
    trial_path(leader.run).write_bytes(
        to_json(msgspec.structs.replace(leader.trial, score=None, is_nan=True))
    )
    library.wait("search")
    assert (read_search(search).state, list(search.path.glob("best*"))) == ("failed", [])


def test_asha_prunes_a_trial_that_is_nan_at_a_rung_even_if_it_is_the_first_there():
    with_objective(broken=0, env_steps=384, scheduler="asha", every_steps=256)
    broken, steady = read_search(tune()).trials
    assert (broken.pruned, steady.state) == ("pruned at 256 env steps, where its score was NaN", "completed")


def test_a_member_that_is_nan_takes_a_parent():
    space = {"algo.learning_rate": [1e-3, 1e-4]}
    with_objective(broken=1, env_steps=384, scheduler="pbt", every_steps=256, space=space)
    steady, broken = (trial.runs[0].trial for trial in read_search(tune()).trials)
    assert (steady.exploits, [exploit.parent for exploit in broken.exploits]) == ([], [0])


def test_trials_that_are_nan_from_the_start_do_not_stop_the_search(monkeypatch):
    add = ProgressLog._add

    def add_with_error(log, kind, progress, values):
        is_broken = read_trial(log._owner.run).number < 3
        add(log, kind, progress, values | dict(error=float("nan") if is_broken else 0.5))

    monkeypatch.setattr(ProgressLog, "_add", add_with_error)
    write_config(stop=dict(env_steps=128))
    status = read_search(tune(**{"tune.trials": 4, "tune.metric": "train/error"}))
    assert (status.state, [trial.score for trial in status.trials]) == ("completed", [None, None, None, 0.5])


def test_the_leader_is_ranked_by_its_evaluation_and_reported_by_its_retest(monkeypatch):
    rows = ProgressLog.rows

    def rows_with_reversed_retests(log, kind):
        if kind == "retest":
            return [row | {"kind": kind, "return": -row["return"]} for row in rows(log, "eval")[-1:]]
        return rows(log, kind)

    monkeypatch.setattr(ProgressLog, "rows", rows_with_reversed_retests)
    write_config(tune=BASE["tune"] | dict(space={REWARD: [1, 2]}))
    printed = in_process("tune", "config.py", "--run-dir", "search", "--serial", "--no-check").stdout
    for text in printed, Path("search/best.py").read_text().replace("'", ""):
        assert "unselected score is eval/return -8, on new episodes" in text
        assert "ranking score is eval/return 8, which is selected" in text
    trials = [run["trial"] for run in json.loads(in_process("status", "search", "--json").stdout)]
    assert sorted((trial["score"], trial["retest_score"]) for trial in trials) == [(4, -4), (8, -8)]


def lose(path, how):
    if how == "emptied":
        path.write_bytes(b"")
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


@pytest.mark.parametrize(
    ("name", "how", "fix"),
    [
        ("trial=000,seed=0/run.json", "deleted", "no readable run.json.*move the run's folder"),
        ("trial=000,seed=0/run.json", "emptied", "no readable run.json.*move the run's folder"),
        ("trial=000,seed=0/trial.json", "deleted", "no readable trial.json.*move the run's folder"),
        ("trial=000,seed=0/trial.json", "emptied", "no readable trial.json.*move the run's folder"),
        ("trial=000,seed=0/config.json", "deleted", "config.json.*Restore it"),
        ("trial=000,seed=0/code", "deleted", "has lost .*Copy the files of .*search/code"),
        ("code/toys.py", "deleted", "has lost toys.py. Copy the files of .*seed=0/code"),
        ("search.json", "deleted", "search.json.*Restore it"),
    ],
)
def test_a_search_that_has_lost_a_file_keeps_the_rest_and_says_how_to_mend_it(search, name, how, fix):
    search.run(0, 0).claim().set_state("stopped", "")
    lose(search.path / name, how)
    before = contents("search")
    for go_on in functools.partial(extend, 3), functools.partial(tune, **{"tune.trials": 3}):
        with pytest.raises(InputError, match=f"(?s){fix}"):
            go_on()
    assert contents("search") == before


def test_a_search_with_an_empty_trial_json_is_shown_and_stopped_and_goes_on_once_mended(search):
    lose(trial_path(search.run(0, 0)), "emptied")
    assert "no readable trial.json" in in_process("status", "search").stderr
    assert "trial 1" in in_process("table", "search").stdout
    in_process("stop", "search")
    search.run(0, 0).path.rename("kept")
    library.resume("search", check=False)
    assert [trial.state for trial in read_search(search).trials] == ["completed", "completed"]


@pytest.mark.parametrize("name", ["run.json", "config.json", "status.json", "code"])
def test_a_completed_trial_that_has_lost_a_file_keeps_its_score_and_its_checkpoints(search, name):
    run, score = search.run(0, 0), read_search(search).trials[0].score
    weights = {path: data for path, data in contents(run.checkpoints("main")).items() if "model" in path.name}
    lose(run.path / name, "deleted")
    extend(3)
    status = read_search(search)
    assert (status.state, len(status.trials), status.trials[0].score) == ("completed", 3, score)
    assert weights and set(weights.values()) <= set(contents(run.path).values())


def test_a_search_whose_every_run_json_is_lost_is_not_started_over(search):
    for run in search.runs():
        lose(run.path / "run.json", "deleted")
    before = contents("search")
    with pytest.raises(InputError, match=r"readable run.json"):
        tune()
    assert contents("search") == before


def test_a_live_search_goes_on_past_a_purged_trial_and_then_says_so(search, monkeypatch):
    def purge_and_train(job, run, index):
        for path in contents(search.run(0, 0).path):
            path.unlink()
        return _train_here(job, run, index)

    monkeypatch.setattr(Job, "_occupy", purge_and_train)
    with pytest.raises(RunError, match=r"trial=000,seed=0 has no readable run.json or trial.json"):
        extend(4)
    assert [trial.number for trial in read_search(search).trials if trial.state == "completed"] == [1, 2, 3]


def test_what_a_killed_command_has_left_of_a_run_is_replaced(search):
    search.run(2, 0).claim()
    assert [status.state for status in extend(3)] == ["completed"] * 3


def test_of_two_commands_that_both_found_no_search_the_second_changes_nothing():
    write_config(stop=dict(env_steps=128))
    with starting() as first, starting() as second:
        train(first)
        before = contents("search")
        with pytest.raises(InputError, match="Another command is starting"):
            train(second)
    assert (contents("search"), read_search(first.search).state) == (before, "completed")


def test_a_command_that_comes_while_another_writes_or_trains_changes_nothing(monkeypatch):
    refusals = []

    def refused():
        before = contents("search")
        with pytest.raises(InputError) as error:
            tune()
        assert contents("search") == before
        refusals.append(str(error.value))

    monkeypatch.setattr(control, "end_jobs", lambda _: refused())  # search.json is written, and no run yet
    write_config(stop=dict(env_steps=128))
    with starting() as start:
        assert train(start, lambda _: refused()).state == "completed"
    assert "Another command is starting" in refusals[0]
    assert refusals[1:] and all("is live" in refusal for refusal in refusals[1:])


def test_a_start_that_was_killed_blocks_nothing_on_its_host():
    write_config(stop=dict(env_steps=128))
    if not (pid := os.fork()):
        control.end_jobs = lambda _: os._exit(0)
        try:
            tune()
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert read_search(tune()).state == "completed"


def test_tune_again_is_refused_if_the_code_has_changed_but_not_for_a_comment(search):
    write_config("# a remark")
    tune()
    write_config("def helper(): ...")
    with pytest.raises(InputError, match=r"other code. Choose another --run-dir"):
        tune()


def test_tune_again_is_refused_if_the_initial_weights_have_changed_but_not_if_they_are_gone(search):
    first, second = (run.best_weights("main").read_bytes() for run in search.runs())
    shutil.rmtree("search")
    Path("start.safetensors").write_bytes(first)
    write_config(init_from="start.safetensors", stop=dict(env_steps=128), tune=BASE["tune"] | dict(trials=1))
    tune()
    Path("start.safetensors").write_bytes(second)
    with pytest.raises(InputError, match="other initial weights"):
        tune()
    Path("start.safetensors").unlink()
    assert read_search(tune()).state == "completed"


def test_an_edited_best_py_stays_until_the_leader_changes_and_is_then_kept_beside_it(search):
    edited = search.best.read_text() + "config['seed'] = 7\n"
    search.best.write_text(edited)
    library.wait("search")
    assert search.best.read_text() == edited
    status = read_search(search)
    (other,) = (trial.runs[0] for trial in status.trials if trial.number != status.leader.number)
    for score in 100.0, 200.0:
        trial_path(other.run).write_bytes(to_json(msgspec.structs.replace(other.trial, score=score)))
        library.wait("search")
    assert load(search.best).env.kwargs["reward"] == other.trial.values[REWARD]
    (kept,) = search.path.glob("best-*")
    assert (kept.read_text(), kept.name in in_process("status", "search").stdout) == (edited, True)


def test_a_copy_of_a_search_does_not_have_the_originals_process(search):
    with search.in_foreground():
        copy = SearchDir(Path(shutil.copytree("search", "copy")))
        assert (search.has_foreground, copy.has_foreground) == (True, False)


def test_a_run_on_a_host_whose_clock_is_behind_still_counts_as_under_way(search, monkeypatch):
    monkeypatch.setattr(RunDir, "original", lambda _: None)  # the fixture is a copy, and none is live
    run = search.run(0, 0)
    record = msgspec.structs.replace(run.record(), state="running", heartbeat=1.0)
    (run.path / "status.json").write_bytes(to_json(record))
    supply = TrialSupply(search, run.identity().launch, "job")
    assert supply._is_undecided(read_trials(search, search.record().tune))


def test_a_trials_code_is_as_private_as_the_searchs(search):
    (search.code / "toys.py").chmod(0o600)
    (search.code / "origins.json").chmod(0o644)
    extend(4)
    code = search.run(3, 0).code
    assert [stat.S_IMODE((code / name).stat().st_mode) for name in ("toys.py", "origins.json")] == [
        0o600,
        0o644,
    ]
