"""Values reach users' code as they were written, and any nested key can be set and searched."""

import argparse
import collections
import dataclasses
import datetime
import functools
import json
import os
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from easydict import EasyDict
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import hpcrl
from harness import configured, in_process
from hpcrl.algos.ppo import PPO
from hpcrl.callbacks.attributes import Attributes as CallbackAttributes
from hpcrl.callbacks.callback import make_callback
from hpcrl.comm.messages import Settings
from hpcrl.config.arguments import restored, stored
from hpcrl.config.changes import describe, differences
from hpcrl.config.class_answers import ask_class, with_answer
from hpcrl.config.loading import load, parse_overrides
from hpcrl.config.source import literal
from hpcrl.config.validation import resolved, validate
from hpcrl.core.errors import InputError
from hpcrl.envs.attributes import Attributes
from hpcrl.envs.wrappers import wrapped
from hpcrl.search.space import probes, typed_space
from hpcrl.store.files import to_json
from hpcrl.store.rundir import RunDir
from toy_arguments import Cell, Noting, Passing, Room, Wind, Witness, described, halved

BASE = dict(
    env=dict(factory=Witness),
    algo=dict(name="ppo", batch_steps=128, unroll_steps=128, minibatch_size=128, epochs=1),
    collector=dict(envs=1),
    eval=dict(every_steps=128, episodes=1),
    stop=dict(env_steps=128),
)
DTYPES = st.sampled_from(["bool", "uint8", "int32", "uint64", "float16", "float32", "float64", "complex64"])
ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    st.binary(max_size=4),
    DTYPES.map(np.dtype).flatmap(arrays.from_dtype),
    st.sampled_from(
        ["!", "a.b", 2**70, Path("a b"), Wind.NORTH | Wind.EAST, halved, Room, np.float32, range(3)]
    ),
)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS)
VALUES = st.recursive(
    ATOMS | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.sets(st.integers() | st.text(max_size=2), max_size=3),
        st.dictionaries(KEYS.filter(lambda key: "nan" not in repr(key)), inner, max_size=3),
        st.dictionaries(st.text(max_size=2), inner, max_size=2).map(collections.OrderedDict),
        st.builds(Cell, inner, inner),
        st.builds(Room, st.integers(0, 9), inner),
    ),
    max_leaves=8,
)
seeded = functools.partial(
    settings, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def frozen(config):
    return validate(json.loads(to_json(config.model_dump())))


def given_to_env(value, overrides=None):
    config = frozen(load(BASE | dict(env=dict(factory=Witness, kwargs=dict(given=value))), overrides))
    return restored(config.env.kwargs, "env.kwargs")["given"]


def seen():
    """Returns what the envs of other processes have noted since the last call."""
    lines = set()
    for file in Path().glob("seen-*"):
        if file.name != f"seen-{os.getpid()}":
            lines |= set(file.read_text().splitlines())
        file.unlink()
    return lines


@seeded(max_examples=100)
@given(VALUES)
def test_a_value_survives_freezing_and_the_source_of_a_best_config(value):
    assert described(given_to_env(value)) == described(value)
    assert described(given_to_env(eval(literal(stored(value, "a"))))) == described(value)


@pytest.mark.slow
def test_drawn_values_reach_envs_in_other_processes_before_and_after_a_resume():
    values = []

    @seeded(max_examples=60)
    @given(VALUES)
    def draw(value):  # one run takes them all, as each start costs seconds
        values.append(value)

    draw()
    config = BASE | dict(
        env=dict(factory=Witness, kwargs=dict(given=values)),
        callbacks=[dict(name=Passing, kwargs=dict(value=tuple(values)))],
    )
    expected = {f"given {described(values)}", f"set {described(tuple(values))}"}
    hpcrl.run(config, run_dir="run", check=False)
    assert seen() == expected
    hpcrl.resume("run", overrides={"stop.env_steps": 256}, check=False)
    assert seen() == expected


@pytest.mark.parametrize(
    "value",
    [
        EasyDict(size=(1, 2), inner=dict(a=1)),
        argparse.Namespace(size=(1, 2)),
        collections.defaultdict(list, {1: [2]}),
        collections.Counter("aab"),
        collections.deque([1], 3),
        datetime.datetime(2020, 1, 2, 3),
        functools.partial(max, 0, key=abs),
        np.array(["ab", "c"]),
        np.dtype("float32"),
        np.tanh,
        spaces.Dict([("b", spaces.Box(-np.inf, 1, (2,))), ("a", spaces.Discrete(3, start=1))]),
        spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
        torch.tensor([[0.1, np.inf]], dtype=torch.bfloat16),
        torch.float16,
        torch.device("cpu"),
        torch.nn.ReLU,
        torch.tanh,
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_values_of_common_libraries_survive(value):
    assert described(given_to_env(value)) == described(value)


@dataclasses.dataclass
class Doubling:
    size: int

    def __post_init__(self):
        self.size *= 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: 1, "cannot import. Define it at the top level"),
        (functools.wraps(halved)(lambda: 1), "cannot import"),
        (Passing().on_start, "cannot import"),
        (np.random.default_rng(0), "Generator, which cannot be sent .* Pass the data"),
        (np.ma.masked_equal([1, 2], 1), "MaskedArray, which cannot be sent"),
        (Doubling(1), "gives another value"),
        (np.zeros((2000, 2000), bool), "4,000,000 elements"),
    ],
    ids=range(7),
)
def test_a_value_that_would_not_come_back_is_refused(value, message):
    with pytest.raises(InputError, match=rf"env.kwargs.given.a .*{message}"):
        given_to_env(dict(a=value))


