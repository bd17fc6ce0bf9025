"""A weights file alone gives its run's policy, gives nothing else away, and runs no code."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import hpcrl as library
from harness import ALGORITHMS, KUHN, PPO, ROOT, configured, in_process, serial, toy
from hpcrl import InputError
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.models import to_arrays
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import Acting, initial_state
from hpcrl.store import weights
from hpcrl.store.record import Progress

FILE = Path("policy.safetensors")


def written(config):
    """Writes FILE for an algorithm whose weights and normalisers are all unlike a new one's."""
    envs = make_run_envs(config, 1)
    algorithm = make_algorithm(config, envs.spec)
    for tensor in algorithm.model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand(tensor.shape) / 10)
    metadata = weights.Metadata(envs.spec, config.model_dump(), Progress(7))
    FILE.write_bytes(weights.encode(to_arrays(algorithm.model.state_dict()), metadata))
    return algorithm, envs


def edit(change):
    """Changes FILE's metadata in place, as anyone could."""
    with safetensors.safe_open(FILE, "numpy") as file:
        metadata = json.loads(file.metadata()["hpcrl"])
    change(metadata)
    safetensors.numpy.save_file(weights.decode(FILE.read_bytes()), FILE, {"hpcrl": json.dumps(metadata)})


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"own"}))
def test_each_built_in_algorithm_computes_the_same_from_its_file(name):
    algorithm, envs = written(configured(ALGORITHMS[name]))
    observation, rng = envs.reset([0]), np.random.default_rng(0)

    def outputs(actor):
        _, state = actor.act(observation, initial_state(actor, 1), Acting(rng))
        return actor.act(observation, state, Acting(rng))[0]["outputs"].tolist()

    assert outputs(library.load_policy(FILE)._actor) == outputs(NetworkActor(algorithm, greedy=True))


def test_every_file_of_a_run_acts_as_the_run_does_once_that_is_gone():
    serial(
        PPO,
        env=dict(id="Pendulum-v1"),
        algo=dict(normalize_observations=True),
        model=dict(memory="gru", memory_inputs=["action", "reward"]),
        eval=dict(every_steps=128, episodes=1, max_episode_steps=2),
        checkpoint=dict(keep_every_steps=128),
        stop=dict(env_steps=256),
    )

    def actions(policy):
        return [policy(np.float32([1, 0, step]), reward=-step).item() for step in range(4)]

    expected = {
        "exported.safetensors": actions(library.load_policy("run")),
        shutil.copy("run/best/main.safetensors", "best"): actions(library.load_policy("run", "best")),
        shutil.copy("run/checkpoints/main/kept/128.safetensors", "."): actions(
            library.load_policy("run", at=128)
        ),
    }
    in_process("export", "run", "-o", "exported.safetensors")
    shutil.rmtree("run")
    assert {path: actions(library.load_policy(path)) for path in expected} == expected
    assert expected["exported.safetensors"] != expected["./128.safetensors"]
    policy = library.load_policy("128.safetensors")
    assert (policy.weights, policy.env_steps) == ("file", 128)
    with pytest.raises(InputError, match="does not hold the env"):
        policy.evaluate()
    with pytest.raises(InputError, match="choose among a run's files"):
        library.load_policy("128.safetensors", "best")


def test_a_leagues_snapshot_and_its_players_state_are_policies():
    serial(KUHN, league=dict(period_steps=128, roles=["main", "main"]), stop=dict(periods=1))
    expected = weights.encode(to_arrays(library.load_policy("run").model.state_dict()))
    for folder in "pool", "players":
        policy = library.load_policy(f"run/{folder}/main-1.safetensors")
        assert weights.encode(to_arrays(policy.model.state_dict())) == expected


