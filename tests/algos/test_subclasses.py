"""A subclass that changes nothing is treated as its parent is, and one that needs more weights is told so."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hpcrl as library
from harness import ALGORITHMS, configured, hpcrl, in_process, serial
from hpcrl import InputError
from hpcrl.algos import Fixed
from hpcrl.algos.dqn import DQN
from hpcrl.algos.sac import SAC
from hpcrl.config.algos import ALGO_CONFIGS
from hpcrl.config.validation import resolved
from hpcrl.learning.factory import built_in
from hpcrl.results.recording import record
from hpcrl.runtime.learner import aggregator
from hpcrl.store.rundir import RunDir

HOOKS = (
    "build outputs explore random_actions prepare transform_rewards learn extra_modules extra_losses "
    "minibatches update"
)


def passing_on(parent, name):
    return lambda self, *given: getattr(parent, name)(self, *given)


for _name in ALGO_CONFIGS:
    _parent = built_in(_name)
    _hooks = {hook: passing_on(_parent, hook) for hook in HOOKS.split() if hasattr(_parent, hook)}
    globals()[f"Empty_{_name}"] = type(f"Empty_{_name}", (_parent,), {})
    globals()[f"Passing_{_name}"] = type(f"Passing_{_name}", (_parent,), _hooks)


class Operations(TorchDispatchMode):
    """Counts torch's operations, which stand for the time that a run takes."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[str(operation)] += 1
        return operation(*args, **(kwargs or {}))


def source_sections(source, name, run):
    if source == "tensor env":
        env = "Aim" if name in ("sac", "flashsac", "td3", "iql") else "Clocks"
        algo = dict(expert="random") if name == "bc" else {}
        return dict(env=dict(id=None, factory=f"toy_tensors:{env}"), learner=dict(envs=4), algo=algo)
    if source == "dataset":
        file = run.write(ALGORITHMS[name]).config_file
        record(file, Path("data.h5"), 4, script="random", seed=0, sample=False)
        return dict(algo=dict(dataset="data.h5", **(dict(expert=None) if name == "bc" else {})))
    return dict(algo={})


CASES = [
    *((name, "collectors") for name in ALGO_CONFIGS),
    *((name, "tensor env") for name in ALGO_CONFIGS if name not in ("mappo", "qmix", "team_bc")),
    *((name, "dataset") for name in ("bc", "dqn", "r2d2", "sac", "td3", "iql", "qmix")),
]


@pytest.mark.parametrize(("name", "source"), CASES)
def test_a_subclass_ends_with_its_parents_weights_by_the_same_operations(run, name, source, monkeypatch):
    for period in "_REPORT_SECONDS", "_FIRST_SAVE_SECONDS":  # reports and saves have operations of their own
        monkeypatch.setattr(aggregator, period, 1e6)
    sections = source_sections(source, name, run) | dict(checkpoint=dict(every_seconds=1e6))
    sections["model"] = dict(recurrent=False) if name == "ppo" else {}  # so that it has the NumPy policy
    results = []
    for kind in name, f"{__name__}:Empty_{name}", f"{__name__}:Passing_{name}":
        sections["algo"]["name"] = kind
        with Operations() as operations:
            status = serial(ALGORITHMS[name], f"run{len(results)}", stop=dict(updates=10), **sections)
        results.append((status.weights_digests, operations.counts))
    (digests, counts), *subclasses = results
    # A subclass's own `random_actions` read QMIX's action mask as an array.
    as_array = {"detach", "to", "resolve_conj", "resolve_neg"} if name == "qmix" else set()
    for its_digests, its_counts in subclasses:
        more = {operation.split(".")[1] for operation in its_counts - counts}
        assert (its_digests, more - as_array) == (digests, set())


class Optimistic(SAC):
    def explore(self, observation, memory, acting):
        decision, state = super().explore(observation, memory, acting)
        if acting.env_steps >= self.config.warmup_steps:
            decision["q"] = self.model.critics(observation, decision["action"])[0]
        return decision, state


class Warm(SAC):
    def explore(self, observation, memory, acting):
        decision, state = super().explore(observation, memory, acting)
        return decision | {
            "action": self.model.log_temperature.exp() * torch.as_tensor(decision["action"])
        }, state


class Told(Optimistic):
    learner_only = ("log_temperature",)


@pytest.mark.parametrize(
    ("kind", "part", "line"),
    [("Optimistic", "critics", "log_temperature"), ("Warm", "log_temperature", "critics")],
)
def test_acting_with_a_part_that_is_not_sent_is_refused_with_the_fix(kind, part, line):
    with pytest.raises(InputError, match=rf"self\.model\.{part}, which .* learner_only = \('{line}', "):
        serial(ALGORITHMS["sac"], algo=dict(name=f"{__name__}:{kind}"), stop=dict(updates=20))