def test_an_object_that_contains_itself_is_refused():
    room = Room(1)
    room.contents = room
    with pytest.raises(InputError, match="contains itself"):
        given_to_env(room)


def test_a_stored_value_calls_no_function():
    with pytest.raises(InputError, match="class of data"):
        restored({"!object": "os:mkdir", "path": "made"}, "model.kwargs")
    with pytest.raises(InputError, match="class of data"):
        restored({"!enum": [{"!code": "os:mkdir"}, "made"]}, "model.kwargs")
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("value", "setting", "expected"),
    [
        ((1, [2, 3]), "1.0=(4,)", (1, [(4,), 3])),
        ({1: "a", 2: "b"}, "2=c", {1: "a", 2: "c"}),
        ({1: "a"}, "3=c", {1: "a", 3: "c"}),
        ({"joint.1": 0}, "joint.1=5", {"joint.1": 5}),
        (np.zeros((1, 2), np.float32), "0.-1=0.5", np.float32([[0, 0.5]])),
        (Room(2), "width=3", Room(3)),
    ],
)
def test_a_key_within_a_value_can_be_set(value, setting, expected):
    overrides = parse_overrides([f"env.kwargs.given.{setting}"])
    assert described(given_to_env(value, overrides)) == described(expected)


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (Wind.NORTH, "EAST", Wind.EAST),
        (Wind.NORTH, "Wind.EAST", Wind.EAST),
        (Wind.NORTH, "3", Wind.NORTH | Wind.EAST),
        (np.zeros(3, np.float32), "[1, 2]", np.float32([1, 2])),
        (Path("a"), "b/c", Path("b/c")),
        (Path("a"), "None", None),
        ((1, 2), "[3]", [3]),
    ],
)
def test_a_setting_keeps_a_type_that_a_command_line_cannot_write(value, text, expected):
    assert described(given_to_env(value, parse_overrides([f"env.kwargs.given={text}"]))) == described(
        expected
    )


def test_a_member_that_an_enum_lacks_is_refused():
    with pytest.raises(InputError, match="one of NORTH, EAST"):
        given_to_env(Wind.NORTH, {"env.kwargs.given": "WEST"})


@pytest.mark.parametrize(
    ("value", "setting", "message"),
    [
        ((1, 2), "2=0", "has 2 item"),
        (Room(2), "widht=3", "no field widht"),
        (np.arange(2), "0=0.5", "cannot hold"),
        (np.zeros(2, np.uint8), "0=300", "cannot hold"),
        (np.zeros(2), "0=None", "cannot hold"),
    ],
)
def test_a_setting_that_does_not_fit_the_value_is_refused(value, setting, message):
    with pytest.raises(InputError, match=message):
        given_to_env(value, parse_overrides([f"env.kwargs.given.{setting}"]))


def test_the_arguments_of_callbacks_and_wrappers_can_be_searched():
    space = {
        "callbacks.0.kwargs.value": dict(low=1, high=5),
        "env.wrappers.0.kwargs.value": [(1, 2), [1, 2], Wind.EAST],
    }
    data = configured(
        BASE, callbacks=[Passing], env=dict(wrappers=[Noting]), tune=dict(space=space)
    ).model_dump()
    configs = [config for _, config in probes(data)]
    assert {make_callback(one.callbacks[0]).value for one in configs} == {1, 5}
    values = {described(wrapped(Witness(), one.env.wrappers, "").value) for one in configs}
    assert values == set(map(described, space["env.wrappers.0.kwargs.value"]))
    assert type(typed_space(configs[0].tune, configs)["callbacks.0.kwargs.value"]["low"]) is int
    widened = load(data, {"tune.space.callbacks.0.kwargs.value.high": 9})
    assert widened.tune.space["callbacks.0.kwargs.value"].high == 9


def test_an_evaluation_env_replaces_a_tuple_and_merges_a_dict():
    kwargs, other = dict(a=(1, 2), b={1: 2, 3: 4}), dict(a=np.ones(1), b={3: 5})
    config = configured(BASE, env=dict(kwargs=kwargs), eval=dict(envs=dict(far=dict(kwargs=other))))
    expected = dict(a=np.ones(1), b={1: 2, 3: 5})
    assert described(restored(config.eval_envs["far"].kwargs, "")) == described(expected)


def test_a_change_of_type_is_a_change_and_is_shown_as_written():
    old, new = (configured(BASE, env=dict(kwargs=dict(goal=goal))) for goal in ([2, 2], (2, 2)))
    assert describe(differences(old, new)) == "env.kwargs.goal: [2, 2] -> (2, 2)"


