"""DI-engine's formats, in files written for these tests."""

import copy
import functools
import operator
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import hpcrl as library
from harness import hpcrl
from hpcrl import InputError
from hpcrl.compat.loading import ConfigSource, load_any
from hpcrl.compat.native_config import source_of
from hpcrl.config.fields import merged
from hpcrl.envs import make_envs
from hpcrl.learning.factory import make_algorithm

SAMPLES = Path(__file__).with_name("foreign")


def written(kind="dqn", env_type="cartpole", system=None, guard="", **main):
    main = merged(
        dict(exp_name="./out/trial", env=dict(collector_env_num=4, stop_value=195), policy={}), main
    )
    lines = [
        "from easydict import EasyDict",
        "from ding.utils import anything",
        f"main_config = EasyDict({main!r})",
        f"create_config = EasyDict(env=dict(type={env_type!r}), policy=dict(type={kind!r}))",
        f"system_config = {system!r}" if system else "",
        f"if __name__ == '__main__':\n    {guard}" if guard else "",
    ]
    (path := Path("theirs.py")).write_text("\n".join(lines))
    return path


def fates(path, **overrides):
    return {one.key: one.fate for one in ConfigSource(path).findings(overrides)}


def test_dqn_has_di_engines_defaults_and_the_main_guards_budget():
    config = load_any(
        written(guard="serial_pipeline((main_config, create_config), seed=3, max_env_step=int(1e5))")
    )
    algo = config.algo
    assert (config.name, config.seed, config.env.id, config.stop.env_steps) == (
        "trial",
        3,
        "CartPole-v0",
        100_000,
    )
    assert (algo.discount, algo.n_step, algo.loss, algo.max_grad_norm) == (0.97, 1, "squared", None)
    assert algo.batch_size / algo.steps_per_update == 3 * 64 / 8
    assert algo.epsilon.at(10_000) == pytest.approx(0.1 + 0.85 / np.e)
    assert (config.eval.every_steps, config.eval.episodes, config.learner.device) == (2667, 4, "cpu")
    assert "ding" not in sys.modules


@pytest.mark.parametrize(
    ("kind", "env_type", "main", "parameters"),
    [
        # 4-128-128-64, and then two heads of 64-64-2 and 64-64-1.
        ("dqn", "cartpole", {}, 640 + 16512 + 8256 + 2 * 4160 + 130 + 65),
        (
            "ppo",
            "cartpole",
            dict(policy=dict(collect=dict(n_sample=256), model=dict(critic_head_layer_num=0))),
            640 + 16512 + 8256 + 4160 + 130 + 65,
        ),
        # An actor of 3-64-64-2, two critics of 4-64-64-1, and the temperature.
        ("sac", "pendulum", {}, 256 + 4160 + 130 + 2 * (320 + 4160 + 65) + 1),
        ("td3", "pendulum", {}, 256 + 4160 + 65 + 2 * (320 + 4160 + 65)),
        ("ddpg", "pendulum", {}, 256 + 4160 + 65 + 320 + 4160 + 65),
        # One head, with 51 atoms or 32 quantiles for each action.
        ("c51", "cartpole", {}, 640 + 16512 + 8256 + 4160 + 65 * 2 * 51),
        ("qrdqn", "cartpole", {}, 640 + 16512 + 8256 + 4160 + 65 * 2 * 32),
        ("dqn", "taxi", {}, 35 * 128 + 16512 + 8256 + 2 * 4160 + 65 * 6 + 65),
        # Convolutions of 8, 8 and 16 channels, 784-16, and the two heads.
        (
            "dqn",
            "atari",
            dict(
                env=dict(env_id="PongNoFrameskip-v4"),
                policy=dict(model=dict(encoder_hidden_size_list=[8, 8, 16])),
            ),
            2056 + 1032 + 1168 + 12560 + 2 * 272 + 102 + 17,
        ),
    ],
)
def test_networks_have_di_engines_shapes(kind, env_type, main, parameters):
    config = load_any(written(kind, env_type, **main))
    model = make_algorithm(config, make_envs(config.env, 1).spec).model
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "rainbow",
            dict(noisy=True, prioritized=True, priority_alpha=0.6, n_step=3, discount=0.99, max_value=10),
        ),
        ("mdqn", dict(munchausen=0.9, munchausen_temperature=0.03, n_step=1)),
        ("a2c", dict(discount=0.9, standardize_advantages=False, minibatch_size=64, value_weight=0.5)),
        (
            "ddpg",
            dict(critics=1, actor_every_updates=1, target_noise=0, target_step=0.005, warmup_steps=25_000),
        ),
        (
            "td3",
            dict(
                critics=2, actor_every_updates=2, target_noise=0.2, target_step=0.009975, learning_rate=1e-3
            ),
        ),
        ("td3_bc", dict(bc_alpha=2.5, dataset="demos.hdf5", max_grad_norm=1, warmup_steps=0)),
    ],
)
def test_the_other_policies_have_di_engines_defaults(kind, expected):
    algo = load_any(written(kind, policy=dict(collect=dict(n_sample=128, data_path="demos.hdf5")))).algo
    assert {key: getattr(algo, key) for key in expected} == expected


