import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch

import hpcrl as library
from harness import DQN, HPCRL, PPO, Terminal, hpcrl, in_process, toy
from hpcrl import InputError
from hpcrl.cli.watch import sparkline
from hpcrl.config.fields import merged
from hpcrl.results.curves import Curve, band
from hpcrl.store.rundir import RunDir

SHORT = dict(stop=dict(env_steps=512), eval=dict(every_steps=128, episodes=1, max_episode_steps=20))
ONE_SMALL_UPDATE = dict(
    model=dict(hidden=[8], channels=[4, 4, 4]),
    collector=dict(envs=1),
    eval=dict(every_steps=None),
    stop=dict(updates=1),
)


def trained(base=PPO, run_dir="run", **sections):
    library.run(merged(merged(base, SHORT), sections), run_dir=run_dir, serial=True, check=False)
    return library.load_policy(run_dir)


@pytest.fixture
def sweep():
    for name, seed in ("=1+1", 0), ("=1+1", 1), ('$a_$, "b"', 0):
        trained(run_dir=f"sweep/{name} [{seed}]", name=name, seed=seed)
    return "sweep"


def test_a_sweep_is_plotted_exported_and_watched_with_its_names_as_text(sweep):
    for name, magic in ("a.png", b"\x89PNG"), ("a.pdf", b"%PDF"):
        in_process("plot", sweep, "-o", name)
        assert Path(name).read_bytes().startswith(magic)
    in_process("plot", sweep, "-o", "new/a.svg")
    assert "=1+1 (2 seeds)" in Path("new/a.svg").read_text()
    assert "They have: " in hpcrl("plot", sweep, "-o", "a.png", "--metric", "los", expect=2).stderr
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")

    hpcrl("export", sweep, "-o", "a.csv")
    with Path("a.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "eval"]
    assert [row["env_steps"] for row in rows] == ["128", "256", "384", "512"] * 3
    assert {(row["name"], row["seed"]) for row in rows} == {
        ("'=1+1", "0"),
        ("'=1+1", "1"),
        ('$a_$, "b"', "0"),
    }

    assert [one["state"] for one in json.loads(hpcrl("status", sweep, "--json").stdout)] == ["completed"] * 3
    terminal = Terminal(*HPCRL, "status", sweep, "--watch")
    assert "RESTARTS" in terminal.expect("=1+1 [1]")
    assert terminal.wait() == 0
    played = json.loads(in_process("eval", sweep, "--episodes", 2, "--json").stdout)
    assert [one["returns"] for one in played] == [
        library.load_policy(one["run_dir"]).evaluate(2) for one in played
    ]
    assert len({one["run_dir"] for one in played}) == 3


def test_a_band_ends_with_the_shortest_run_unless_that_met_its_goal():
    long, short = (
        Curve(np.array([0.0, 1, 2]), np.array([0.0, 2, 4]), False),
        (np.array([0.0, 1]), np.array([2.0, 6])),
    )
    assert band([long, Curve(*short, False)]).mean.tolist() == [1, 4]
    held = band([long, Curve(*short, True)])
    assert held.mean.tolist() == [1, 4, 5]
    assert held.high - held.mean == pytest.approx(12.7062 * np.array([1, 2, 1]), abs=1e-3)  # t for 1 degree


def test_sparklines():
    assert (sparkline([]), sparkline([3, 3]), sparkline([0, 0, 1, 1, 7, 7], 3)) == ("", "▁▁", "▁▂█")


_LOAD_ALONE = """
import sys, torch
for name in sys.argv[1:]:
    observations, expected = torch.load(f"{name}.pt")
    policy = torch.export.load(f"{name}.pt2").module()
    torch.testing.assert_close(policy(observations), expected)
    first = torch.utils._pytree.tree_map(lambda leaf: leaf[:1], observations)
    torch.testing.assert_close(policy(first), expected[:1])
assert "hpcrl" not in sys.modules
"""


def test_exported_policies_act_alike_with_torch_alone():
    rng = np.random.default_rng(0)
    cases = {
        "box": (trained(PPO, "box", env=dict(id="Pendulum-v1")), 5 * rng.standard_normal((9, 3), np.float32)),
        "pixels": (
            trained(DQN, "pixels", env=dict(id="PongNoFrameskip-v4"), **ONE_SMALL_UPDATE),
            rng.integers(256, size=(9, 4, 84, 84), dtype=np.uint8),
        ),
    }
    for name, (policy, observations) in cases.items():
        policy.export(f"{name}.pt2")
        torch.save(
            (torch.tensor(observations), torch.tensor(np.array([*map(policy, observations)]))), f"{name}.pt"
        )
    policy, image, numbers = (
        trained(PPO, "tree", env=toy("Mixed"), **ONE_SMALL_UPDATE),
        np.zeros((40, 40, 3), np.uint8),
        np.ones((2, 2), "f"),
    )
    in_process("export", "tree", "-o", "tree.pt2")
    leaves = {
        "observation.hint": [5, 6],
        "observation.more.0": [image] * 2,
        "observation.more.1": [numbers] * 2,
    }
    expected = [policy(dict(hint=hint, more=(image, numbers))) for hint in (5, 6)]
    torch.save(
        ({name: torch.tensor(np.array(leaf)) for name, leaf in leaves.items()}, torch.tensor(expected)),
        "tree.pt",
    )
    subprocess.run([sys.executable, "-c", _LOAD_ALONE, *cases, "tree"], check=True)


@pytest.mark.parametrize(
    ("env", "name", "shape"), [("CartPole-v1", "é 1.gif", (400, 600)), ("ALE/Pong-v5", "-a.mp4", (210, 160))]
)
def test_video_needs_no_display(env, name, shape):
    trained(env=dict(id=env), **ONE_SMALL_UPDATE)
    hpcrl("eval", "run", f"--video={name}", "--episodes", 1, env=os.environ | {"DISPLAY": ""})
    frames = imageio.mimread(Path(name).absolute())
    assert frames[0].shape[:2] == shape
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()


def test_an_env_that_cannot_render_says_so_and_keeps_an_earlier_video():
    Path("a.mp4").write_text("earlier")
    with pytest.raises(InputError, match="gives no picture"):
        trained(env=toy("Counting")).film("a.mp4")
    assert [path.read_text() for path in Path().glob("*.mp4")] == ["earlier"]


def test_a_run_records_its_versions_commit_hosts_and_cost():
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    status = library.run(merged(PPO, SHORT), run_dir="run", serial=True, check=False)
    (origin,) = RunDir.open("run").identity().origins
    assert (origin.git_commit, origin.git_dirty) == (subprocess.getoutput("git rev-parse HEAD"), False)
    assert origin.versions["torch"] == torch.__version__
    assert status.hosts == [origin.host]
    assert RunDir.open("run").record().cpu_hours > 0 == status.gpu_hours
