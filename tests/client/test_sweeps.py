import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import PPO
from hpcrl import InputError
from hpcrl.client.sweep import folder_name, parse_axes, parse_seeds

values = st.integers() | st.text(max_size=8) | st.lists(st.integers(), max_size=3)


def test_seeds():
    assert parse_seeds("0-2, 7") == [0, 1, 2, 7]


@pytest.mark.parametrize("text", ["", "4-0", "a", "-1", "1,,2", "0-99999999999"])
def test_bad_seeds(text):
    with pytest.raises(InputError):
        parse_seeds(text)


def test_commas_in_lists_do_not_split():
    axes = parse_axes(["model.hidden=[64,64],[32]", "env.id=A-v0,it's,it's"], "1")
    assert axes == {"model.hidden": [[64, 64], [32]], "env.id": ["A-v0", "it's"], "seed": [1]}


@given(st.lists(values, min_size=1, max_size=4, unique_by=repr))
def test_any_literals_are_swept_as_they_are(chosen):
    assert parse_axes(["key=" + ",".join(map(repr, chosen))], None) == {"key": chosen}


@given(st.lists(values, min_size=2, max_size=2, unique_by=repr))
def test_folder_names_are_safe_and_differ(pair):
    first, second = (folder_name({"env.kwargs.a": value, "seed": 0}) for value in pair)
    assert re.fullmatch(r"a=[\w.,=+-]+", first)
    assert first != second


def test_a_dry_run_shows_one_array_and_its_cost(run):
    flags = ["--seeds", "0-2", "--sweep", "algo.learning_rate=1e-3,3e-4", "--parallel", 2, "--time", "2h"]
    run.write(PPO, learner=dict(gpus_per_rank=1))
    text = run.command("submit", "--dry-run", *flags, env=os.environ | {"PATH": ""}).stdout
    assert "#SBATCH --array=0-5%2" in text
    assert "learning_rate=0.0003,seed=2" in text
    assert "6 run(s), 2 at a time, each with 1 node(s), 4 cores and 1 GPU(s)" in text
    assert "48.0 CPU hours and 12.0 GPU hours" in text
    assert not run.path.exists()
