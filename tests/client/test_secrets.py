"""What a run's copies and weights files give away."""

import base64
import json
import os
from pathlib import Path

import msgspec
import pytest
import safetensors.numpy
import yaml

import hpcrl as library
from harness import ALGORITHMS, KUHN, PPO, configured, in_process, serial
from hpcrl.config.validation import resolved
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.loading import from_weights
from hpcrl.models import to_arrays
from hpcrl.roles.envs import make_run_envs
from hpcrl.store import weights
from hpcrl.store.record import Progress
from k8s_adapter.bundle import Bundle

KUBERNETES = dict(env=dict(HF_TOKEN="TOKEN-1"), learner=dict(env={"ODD NAME": "TOKEN-$(2)"}))


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {str(path.relative_to(folder)): path.stat().st_mode & 0o777 for path in Path(folder).rglob("*")}


def weights_file(config):
    """Returns the arrays and metadata of a new policy."""
    envs = make_run_envs(config, 1)
    envs.close()
    arrays = to_arrays(make_algorithm(resolved(config), envs.spec).model.state_dict())
    return arrays, weights.Metadata(envs.spec, config.model_dump(), Progress())


def test_no_weights_file_of_a_run_holds_its_env_or_pod_settings():
    Path("keyed.py").write_text("import toys\ndef make(key):\n    return toys.Echo()\n")
    shared = dict(kubernetes=KUBERNETES, stop=dict(env_steps=256))
    env = dict(id=None, factory="keyed:make", kwargs=dict(key="TOKEN-3"))
    serial(PPO, env=env, eval=dict(every_steps=128), checkpoint=dict(keep_every_steps=128), **shared)
    serial(KUHN, "league", **shared)
    files = list(Path().rglob("*.safetensors"))
    assert {"best", "checkpoints", "pool"} <= {path.parts[1] for path in files}
    assert [path for path in files if b"TOKEN" in path.read_bytes()] == []
    assert library.load_policy("run", at=128).env_steps == 128


def test_in_a_sweep_of_credentials_only_private_files_hold_one_and_the_policy_still_gets_its_own():
    Path("gated.py").write_text(
        "import toys\nfrom hpcrl.algos.ppo import PPO\n"
        "def make(api_key):\n    return toys.Echo()\n"
        "class Settings(PPO.Config):\n    hub_token: str\n"
        "class Gated(PPO):\n    Config = Settings\n"
    )
    algo = PPO["algo"] | dict(name="gated:Gated", hub_token="TOKEN-4")
    config = PPO | dict(env=dict(factory="gated:make"), algo=algo, stop=dict(env_steps=128))
    Path("config.py").write_text(f"config = {config | dict(eval=dict(every_steps=128, episodes=1))}")
    sweep = "--sweep", "env.kwargs.api_key=TOKEN-5,TOKEN-6"
    in_process("run", "config.py", "--serial", "--no-check", "--run-dir", "runs", *sweep)
    holders = [path for path in Path("runs").rglob("*") if path.is_file() and b"TOKEN" in path.read_bytes()]
    assert {(path.suffix, path.stat().st_mode & 0o777) for path in holders} == {
        (".json", 0o600),
        (".py", 0o600),
    }
    first, second = Path("runs").glob("*seed=0*")
    assert "TOKEN" not in first.name + second.name
    assert library.load_policy(first)._actor.algorithm.config.hub_token == "TOKEN-4"


@pytest.mark.parametrize(
    ("name", "algo"),
    [
        ("ppo", dict(teacher="/TOKEN/run", learning_rate_schedule="linear")),
        ("bc", dict(expert="/TOKEN/run", fit="logits")),
        ("bc", dict(expert=None, dataset="https://me:TOKEN@host/a.h5")),
        ("iql", dict(dataset=["/TOKEN/a.h5", "/TOKEN/b.h5"])),
        ("qmix", {}),
    ],
)
def test_a_policy_is_rebuilt_without_the_paths_that_it_learned_from(name, algo):
    config = configured(ALGORITHMS[name], algo=algo, stop=dict(env_steps=1000))
    arrays, metadata = weights_file(config)
    data = weights.encode(arrays, metadata)
    assert b"TOKEN" not in data
    assert weights.encode(to_arrays(from_weights(data).model.state_dict())) == weights.encode(arrays)
    assert from_weights(data, config).config == resolved(config).algo