def test_set_env_tells_equal_numbers_of_other_types_apart():
    attributes = Attributes([env := Witness()])
    for value in 1, 1.0, True, np.float32(1), {(0, 1): {2}}:
        attributes.set(json.loads(Settings(env=json.dumps(stored(dict(attribute=value), ""))).env))
        assert described(env.attribute) == described(value)


class Shaped(PPO):
    class Config(PPO.Config):
        bonus: float = 0.0
        kernel: tuple[int, int] = (3, 3)
        strides: tuple[int, ...] = (1,)
        widths: list[int] = [8]  # noqa: RUF012
        names: dict[int, Wind] = {}  # noqa: RUF012


def test_an_algorithm_gets_its_own_settings_with_their_types():
    own = dict(kernel=(5, 1), widths=(4, 4), names={1: Wind.EAST}, optimizer_kwargs=dict(betas=(0.5, 0.6)))
    config = configured(BASE, algo=dict(name=Shaped, **own))
    algo = resolved(frozen(with_answer(config, ask_class(config, {})))).algo
    expected = own | dict(widths=[4, 4], strides=(1,))
    assert described({key: getattr(algo, key) for key in expected}) == described(expected)


def test_an_easydict_may_hold_the_schedule_of_an_algorithms_own_setting():
    algo = dict(name=Shaped, bonus=dict(start=1.0, end=0.5, steps=10))
    config = load(EasyDict(BASE | dict(algo=algo)))
    assert resolved(frozen(with_answer(config, ask_class(config, {})))).algo.at(10).bonus == 0.5


def test_a_sweep_freezes_the_code_that_its_values_name():
    Path("shaping.py").write_text("def bonus(): pass\n")
    Path("config.py").write_text(
        "import toy_arguments\nfrom shaping import bonus\n"
        "def own(): pass\n"
        f"config = {BASE | dict(env={})}\n"
        "config['env'] = dict(factory=toy_arguments.Witness, kwargs=dict(given=[bonus, own, 0]))"
    )
    in_process(
        "run",
        "config.py",
        "--serial",
        "--no-check",
        "--run-dir",
        "sweep",
        "--sweep",
        "env.kwargs.given.2=(1,),[1]",
    )
    lines = {line for file in Path().glob("seen-*") for line in file.read_text().splitlines()}
    assert lines == {
        f"given list(function(bonus), function(own), {kind}(int(1)))" for kind in ("tuple", "list")
    }
    for run in RunDir.within(Path("sweep")):
        assert {"shaping:bonus", "hpcrl_config:own"} <= set(run.config().references)


def test_a_run_that_stored_a_tuple_as_a_list_goes_on_with_the_list():
    def start(goal, steps):
        config = BASE | dict(env=dict(factory=Witness, kwargs=dict(given=goal)), stop=dict(env_steps=steps))
        hpcrl.run(config, run_dir="run", serial=True, check=False)

    start([2, 2], 128)
    with pytest.raises(InputError, match="holds another run"):
        start((2, 2), 256)
    identity = json.loads(Path("run/run.json").read_text())
    del identity["defaults"]
    Path("run/run.json").write_text(json.dumps(identity))
    start((2, 2), 256)
    run = RunDir(Path("run"))
    assert (run.config().env.kwargs, run.record().main.progress.env_steps) == (dict(given=[2, 2]), 256)


class Open(pydantic.BaseModel, extra="allow"):
    size: int = 1
    _seen: int = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    seen: int = dataclasses.field(default=0, init=False)


@dataclasses.dataclass
class Square:
    side: int

    @functools.cached_property
    def area(self):
        return self.side**2


class Table(dict):
    seen = 0


def test_extra_fields_cached_properties_and_sizes_arrive():
    square = Square(3)
    assert square.area == 9
    for value in Open(walls=(1, 2)), square, torch.Size([2, 3]):
        back = restored(json.loads(json.dumps(stored(value, "key"))), "key")
        assert (type(back), back) == (type(value), value)


@pytest.mark.parametrize(("kind", "name"), [(Open, "_seen"), (Slotted, "seen"), (Table, "seen")])
def test_an_object_that_would_lose_an_attribute_is_refused(kind, name):
    value = kind()
    assert restored(stored(value, "key"), "key") == value
    setattr(value, name, 5)
    with pytest.raises(InputError, match="gives another value"):
        stored(value, "key")


def test_a_key_that_is_a_tuple_is_set_however_it_is_spaced():
    config = BASE | dict(env=dict(factory=Witness, kwargs=dict(prizes={(0, 1): 3})))
    changed = load(config, {"env.kwargs.prizes.(0,1)": 6, "env.kwargs.prizes.(2,2)": 7})
    assert restored(changed.env.kwargs, "env.kwargs") == dict(prizes={(0, 1): 6, (2, 2): 7})


@seeded(max_examples=100)
@given(VALUES)
def test_a_value_that_a_callback_only_keeps_is_not_saved(value):
    attributes = CallbackAttributes(Passing([value, np.complex64(1j), np.bytes_(b"ab")]))
    _ = [complex(number) for number in range(9)]  # which take the addresses that were freed
    assert attributes.changed() == {}