def test_hindsight_and_random_network_distillation_are_translated():
    policy = dict(collect=dict(n_episode=8), other=dict(her=dict(her_strategy="final")))
    algo = load_any(written("dqn", "bitflip", env=dict(n_bits=5), policy=policy)).algo
    assert (algo.hindsight, algo.hindsight_steps, algo.steps_per_update) == ("final", 5, 8 * 5 / 3)
    guard, main = (
        "serial_pipeline_reward_model_onpolicy([], seed=0)",
        dict(reward_model=dict(learning_rate=0.5)),
    )
    path = written("ppo", guard=guard, policy=dict(collect=dict(n_sample=64)), **main)
    path.write_text(path.read_text() + "\ncreate_config.reward_model = dict(type='rnd')\n")
    algo = load_any(path).algo
    assert (algo.name, algo.rnd_learning_rate, algo.rnd_hidden, algo.rnd_outputs) == (
        "rnd",
        0.5,
        [64, 64],
        128,
    )


def test_a_parallel_config_gets_nodes_and_ranks_and_keeps_its_replay_ratio():
    policy = dict(
        learn=dict(batch_size=32, learner=dict(learner_num=2)),
        collect=dict(n_sample=16, collector=dict(collector_num=3)),
    )
    config = load_any(written("dqn_command", system=dict(learner_gpu_num=4, path_data="."), policy=policy))
    assert (config.learner.nodes, config.learner.ranks_per_node, config.collector.count) == (2, 4, 3)
    assert (config.algo.batch_size, config.algo.batch_size / config.algo.steps_per_update) == (
        256,
        3 * 32 / 16,
    )


def test_each_algorithm_reads_its_own_discount_and_every_key_has_a_fate():
    policy = dict(
        discount_factor=0.1,
        collect=dict(discount_factor=0.2, n_sample=64),
        learn=dict(discount_factor=0.3),
        odd=1,
    )
    for kind, discount in dict(dqn=0.1, r2d2=0.1, ppo=0.2, impala=0.3, sac=0.3).items():
        assert load_any(written(kind, policy=policy)).algo.discount == discount
    found = fates(written("r2d2", policy=policy | dict(model=dict(res_link=True))))
    assert found["policy.discount_factor"] == "used"
    assert found["policy.learn.discount_factor"] == "no effect"
    assert found["policy.model.res_link"] == found["policy.odd"] == "unsupported"


@pytest.mark.parametrize(
    "sections",
    [dict(env=dict(delay=20)), dict(policy=dict(odd=1)), dict(kind="impala", policy=dict(priority=True))],
)
def test_a_key_that_would_change_the_experiment_is_refused_for_training(sections):
    file = written(**sections)
    assert load_any(file).algo.name == sections.get("kind", "dqn")  # as `check` and `convert` read it
    with pytest.raises(InputError, match="would be another experiment"):
        library.run(file, serial=True, overrides={"stop.updates": 1})
    assert not Path("runs").exists()


def test_envs_keep_their_meaning():
    discrete = make_envs(load_any(written("dqn", "pendulum", env=dict(continuous=False))).env, 1)
    assert discrete.spec.actions.choices == (11,)
    endless = make_envs(load_any(written(policy=dict(learn=dict(ignore_done=True)))).env, 1)
    endless.reset([0])
    steps = [endless.step(np.zeros(1, int)) for _ in range(20)]
    assert any(step.truncated for step in steps)
    assert not any(step.terminated for step in steps)
    assert load_any(written("sac", "mujoco", env=dict(env_id="Ant-v3"))).env.kwargs == {
        "use_contact_forces": True
    }
    assert load_any(written("sac", "bipedalwalker", env=dict(rew_clip=True))).algo.reward_weights == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(kind="qmix"), "policy type 'qmix' is not supported"),
        (dict(env_type="smac"), "env type 'smac' is not supported"),
        (dict(reward_model=dict(type="gail")), "reward_model section"),
        (dict(world_model=dict(type="ensemble")), "world_model section"),
        (dict(guard="serial_pipeline_sqil(main_config)"), "is for serial_pipeline_sqil"),
        (
            dict(kind="bc", policy=dict(collect=dict(data_path="expert.pkl"))),
            "'expert.pkl', a pickled dataset",
        ),
        (dict(kind="ppo"), "policy.collect.n_sample is None"),
        (dict(guard="pass\nimport nowhere"), "ModuleNotFoundError at line 8"),
    ],
)
def test_what_is_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        load_any(written(**arguments))


KEYS = [
    "env.stop_value",
    "env.evaluator_env_num",
    "env.evaluator_episode_num",
    "exp_name",
    "policy.nstep",
    "policy.priority",
    "policy.learn.batch_size",
    "policy.model.encoder_hidden_size_list",
    "policy.model.head_layer_num",
    "policy.other.eps.start",
    "policy.burnin_step",
]


