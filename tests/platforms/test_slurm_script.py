"""What needs no Slurm. tests/cluster submits these scripts to a real one."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import DQN, configured
from hpcrl import InputError
from hpcrl.platforms.slurm import commands, job_builders
from hpcrl.platforms.slurm.sbatch_options import format_time, parse_directives, parse_time, slurm_options
from hpcrl.store.identity import Launch
from hpcrl.store.rundir import RunDir


@pytest.fixture(autouse=True)
def _without_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


def job(*settings, path="/runs/a", **sections):
    options = slurm_options({}, parse_directives(settings), None, {})
    return job_builders.main_job(
        RunDir(Path(path)), configured(DQN, **sections), Launch(cwd="/home", slurm=options)
    )


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("5:30", 330), ("2:00:01", 7201), ("1-12", 129600), ("1-0:30", 88200), ("24h", 86400),
     ("1d30m", 88200), ("UNLIMITED", None)],
)  # fmt: skip
def test_times(text, seconds):
    assert parse_time(text) == seconds


@given(st.text("0123456789:-dhms x", max_size=9))
def test_any_time_is_refused_or_survives_formatting(text):
    try:
        seconds = parse_time(text)
    except InputError:
        return
    assert parse_time(format_time(seconds)) == seconds


@pytest.mark.parametrize(
    ("gres", "count"),
    [("(null)", 0), ("gpu:4", 4), ("gpu:a100:4(S:0-1),shard:8", 4), ("gpu:v100:2,gpu:t4:1", 3),
     ("gpumem:80G", 0), ("gpu:2(IDX:0,3)", 2), ("gpu(IDX:0-1,3)", 3), ("gres/gpu:2", 2)],
)  # fmt: skip
def test_gpus_are_counted(gres, count):
    assert commands.count_gpus(gres) == count


def test_the_job_asks_for_what_the_plan_needs():
    directives = job(
        "time=4m", learner=dict(nodes=2, ranks_per_node=4, gpus_per_rank=1), collector=dict(count=6)
    ).directives
    wanted = {
        "nodes": "2",
        "ntasks-per-node": "4",
        "gpus-per-node": "4",
        "cpus-per-task": "3",
        "signal": "B:USR2@60",
    }
    assert directives.items() >= wanted.items()


def test_any_directive_can_be_added_replaced_or_removed():
    text = job(
        "mem=", "cpus_per_task=7", "exclusive", "gres=gpu:a100:1", learner=dict(gpus_per_rank=1)
    ).text()
    assert {"#SBATCH --cpus-per-task=7", "#SBATCH --exclusive", "#SBATCH --gres=gpu:a100:1"} <= set(
        text.splitlines()
    )
    assert "--mem" not in text
    assert "--gpus-per-node" not in text


@given(st.text("a '\"$()`;#%é", min_size=1, max_size=12))
def test_paths_stay_text(name):
    assert shlex.split(job(path=f"/runs/{name}").text().splitlines()[-1])[-1] == f"/runs/{name}"


@pytest.mark.parametrize("setting", ["comment=a\nrm -rf x", "a b=c", "-p=gpu", "time=soon"])
def test_directives_that_are_no_directives_are_refused(setting):
    with pytest.raises(InputError):
        job(setting)


def test_a_later_directive_drops_its_rivals_but_not_other_resources():
    profile = slurm_options({}, {"mem-per-cpu": "4G", "gres": "tmp:10"}, None, {})
    options = slurm_options({}, {"mem": "1G", "gpus": 2}, None, {}, profile)
    assert options.directives == {"mem": "1024M", "gres": "tmp:10", "gpus": "2"}
