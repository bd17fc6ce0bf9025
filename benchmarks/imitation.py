"""imitation.py [clones] [streaming]: how well clones play, and what a large dataset costs."""

import statistics
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil

import hpcrl
from common import ROOT, header, machine, row
from common import hpcrl as command
from hpcrl.config import EnvConfig
from hpcrl.envs import make_envs
from hpcrl.offline.writer import writing
from hpcrl.results.recording import record
from hpcrl.store.metrics import read_rows

EPISODES = 50


def score(run: Path) -> float:
    return statistics.fmean(hpcrl.load_policy(run).evaluate(EPISODES))


def clones(folder: Path) -> None:
    header(
        "Env", "Random", "Expert", "Clone", "Share of the gap", "PPO's first evaluation", "And from scratch"
    )
    for name, env, discount in ("cartpole_ppo", "CartPole-v1", 0.99), ("pendulum_sac", "Pendulum-v1", 0.95):
        expert, clone, data = folder / name, folder / f"{name}-clone", folder / f"{name}.h5"
        hpcrl.run(ROOT / f"configs/{name}.py", run_dir=expert, serial=True)
        command("record", expert, "-o", data, "--episodes", 100, "--seed", 0)
        played = record(expert, folder / f"{name}-random.h5", EPISODES, script="random", seed=0, sample=False)
        config = dict(env=dict(id=env), eval=dict(every_steps=None), learner=dict(ranks_per_node=2))
        hpcrl.run(
            config | dict(algo=dict(name="bc", dataset=str(data)), stop=dict(updates=3000)), run_dir=clone
        )
        firsts = []
        for source in str(clone), None:
            ppo = dict(
                env=dict(id=env),
                init_from=source,
                algo=dict(name="ppo", discount=discount, learning_rate=3e-4),
                eval=dict(every_steps=2048, episodes=EPISODES),
                stop=dict(env_steps=2048),
            )
            firsts.append(hpcrl.run(ppo, run_dir=folder / f"{name}-{bool(source)}", serial=True).eval_return)
        random, best, cloned = statistics.fmean(played.returns), score(expert), score(clone)
        share = f"{(cloned - random) / (best - random):.1%}"
        row(env, *(f"{x:.0f}" for x in (random, best, cloned)), share, *(f"{x:.0f}" for x in firsts))


def write_frames(path: Path, episodes: int) -> None:
    """Copies of a stretch of random play, each stored on its own."""
    envs, rng = make_envs(EnvConfig(id="QbertNoFrameskip-v4"), 1), np.random.default_rng(0)
    actions, frames = rng.integers(6, size=500), [envs.reset([0])["observation"]]
    frames += [envs.step(action[None]).observation["observation"] for action in actions]
    with writing(path, envs.spec, "QbertNoFrameskip-v4") as writer:
        for _ in range(episodes):
            writer.add({"observation": np.concatenate(frames)}, actions, np.zeros((500, 1)), terminated=True)


def peak_memory(peaks: list[int], done: threading.Event) -> None:
    while not done.wait(0.1):
        for child in psutil.Process().children(recursive=True):
            try:
                peaks += [child.memory_info().rss] * ("learners-main" in child.cmdline())
            except psutil.Error:
                continue


def streaming(folder: Path) -> None:
    header("Steps", "Unpacked", "Peak memory", "Waiting for data", "Steps/s")
    for episodes in 10, 100:
        data, run = folder / f"{episodes}.h5", folder / str(episodes)
        write_frames(data, episodes)
        peaks, done = [], threading.Event()
        threading.Thread(target=peak_memory, args=(peaks, done)).start()
        config = dict(
            env=dict(id="QbertNoFrameskip-v4"),
            algo=dict(name="bc", dataset=str(data), batch_steps=1024),
            learner=dict(cpus=1),
            eval=dict(every_steps=None),
            stop=dict(seconds=20),
        )
        status = hpcrl.run(config, run_dir=run)
        done.set()
        speed = statistics.median(one["steps_per_second"] for one in read_rows(run / "metrics", "main"))
        steps, waiting = 500 * episodes, status.time_shares["waiting"]
        row(
            f"{steps:,}",
            f"{steps * 4 * 84 * 84 / 2**20:,.0f} MiB",
            f"{max(peaks) / 2**20:.0f} MiB",
            f"{waiting:.1%}",
            f"{speed:,.0f}",
        )


if __name__ == "__main__":
    print(f"On {machine()}.")
    for part in sys.argv[1:] or ("clones", "streaming"):
        with tempfile.TemporaryDirectory() as name:
            {"clones": clones, "streaming": streaming}[part](Path(name))
