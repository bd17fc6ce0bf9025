import json
import re
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import DQN, PPO, ROOT, configured
from hpcrl import InputError
from hpcrl.config import Config
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.loading import load, parse_overrides, parse_value
from hpcrl.config.peer_keys import PEER_KEYS
from hpcrl.config.validation import known_keys

MINIMAL = 'config = dict(env=dict(id="CartPole-v1"), algo=dict(name="ppo"))  # é\n'
KEYS = sorted({key for algo in ALGO_CONFIGS.values() for key in known_keys(Config, algo)})
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    st.lists,
    max_leaves=4,
)


# tests/simulators loads those that need mjlab.
EXAMPLES = sorted(set(ROOT.glob("configs/*.py")) - set(ROOT.glob("configs/mjlab_*.py")))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_load_and_survive_being_stored(path):
    config = load(path)
    assert load(config.model_dump()) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algo.learning_rat": 1}, "algo.learning_rat: unknown key. Did you mean algo.learning_rate?"),
        ({"colector.count": 1}, "Did you mean collector?"),
        ({"model.hidden": 64}, "model.hidden: should be a list, such as [64]"),
        ({"model.memory_inputs": "action"}, "should be a list, such as ['action']"),
        ({"env.action_parts": dict(points_at="jobs")}, "Write action_parts=dict(PART=dict(points_at="),
        ({"env.action_parts.a.point_at": "jobs"}, "Did you mean env.action_parts.a.points_at?"),
        ({"env.action_parts.a.used_for": [1]}, "env.action_parts.a: give points_at, after, or both"),
        ({"epochs": 1}, "Did you mean algo.epochs?"),
        ({"algo.discount": 1.5}, "algo.discount: should be less than or equal to 1, got 1.5"),
        ({"collector.count": "many"}, "collector.count: should be a valid integer, got 'many'"),
        ({"collector.count": True}, "collector.count: should be a valid integer"),
        ({"algo.learning_rate": float("nan")}, "algo.learning_rate: should be a finite number"),
        ({"algo.name": "pop"}, "bc, dqn, flashsac, impala"),
        ({"algo.batch_steps": 100}, "try batch_steps=128"),
        ({"learner.ranks_per_node": 9}, "too few for 9 learner ranks"),
        ({"env.factory": "a:b", "env.id": "A-v0"}, "and not both"),
        ({"env.factory": lambda: None}, "other processes cannot import"),
        ({"stop.eval_return": 1}, "set eval.every_steps"),
        ({"name": "../up"}, "name: "),
        ({"learner": 2}, "learner: must be a dict"),
    ],
)
def test_bad_values_are_named_with_their_fix(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(PPO, overrides)


def test_all_problems_are_listed_at_once():
    with pytest.raises(InputError, match=r"(?s)algo\.epochs.*seed"):
        load(PPO, {"algo.epochs": 0, "seed": -1})


def test_whole_floats_count_as_integers():
    assert configured(DQN, stop=dict(env_steps=1e6)).stop.env_steps == 1_000_000


def test_atari_has_its_own_defaults_which_the_user_overrides():
    config = load(dict(env=dict(id="ALE/Pong-v5"), algo=dict(name="ppo", clip=0.3)))
    assert (config.algo.learning_rate, config.algo.clip) == (2.5e-4, 0.3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ordinary_files_load(tmp_path, encoding, newline):
    path = tmp_path / "mon réglage.py"
    path.write_text(MINIMAL, encoding, newline=newline)
    assert load(path).name == "mon réglage"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\n1 / 0", r"(?s)^Traceback.{40,200}line 2.*ZeroDivisionError"),
        ("config = dict(", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("settings = {}", "must define a dict or EasyDict named `config`"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="large"),
    ],
)
def test_broken_files_are_refused_without_frames_of_hpcrl(tmp_path, source, message):
    path = tmp_path / "config.py"
    path.write_text(source)
    with pytest.raises(InputError, match=message) as caught:
        load(path)
    assert "loading.py" not in str(caught.value)


def test_overrides_take_literals_and_bare_words():
    settings = ["a=1e-4", "b=TRUE", "c=[gpu1, gpu2]", "d=ALE/Pong-v5", "e=x=y", "f=none", "name=007"]
    expected = dict(a=1e-4, b=True, c=["gpu1", "gpu2"], d="ALE/Pong-v5", e="x=y", f=None, name="007")
    assert parse_overrides(settings) == expected


@given(values)
def test_any_literal_parses_to_itself(value):
    assert parse_value(repr(value)) == value


@given(st.sampled_from(KEYS), values.map(repr) | st.text())
def test_any_override_gives_a_storable_config_or_an_input_error(key, text):
    try:
        config = load(PPO, parse_overrides([f"{key}={text}"]))
    except InputError:
        return
    assert load(config.model_dump()) == config


def test_the_page_of_keys_is_the_schemas():
    page = runpy.run_path(str(ROOT / "docs/keys.py"))["page"]()
    assert page == (ROOT / "docs/reference/keys.md").read_text(), "run: python docs/keys.py"
    assert "| None |" not in page  # every key has a description


@pytest.mark.parametrize(
    ("algo", "key", "meant"),
    [
        ("ppo", "algo.gamma", "algo.discount"),
        ("ppo", "gamma", "algo.discount"),
        ("ppo", "algo.lr", "algo.learning_rate"),
        ("ppo", "algo.ent_coef", "algo.entropy_weight"),
        ("sac", "algo.ent_coef", "algo.temperature"),
        ("ppo", "algo.n_steps", "algo.unroll_steps.*algo.batch_steps"),
        ("dqn", "algo.n_steps", "algo.n_step"),
        ("ppo", "algo.batch_size", "algo.minibatch_size"),
        ("dqn", "total_timesteps", "stop.env_steps"),
        ("ppo", "max_iterations", "stop.env_steps.*steps of all envs"),
        ("ppo", "algo.schedule", "algo.desired_kl"),
        ("ppo", "env.num_envs", "collector.envs.*learner.envs"),
    ],
)
def test_a_key_of_another_library_names_ours(algo, key, meant):
    with pytest.raises(InputError, match=f"{key}: unknown key. Did you mean {meant}"):
        load(dict(env=dict(id="CartPole-v1"), algo=dict(name=algo)), {key: 1})


def test_ranks_are_not_given_an_envpool():
    with pytest.raises(InputError, match=r"set collector.envs in place of learner.envs"):
        load(dict(env=dict(id="EnvPool/Pendulum-v1"), algo=dict(name="ppo"), learner=dict(envs=8)))


def test_every_suggested_key_exists_and_is_in_the_manual():
    keys = {key for section in ALGO_CONFIGS.values() for key in known_keys(Config, section)}
    page = "".join(
        (ROOT / f"docs/{name}.md").read_text() for name in ("how-to/from-sb3-and-cleanrl", "tutorials/robots")
    )
    for name, meant in PEER_KEYS.items():
        assert keys.issuperset(meant)
        assert f"`{name}`" in page


@pytest.mark.parametrize(("shape", "quarter"), [("linear", 12.25), ("cosine", 13.8033), ("exponential", 8)])
def test_a_schedule_by_hand_and_through_storage(shape, quarter):
    text = f"dict(start=16, end=1, steps=4e2, shape={shape!r})"
    config = load(
        dict(env=dict(id="CartPole-v1"), algo=dict(name="ppo")), parse_overrides([f"algo.clip={text}"])
    )
    stored = load(json.loads(config.model_dump_json()))
    assert stored == config
    assert [stored.algo.at(steps).clip for steps in (0, 100, 400, 999)] == pytest.approx(
        [16, quarter, 1, 1], abs=1e-4
    )


@pytest.mark.parametrize(
    ("key", "schedule", "text"),
    [
        ("learning_rate", dict(start=1, end=-1, steps=9), "algo.learning_rate: should be greater than 0"),
        ("discount", dict(start=0.9, end=1.1, steps=9), "algo.discount: should be less than or equal to 1"),
        ("learning_rate", dict(start=1, end=0), "steps: Field required"),
        ("learning_rate", dict(start=1, end=0, steps=9, shape="exponential"), "above 0"),
        ("learning_rate", lambda left: left, "A schedule is dict"),
        ("steps_per_update", dict(start=1, end=2, steps=9), "takes no schedule"),
        ("batch_size", dict(start=1, end=2, steps=9), "valid integer"),
    ],
)
def test_a_bad_schedule_is_refused(key, schedule, text):
    with pytest.raises(InputError, match=text):
        load(dict(env=dict(id="CartPole-v1"), algo={"name": "dqn", key: schedule}))


def test_an_item_of_a_tuple_space_may_be_named_by_a_number():
    def naming(key):
        env = dict(entities={key(0): key(1)}, action_parts={key(1): dict(points_at=key(0), after=key(0))})
        return configured(PPO, env=env)

    assert naming(int) == naming(str)