def test_a_file_knows_whether_a_step_may_lack_its_mask():
    written(configured(PPO, env=toy("Picky")))
    assert [library.load_policy(FILE)(0, mask) for mask in np.eye(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="trained with masks"):
        library.load_policy(FILE)(0)
    written(configured(PPO, env=toy("Picky") | dict(masks=True)))
    policy = library.load_policy(FILE)
    assert policy(0) == policy(0, np.ones(5))


@pytest.mark.parametrize("release", ["8d682b5", "b515117"])
def test_a_released_file_loads_alone_and_its_export_drops_the_runs_config(release):
    with tarfile.open(ROOT / f"tests/release/{release}.tar.gz") as archive:
        (member,) = [one for one in archive if one.name.endswith("runs/recurrent_ppo/best/main.safetensors")]
        FILE.write_bytes(archive.extractfile(member).read())
    library.load_policy(FILE).export("new.safetensors")
    with pytest.raises(InputError, match="which is a folder"):
        library.load_policy(FILE).export(".")
    old, new = FILE.read_bytes(), Path("new.safetensors").read_bytes()
    assert weights.encode(weights.decode(old)) == weights.encode(weights.decode(new))
    assert (b"collector" in old, b"collector" in new) == (True, False)


def test_an_export_holds_no_path_of_the_users_own_network_and_can_still_start_a_run():
    Path("own.py").write_text(
        "import torch\ndef encoder(space, **kwargs):\n    return torch.nn.Linear(4, 8)\n"
    )
    kwargs = dict(files=dict(vocabulary="/home/PRIVATE/words.txt"), api_key="PRIVATE-1")
    config = PPO | dict(model=dict(factory="own:encoder", kwargs=kwargs), stop=dict(env_steps=128))
    Path("config.py").write_text(f"config = {config}")
    library.run("config.py", run_dir="run", serial=True, check=False)
    library.load_policy("run").export(FILE)
    assert b"PRIVATE" not in FILE.read_bytes()
    overrides = {"init_from": str(FILE)}
    assert library.run("config.py", run_dir="next", overrides=overrides, serial=True, check=False).updates


@pytest.mark.parametrize(
    ("section", "key"),
    [("algo", "name"), ("model", "factory"), ("model", "critic_factory"), ("model", "memory")],
)
def test_code_that_a_file_names_is_refused_and_never_imported(section, key, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    written(configured(PPO, model=dict(recurrent=key == "memory")))
    edit(lambda metadata: metadata["config"][section].update({key: "planted:Part"}))
    with pytest.raises(InputError, match=r"needs code that is not part of hpcrl \('planted:Part'\)"):
        library.load_policy(FILE)
    assert not Path("imported").exists()


def test_a_users_optimiser_is_not_needed_to_act():
    optimizer = dict(optimizer="absent:Optimizer", optimizer_kwargs={"rule": {"!code": "absent:rule"}})
    written(configured(PPO))
    edit(lambda metadata: metadata["config"]["algo"].update(optimizer))
    assert library.load_policy(FILE)(np.zeros(4)) in (0, 1)


DAMAGE = {
    "No such file": FILE.unlink,
    "is damaged.*header": lambda: FILE.write_text("<html>"),
    "is damaged.*incomplete": lambda: FILE.write_bytes(FILE.read_bytes()[:-10]),
    "does not describe its network": lambda: safetensors.numpy.save_file({"a": np.zeros(1)}, FILE),
    "Upgrade hpcrl": lambda: edit(lambda metadata: metadata.update(format=99)),
    "it lacks 'model'": lambda: edit(lambda metadata: metadata["config"].pop("model")),
    "unknown key.*upgrade": lambda: edit(lambda metadata: metadata["config"]["algo"].update(later=1)),
    "size mismatch": lambda: edit(lambda metadata: metadata["config"]["model"].update(hidden=[3, 3])),
    "has the type 'onnx'": lambda: edit(
        lambda metadata: metadata["spec"]["fields"]["observation"].update(dtype="onnx")
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_gets_one_line_that_names_it(message):
    written(configured(PPO))
    DAMAGE[message]()
    with pytest.raises(InputError, match=message) as refusal:
        library.load_policy(FILE)
    assert (str(FILE) in str(refusal.value), "\n" in str(refusal.value)) == (True, False)
