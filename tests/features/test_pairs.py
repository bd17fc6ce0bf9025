"""Each pair of features trains a task to its known answer, or is refused by `hpcrl check`."""

from pathlib import Path

import pytest
import torch

import hpcrl as library
from harness import in_process
from hpcrl.results.recording import record
from pairs import FEATURES, PAGE, PAIRS, choice, config_for, page, refusal

WORKING = [pair for pair in PAIRS if not choice(pair)[1]]
REFUSED = [pair for pair in PAIRS if pair not in WORKING]
NEED_PROCESSES = {"inference server", "ranks"}


def run_for(pair):
    """Returns the features and the algorithm of the run that tests a pair.

    Starting processes takes most of the time. Ranks change only how a run learns, and a server only how it
    acts, so one run has both where it can.
    """
    name = choice(pair)[0]["algo"]["name"]
    wider = tuple(feature for feature in FEATURES if feature in {*pair, *NEED_PROCESSES})
    return wider if NEED_PROCESSES & set(pair) and not refusal(config_for(wider, name)) else pair, name


RUNS = list(dict.fromkeys(map(run_for, WORKING)))


def test_the_manual_has_the_present_table():
    assert PAGE.read_text() == page()


@pytest.mark.parametrize("pair", REFUSED, ids=" and ".join)
def test_check_refuses_the_pair(run, pair):
    with pytest.raises(library.InputError, match="The config is not valid"):
        in_process("check", run.write(choice(pair)[0]).config_file)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "name"), RUNS, ids=[" and ".join(features) for features, _ in RUNS])
def test_the_pair_learns_the_task(run, features, name, monkeypatch):
    config = config_for(features, name)
    is_serial = not NEED_PROCESSES & set(features)
    if is_serial:  # the pairs with processes generate code, which takes most of a compilation's time
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="aot_eager"))
    if "dataset" in features:
        online = config_for({"team", "recurrent"} & set(features), name)
        record(run.write(online).config_file, Path("data.h5"), 128, script="random", seed=0, sample=False)
    start = library.tune if "scheduler" in features else library.run
    result = start(run.write(config).config_file, run_dir=run.path, serial=is_serial, check=False)
    solved = [
        status
        for status in (result if "scheduler" in features else [result])
        if "eval_return" in status.reason
    ]
    assert solved, result
    assert solved[0].warnings == []
    assert len(set(solved[0].weights_digests)) == 1
    assert library.load_policy(solved[0].run_dir).evaluate(32, seed=1) == [1.0] * 32
    if "callbacks" in features and "dataset" not in features:
        assert max(row["return"] for row in library.metrics(solved[0].run_dir)) > 1
