"""The layout changes neither the age of the acting weights nor the length of the warm-up."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcrl as library
from harness import configured, in_process, serial

PENDULUM = dict(
    env=dict(id="Pendulum-v1"),
    algo=dict(name="toy_probe:Probe"),
    eval=dict(every_steps=None),
    stop=dict(env_steps=3072),
)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        dict(collector=dict(count=16)),
        dict(collector=dict(envs=256)),
        dict(collector=dict(envs=256), algo=dict(n_step=3)),
        dict(collector=dict(count=3, envs=5)),
        pytest.param(dict(learner=dict(ranks_per_node=2), collector=dict(count=4)), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sac_has_the_same_lag_and_warm_up(run, sections):
    config_file = run.write(PENDULUM, **sections).config_file
    status = library.run(config_file, run_dir=run.path, serial="learner" not in sections, check=False)
    rows = run.rows("train")
    assert (rows[-1]["random_steps"], rows[-1]["largest_lag"], status.warnings) == (1024, 64, [])
    assert sum(row["policy_lag"] for row in rows[-24:]) / 24 >= 48
    assert {row["discarded_share"] for row in rows} == {0}


@pytest.mark.parametrize("envs", [8, 256])
def test_a_ranks_own_envs_have_the_warm_up_and_no_lag(envs):
    algo = dict(warmup_steps=1000, steps_per_update=1)  # whose defaults grow with the number of envs
    serial(PENDULUM, env=dict(id=None, factory="toy_tensors:Aim"), algo=algo, learner=dict(envs=envs))
    last = library.metrics("run")[-1]
    assert (last["random_steps"], last["largest_lag"]) == (1024, 0)


@given(
    age=st.integers(0, 5000),
    ratio=st.sampled_from([0.25, 0.3, 1.0, 4.0, 7.7]),
    publish=st.none() | st.integers(1, 2000),
    ranks=st.integers(1, 16),
)
def test_no_settings_let_the_lag_pass_its_bound(age, ratio, publish, ranks):
    algo = dict(name="dqn", max_weights_age=age, steps_per_update=ratio, publish_every_steps=publish)
    config = configured(PENDULUM, algo=algo, learner=dict(ranks_per_node=ranks))
    cadence, earned = config.cadence, config.algo.updates_earned
    for iteration in range(40):
        leased, learned = (
            cadence.iteration_steps * count for count in (iteration, iteration + cadence.max_lag)
        )
        assert earned(learned) - earned(leased) <= math.ceil(age)


@pytest.mark.parametrize(
    ("algo", "setting"),
    [
        (dict(name="sac"), "algo.max_weights_age=2048"),
        (dict(name="ppo", unroll_steps=16), "algo.batch_steps=4096"),
    ],
)
def test_check_and_status_name_the_key_that_uses_all_envs(run, algo, setting):
    run.write(PENDULUM, algo=algo, collector=dict(envs=256), stop=dict(env_steps=64))
    assert f"set {setting}" in " ".join(in_process("check", run.config_file).stdout.split())
    library.run(run.config_file, run_dir=run.path, serial=True, check=False)
    assert f"set {setting}" in " ".join(in_process("status", run.path).stdout.split())
    key, value = setting.removeprefix("algo.").split("=")
    raised = configured(PENDULUM, algo=algo | {key: int(value)}, collector=dict(envs=256))
    assert (raised.turn_taking, raised.cadence.unrolls) == (None, 256)