@given(
    st.sampled_from(["dqn", "r2d2", "impala", "sac"]),
    st.sampled_from(KEYS),
    st.none() | st.integers(-2, 9) | st.text(max_size=2) | st.lists(st.integers(0, 9), max_size=2),
)
def test_any_value_converts_to_the_same_config_or_is_refused(kind, key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    try:
        config = load_any(written(kind, **value))
    except InputError:
        return
    Path("ours.py").write_text(source_of(config, "theirs.py", []))
    assert load_any(Path("ours.py")) == config


def test_the_older_layout_asks_for_an_expert():
    with pytest.raises(InputError, match="needs an expert"):
        load_any(SAMPLES / "older.py")
    config = load_any(SAMPLES / "older.py", {"algo.expert": "toys:balance"})
    assert (config.algo.max_reuse, config.algo.replay_capacity, config.collector.count) == (6, 5000, 2)
    assert (config.stop.eval_return, config.eval.episodes) == (150, 6)
    found = fates(SAMPLES / "older.py", **{"algo.expert": "runs/x"})
    assert found["coordinator.commander.replay_buffer_cfg.agent.meta_maxlen"] == "used"
    assert found["learner0.host"] == "no effect"


def test_a_dijob_converts_and_trains_and_its_commands_never_run():
    done = hpcrl("convert", SAMPLES / "dijob.yaml", "-o", "native.py")
    assert "spec.coordinator.command" in done.stdout
    assert "exists" in hpcrl("convert", SAMPLES / "dijob.yaml", "-o", "native.py", expect=2).stderr
    config = load_any(SAMPLES / "dijob.yaml")
    assert load_any(Path("native.py")) == config
    assert "checkpoint" not in Path("native.py").read_text()  # nor any other default
    settings = config.kubernetes
    assert (config.name, config.seed, config.collector.count, settings.cleanup) == ("poles", 7, 2, "all")
    assert (settings.image, settings.volume_claim, settings.pod("learner").memory) == (
        "lab/ding:1",
        "work",
        "3Gi",
    )
    assert [volume["mountPath"] for volume in settings.pod("learner").volumes] == ["/work", "/dev/shm"]
    assert (
        library.run(SAMPLES / "dijob.yaml", overrides={"stop.updates": 5}, serial=True, check=False).updates
        == 5
    )
    assert not Path("ran").exists()


def test_a_guards_own_variables_are_read_or_reported():
    path = written(
        guard="steps = 2 * 10**3; serial_pipeline(main_config, 3, max_env_step=steps, max_train_iter=args.n)"
    )
    assert (load_any(path).seed, load_any(path).stop.env_steps, fates(path)["max_train_iter"]) == (
        3,
        2000,
        "unsupported",
    )


def test_a_dijobs_limits_replicas_and_own_images():
    text = (SAMPLES / "dijob.yaml").read_text().replace("3Gi}}", "3Gi}, limits: {memory: 9Gi}}")
    text = "lab/gpu:1".join(text.rsplit("lab/ding:1", 1)).replace(
        "  learner:\n", "  learner:\n    replicas: 4\n"
    )
    (path := Path("job.yml")).write_text(text)
    config = load_any(path)
    learner = config.kubernetes.pod("learner")
    assert (learner.memory, learner.image, config.learner.nodes, config.algo.batch_size) == (
        "9Gi",
        "lab/gpu:1",
        4,
        256,
    )
    assert load_any(path, {"kubernetes.image": "mine"}).kubernetes.pod("learner").image == "mine"


def test_the_refusal_of_a_users_own_env_shows_a_line_that_converts():
    path = written(env_type="my_cartpole", env=dict(env_id="Mine-v0"))
    path.write_text(
        path.read_text().replace("type='my_cartpole'", "type='my_cartpole', import_names=['mine']")
    )
    Path("mine.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'toys:Echo')")
    with pytest.raises(InputError, match=r"--set env\.id=mine:Mine-v0"):
        load_any(path)
    overrides = {"env.id": "mine:Mine-v0", "stop.env_steps": 64, "eval.every_steps": 64}
    assert 0 <= library.run(path, overrides=overrides, serial=True, check=False).eval_return <= 4


def _keys(tree, path=()):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from [(*path, key)] if isinstance(key, str) else []
        yield from _keys(value, (*path, key)) if isinstance(value, dict | list) else []


@pytest.mark.parametrize("how", ["missing", "null"])
def test_a_dijob_that_lacks_any_one_key_is_read_or_the_key_is_named(how):
    whole, refusals = yaml.safe_load((SAMPLES / "dijob.yaml").read_text()), {}
    for *path, key in _keys(whole):
        holder = functools.reduce(operator.getitem, path, job := copy.deepcopy(whole))
        holder.pop(key) if how == "missing" else holder.update({key: None})
        Path("job.yaml").write_text(yaml.safe_dump(job))
        try:
            load_any(Path("job.yaml"))
        except InputError as error:
            refusals[*path, key] = str(error)
    assert "lacks the key spec.learner.template." in refusals["spec", "learner", "template"]
    unnamed = [path for path, text in refusals.items() if path[-1] not in text and "no config in" not in text]
    assert unnamed == [("spec", "volumes", 0, "emptyDir")]  # any source would do in its place
    assert "needs a name, a mountPath and a source" in refusals[unnamed[0]]
