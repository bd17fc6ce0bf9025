"""Pins a release: python tests/release/make_fixtures.py NAME, with that release installed.

It writes NAME.tar.gz, with small runs and other stored files, and NAME.json, with the public interface and
with what the release reads from those runs. Never run it again for a release that has been pinned.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import msgspec

import hpcrl
from hpcrl.platforms.run_status import read_status
from hpcrl.store.rundir import RunDir
from interface import describe_interface

HERE = Path(__file__).resolve().parent
PPO = dict(
    env=dict(id="CartPole-v1"),
    algo=dict(name="ppo", unroll_steps=16, batch_steps=128, minibatch_size=64, epochs=2),
    model=dict(hidden=[16]),
    collector=dict(envs=4),
    eval=dict(every_steps=256, episodes=2),
    stop=dict(env_steps=512),
)
REPLAY = dict(batch_size=16, steps_per_update=16, warmup_steps=64, unroll_steps=16, publish_every_steps=64)
CONFIGS = {
    "dqn": PPO | dict(algo=dict(name="dqn", prioritized=True, **REPLAY), learner=dict(ranks_per_node=2)),
    "sac": PPO | dict(env=dict(id="Pendulum-v1"), algo=dict(name="sac", **REPLAY)),
    "recurrent_ppo": PPO | dict(model=dict(hidden=[16], recurrent=True)),
    "a2c": PPO | dict(algo=dict(name="a2c:A2C")),
    "subclass": PPO | dict(algo=PPO["algo"] | dict(name="subclass:Doubled", scale=2.0)),
    "league": PPO
    | dict(
        env=dict(id="OpenSpiel/kuhn_poker"),
        league=dict(matchmaker="psro", period_steps=256),
        stop=dict(env_steps=640),  # in the middle of the third period
    ),
    "bc": PPO | dict(algo=dict(name="bc", dataset="episodes.h5", batch_steps=128, batch_size=64)),
    "offline": PPO | dict(algo=dict(name="dqn", dataset="episodes.h5", **REPLAY)),
    "mappo": PPO | dict(env=dict(factory="toy_teams:Crew"), algo=PPO["algo"] | dict(name="mappo")),
    "qmix": PPO | dict(env=dict(factory="toy_teams:Crew"), algo=dict(name="qmix", **REPLAY)),
    "tensor": PPO | dict(env=dict(factory="toy_tensors:Aim"), learner=dict(envs=8)),
    "callbacks": PPO
    | dict(
        callbacks=["counting:Counting"],
        algo=PPO["algo"] | dict(optimizer="rmsprop"),
        checkpoint=dict(keep_every_steps=256),
    ),
    "goal": PPO | dict(stop=dict(env_steps=512, eval_return=1), deterministic=True),
}
SPACE = {"algo.learning_rate": dict(low=1e-4, high=1e-2, log=True)}
SEARCHES = {
    "asha": PPO | dict(tune=dict(space=SPACE, trials=3, parallel=1, scheduler="asha")),
    "pbt": PPO | dict(tune=dict(space=SPACE, trials=2, parallel=2, scheduler="pbt", every_steps=256)),
}
CALLBACK = """import hpcrl


class Counting(hpcrl.Callback):
    def on_start(self, run):
        run.state.update(iterations=0, evaluations=0)
        run.set("algo.entropy_weight", 0.125)

    def on_iteration(self, run):
        run.state["iterations"] += 1
        run.log(iterations=run.state["iterations"])

    def on_evaluation(self, run, result):
        run.state["evaluations"] += 1
        run.log(evaluations=run.state["evaluations"])
"""
SUBCLASS = """from hpcrl.algos.ppo import PPO
from hpcrl.config.algos import PPOConfig


class DoubledConfig(PPOConfig):
    scale: float = 1.0


class Doubled(PPO):
    Config = DoubledConfig

    def learn(self, unrolls, trainer):
        unrolls.steps["reward"] = unrolls.steps["reward"] * self.config.scale
        yield from super().learn(unrolls, trainer)
"""
PROFILE = """partition = "gpu"
time = "24h"
account = "lab"
qos = "normal"
constraint = "a100"
collector_partition = "cpu"
setup = ["export SITE=1"]
wrapper = ["env", "IN_CONTAINER=1"]
python = "python3"

[cluster]
mpi = "pmix"
port_range = [40000, 41000]

[sbatch]
exclusive = true
mem = false

[collector_sbatch]
qos = "scavenge"
"""


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "hpcrl", *arguments], text=True)


def observed(path):
    status = msgspec.to_builtins(read_status(RunDir.open(path)))
    del status["run_dir"]
    return dict(status=status, returns=hpcrl.load_policy(path).evaluate(episodes=8, seed=1))


def make():
    for module in "examples/a2c.py", "tests/toy_teams.py", "tests/toy_tensors.py":
        shutil.copy(HERE.parent.parent / module, ".")
    Path("counting.py").write_text(CALLBACK)
    Path("subclass.py").write_text(SUBCLASS)
    Path("profile.toml").write_text(PROFILE)
    for name, config in CONFIGS.items():
        Path(f"{name}_config.py").write_text(f"config = {config!r}\n")
        if name == "bc":
            command("record", "runs/dqn", "-o", "episodes.h5", "--episodes", "12", "--sample")
        command("run", f"{name}_config.py", "--run-dir", f"runs/{name}")
    for seed in 0, 1:
        hpcrl.run(PPO, run_dir=f"sweep/seed={seed}", overrides={"seed": seed}, serial=True)
    for name, config in SEARCHES.items():
        Path(f"{name}_config.py").write_text(f"config = {config!r}\n")
        command("tune", f"{name}_config.py", "--run-dir", name)
    searches = {name: json.loads(command("status", name, "--json")) for name in SEARCHES}
    paths = sorted(str(path.parent) for path in Path().glob("*/*/run.json"))
    runs = {path: observed(path) for path in paths}
    for pattern in "*/*/secret", "*/*/.reserve", "*/*/logs/*", "a2c.py", "subclass.py":
        for path in Path().glob(pattern):
            path.unlink()
    return dict(runs=runs, searches=searches, league=json.loads(command("league", "runs/league", "--json")))


def anonymous(entry):
    entry.uname = entry.gname = ""
    return None if "__pycache__" in entry.name else entry


if __name__ == "__main__":
    os.environ["SLURMD_NODENAME"] = "node1"  # the host's name in the runs
    with tempfile.TemporaryDirectory(prefix="hpcrl-") as folder:
        os.chdir(folder)
        expected = make() | dict(interface=describe_interface())
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.gz", "x:gz") as archive:
            archive.add(".", filter=anonymous)
    (HERE / f"{sys.argv[1]}.json").write_bytes(msgspec.json.format(msgspec.json.encode(expected), indent=1))
