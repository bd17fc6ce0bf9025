"""Runs from before a default changed go on with the value that they began with."""

import json

import pytest

from hpcrl.config.changes import differences, flat
from hpcrl.config.fields import merged
from hpcrl.config.loading import load
from hpcrl.store.identity import Identity, Launch
from hpcrl.store.migrations import search_config, stored_config, with_first_defaults

FIRST = Identity(id="a", launch=Launch(cwd="."))
BITS = dict(factory="hpcrl.games.bit_flipping:BitFlipping")
ATARI = {"eval.epsilon": 0, "env.kwargs.fire_on_life_loss": False}
# A config, what b515117 stored for its `algo` that differs today, and what its run must go on with.
CASES = {
    "c51": (dict(algo=dict(name="dqn", distribution="categorical")), {}, {"algo.clip_returns": True}),
    "hindsight": (
        dict(env=BITS | dict(id=None), algo=dict(name="dqn", hindsight="final")),
        dict(hindsight_steps=50),
        {"algo.hindsight_steps": 50, "algo.hindsight_infers_ends": False},
    ),
    "no hindsight": (dict(algo=dict(name="sac")), dict(hindsight_steps=50), {"algo.hindsight_steps": 50}),
    "td3+bc": (
        dict(algo=dict(name="td3", bc_alpha=2.5)),
        dict(normalize_observations=False),
        {"algo.normalize_observations": False},
    ),
    "cloning": (
        dict(algo=dict(name="bc", dataset="a.h5")),
        dict(validation_share=0.1),
        {"algo.validation_share": 0.1},
    ),
    "v4": (dict(env=dict(id="PongNoFrameskip-v4")), {}, ATARI),
    "v5": (dict(env=dict(id="ALE/Pong-v5")), {}, ATARI | {"env.kwargs.episodic_life": True}),
}


@pytest.mark.parametrize(("sections", "algo", "expected"), CASES.values(), ids=CASES)
def test_a_run_keeps_its_settings_when_read_when_run_again_and_in_a_search(
    tmp_path, sections, algo, expected
):
    written = merged(dict(env=dict(id="CartPole-v1"), algo=dict(name="ppo")), sections)
    data = json.loads(load(written).model_dump_json())
    del data["eval"]["epsilon"], data["env"]["return_weights"]
    data["eval"]["max_episode_steps"] = 27_000
    data["algo"] = {
        key: value
        for key, value in (data["algo"] | algo).items()
        if key not in ("clip_returns", "hindsight_infers_ends")
    }
    stored = stored_config(data, tmp_path)
    assert expected.items() <= flat(stored.model_dump()).items()
    assert stored.eval.max_episode_steps == 27_000
    assert not stored.algo.idle_keys()
    assert not differences(stored, with_first_defaults(load(written), stored, FIRST))
    trial = search_config(written | dict(tune=dict(space={})), stored, FIRST)
    del trial["tune"]
    assert not differences(stored, load(trial))


def test_a_search_keeps_the_settings_of_a_variant_that_its_first_trial_is_not():
    written = dict(env=dict(id="CartPole-v1"), algo=dict(name="dqn"))
    tune = dict(space={"algo.distribution": [None, "categorical"]})
    for identity, clips in (FIRST, True), (Identity.new(FIRST.launch), False):
        begun = search_config(written | dict(tune=tune), load(written), identity)
        assert load(begun, {"algo.distribution": "categorical"}).algo.clip_returns is clips


def test_a_new_td3_bc_normalises_its_states_unless_told_or_given_a_network():
    def normalizes(model=None, **algo):
        config = dict(env=dict(id="Pendulum-v1"), model=model or {}, algo=dict(name="td3") | algo)
        return load(config).model_dump()["algo"]["normalize_observations"]

    assert normalizes(bc_alpha=2.5)
    assert not normalizes() and not normalizes(bc_alpha=2.5, normalize_observations=False)
    assert not normalizes(dict(factory="mine:encoder"), bc_alpha=2.5)