def private_project():
    """Writes a config with a private module, a private package and private weights of an earlier release."""
    arrays, metadata = weights_file(configured(PPO, kubernetes=KUBERNETES))
    safetensors.numpy.save_file(arrays, "old.safetensors", {"hpcrl": msgspec.json.encode(metadata).decode()})
    Path("closed").mkdir(0o700)
    for name in "closed/__init__.py", "private.py", "public.py":
        Path(name).write_text("")
    for name in "private.py", "old.safetensors":
        Path(name).chmod(0o600)
    config = PPO | dict(init_from="old.safetensors", kubernetes=KUBERNETES, stop=dict(updates=1))
    Path("config.py").write_text(f"import closed, private, public\nconfig = {config}")
    return {
        "closed": 0o700,
        "closed/__init__.py": 0o644,
        "hpcrl_config.py": 0o600,
        "inputs": 0o755,
        "inputs/init_from.safetensors": 0o600,
        "origins.json": 0o644,
        "private.py": 0o600,
        "public.py": 0o644,
    }


def test_copies_keep_their_permissions_and_lose_the_config_of_old_weights():
    expected = private_project()
    assert library.run("config.py", run_dir="run", serial=True, check=False).state == "completed"
    assert modes("run/code") == expected
    assert b"TOKEN" in Path("old.safetensors").read_bytes()
    assert b"TOKEN" not in Path("run/code/inputs/init_from.safetensors").read_bytes()


def test_on_kubernetes_only_secrets_hold_the_config_and_copies_stay_private():
    expected = private_project()
    flags = ["--image", "hpcrl", "--volume-claim", "claim", "--dry-run", "--no-check"]
    objects = list(yaml.safe_load_all(in_process("submit", "config.py", *flags).stdout))
    secrets = {
        (item["metadata"]["name"], key): base64.b64decode(value)
        for item in objects
        if item["kind"] == "Secret"
        for key, value in item["data"].items()
    }
    others = json.dumps([item for item in objects if item["kind"] != "Secret"])
    assert "TOKEN-" not in others
    assert "run.tar.gz" not in others
    assert b"TOKEN-$(2)" in secrets.values()
    pod = objects[-1]["spec"]["template"]["spec"]
    (token,) = [item for item in pod["containers"][0]["env"] if item["name"] == "HF_TOKEN"]
    reference = token["valueFrom"]["secretKeyRef"]
    assert secrets[reference["name"], reference["key"]] == b"TOKEN-1"
    Path("bundle").write_bytes(secrets[pod["volumes"][-1]["secret"]["secretName"], "run.tar.gz"])
    bundle = Bundle.read(Path("bundle"))
    run, _ = bundle.locate(Path("claim"))
    bundle.install(run, "default")
    assert modes(run.code) == expected


@pytest.mark.slow
def test_the_copies_of_a_search_stay_private():
    expected = private_project()
    tune = dict(space={"algo.epochs": [1, 2]}, trials=2, parallel=1, metric="train/return")
    library.tune("config.py", run_dir="search", overrides={"tune": tune}, serial=True, check=False)
    assert [modes(code) for code in Path("search").rglob("code")] == [expected] * 3


def test_the_jobs_that_runs_share_get_their_variables_from_a_secret():
    Path("config.py").write_text(f"config = {PPO | dict(kubernetes=KUBERNETES)}")
    flags = [
        "--image",
        "hpcrl",
        "--volume-claim",
        "claim",
        "--dry-run",
        "--seeds",
        "0-1",
        "--runs-per-job",
        2,
    ]
    secret, job = yaml.safe_load_all(in_process("submit", "config.py", *flags).stdout)
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    references = [item["valueFrom"]["secretKeyRef"] for item in variables if "valueFrom" in item]
    assert {item["name"] for item in references} == {secret["metadata"]["name"]}
    assert [base64.b64decode(secret["data"][item["key"]]) for item in references] == [
        b"TOKEN-1",
        b"TOKEN-$(2)",
    ]


def test_a_token_can_be_replaced_and_a_module_that_holds_it_is_private():
    Path("keyed.py").write_text('import toys\nKEY = "TOKEN-7"\ndef make(api_key):\n    return toys.Echo()\n')
    config = PPO | dict(
        env=dict(factory="keyed:make", kwargs=dict(api_key="TOKEN-7")), stop=dict(env_steps=128)
    )
    Path("config.py").write_text(f"config = {config}")
    sweep = "run", "config.py", "--serial", "--no-check", "--run-dir", "runs", "--seeds", 0
    in_process(*sweep)
    (run,) = Path("runs").glob("seed=*")
    assert (modes(run)["code/keyed.py"], modes(run)["logs"]) == (0o600, 0o700)
    in_process(*sweep, "--set", "env.kwargs.api_key=TOKEN-8", "--set", "stop.env_steps=256")
    assert (list(Path("runs").glob("seed=*")), library.status(run).restarts) == ([run], 1)


def test_weights_whose_network_needs_a_hidden_value_load_only_with_their_run():
    arrays, metadata = weights_file(configured(PPO))
    metadata.config["model"]["kwargs"] = dict(password="TOKEN-9")
    with pytest.raises(library.InputError, match="environment variable"):
        from_weights(weights.encode(arrays, metadata))