def test_a_class_may_have_more_of_its_model_sent():
    assert serial(ALGORITHMS["sac"], algo=dict(name=Told), stop=dict(updates=20)).updates == 20


MINE = """
from hpcrl.algos import Fixed
from hpcrl.algos.r2d2 import R2D2


class Mine(R2D2):
    class Config(R2D2.Config):
        bonus: float = {bonus}
        width: Fixed[int] = 3
"""


def test_a_classs_defaults_are_stored_and_stay_for_its_run(run):
    module = run.config_file.with_name("mine.py")
    module.write_text(MINE.format(bonus=0.5))
    run.write(ALGORITHMS["r2d2"], algo=dict(name="mine:Mine"), stop=dict(updates=2))
    hpcrl("run", run.config_file, "--run-dir", run.path, "--serial")  # which asks in a child process
    stored = json.loads((run.path / "config.json").read_text())
    assert (stored["algo"]["bonus"], stored["algo"]["n_step"], stored["model"]["recurrent"]) == (0.5, 3, True)
    with pytest.raises(InputError, match=r"cannot change in mid-run.*algo\.width"):
        library.resume(run.path, overrides={"algo.width": 4, "stop.updates": 4}, check=False)
    library.resume(run.path, overrides={"algo.bonus": 0.25, "stop.updates": 4}, check=False)
    assert run.dir.config().algo.bonus == 0.25


def test_a_default_that_changes_in_mid_run_does_not_reach_the_run(run):
    module = run.config_file.with_name("mine.py")
    module.write_text(MINE.format(bonus=0.5))
    run.write(ALGORITHMS["r2d2"], algo=dict(name="mine:Mine"), stop=dict(updates=2))
    library.run(run.config_file, run_dir=run.path, serial=True, check=False)
    library.resume(run.path, overrides={"stop.updates": 3}, check=False)
    owner = run.dir.claim()
    owner.set_state("stopped", "by the test")
    module.write_text(MINE.format(bonus=0.125))
    status = library.run(
        run.config_file, run_dir=run.path, overrides={"stop.updates": 5}, serial=True, check=False
    )
    assert (status.updates, run.dir.config().algo.bonus) == (5, 0.5)


def test_a_class_that_learns_from_a_dataset_gets_no_collector_and_a_digest(run):
    record(
        run.write(ALGORITHMS["iql"]).config_file, Path("data.h5"), 2, script="random", seed=0, sample=False
    )
    digests = []
    for name in "iql", "hpcrl.algos.iql:IQL":
        serial(ALGORITHMS["iql"], name, algo=dict(name=name, dataset="data.h5"), stop=dict(updates=1))
        assert RunDir.open(name).config().collectors == 0
        digests.append(RunDir.open(name).identity().origins[0].data_digest)
    assert digests[0] == digests[1]


def test_a_sweep_and_a_search_of_a_class_know_their_runs_and_store_its_defaults(run):
    run.config_file.with_name("mine.py").write_text(MINE.format(bonus=0.5))
    tune = dict(space={"algo.n_step": [1, 2, 4]}, trials=3, parallel=1, metric="train/loss")
    run.write(ALGORITHMS["r2d2"], algo=dict(name="mine:Mine"), stop=dict(updates=1))
    for _ in range(2):
        in_process("run", run.config_file, "--run-dir=sweep", "--seeds=0,1", "--serial", "--no-check")
    assert len(RunDir.within(Path("sweep"))) == 2
    run.write(ALGORITHMS["r2d2"], algo=dict(name="mine:Mine"), stop=dict(updates=1), tune=tune)
    library.tune(run.config_file, run_dir="search", serial=True, check=False)
    stored = [trial.config().algo for trial in RunDir.within(Path("search"))]
    assert sorted((algo.n_step, algo.bonus) for algo in stored) == [(1, 0.5), (2, 0.5), (4, 0.5)]


class Patient(DQN):
    class Config(DQN.Config):
        warmup_steps: int = 7
        own: Fixed[int] = 1
        fixed_keys = frozenset({"discount"})


def test_a_redeclared_key_keeps_its_default_on_atari_and_its_rule_for_changes():
    algo = resolved(configured(dict(env=dict(id="PongNoFrameskip-v4")), algo=dict(name=Patient))).algo
    assert (algo.warmup_steps, algo.batch_size) == (7, 32)
    assert algo.fixed_keys == DQN.Config.fixed_keys | {"own", "discount"}
    assert "warmup_steps" in algo.startup_keys
