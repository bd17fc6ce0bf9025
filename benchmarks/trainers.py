"""hpcrl and its peers behind one interface: a command that trains on a task, and the curve that it leaves."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import hpcrl
import peer_settings
from common import HPCRL, ROOT, completed, settings
from hpcrl.config import Config
from hpcrl.config.loading import load
from hpcrl.config.validation import resolved

Curve = list[tuple[int, float]]  # env steps, and an evaluation's mean return


class Task(NamedTuple):
    """A config, with changes. It gives all trainers their env, steps and evaluations."""

    path: str
    changes: Mapping[str, Any] = {}

    def config(self) -> Config:
        return resolved(load(ROOT / self.path, dict(self.changes)))

    def goal(self) -> float | None:
        """Returns the goal of the config's callback `Confirmed`, if it has that."""
        return next((callback.kwargs["goal"] for callback in self.config().callbacks), None)


@dataclass(frozen=True)
class Hpcrl:
    label: str = "hpcrl"
    changes: Mapping[str, Any] = field(default_factory=dict)
    options: tuple[str, ...] = ()

    def command(self, task: Task, seed: int, folder: Path) -> list[str]:
        changes = settings({**task.changes, **self.changes, "seed": seed})
        return [*HPCRL, "run", str(ROOT / task.path), f"--run-dir={folder}", *changes, *self.options]

    def curve(self, folder: Path) -> Curve:
        completed(hpcrl.status(folder))
        return [(row["env_steps"], row["return"]) for row in hpcrl.metrics(folder, "eval")]


class _Library(NamedTuple):
    name: str
    script: str
    translate: Any


_LIBRARIES = {
    "sb3": _Library("stable-baselines3", "learn_sb3.py", peer_settings.for_sb3),
    "sbx": _Library("SBX", "learn_sb3.py", peer_settings.for_sb3),
    "rejax": _Library("Rejax", "learn_rejax.py", peer_settings.for_rejax),
    "rsl-rl": _Library("rsl_rl", "learn_rsl_rl.py", peer_settings.for_rsl_rl),
}


@dataclass(frozen=True)
class Peer:
    """Another library, with `published` settings of its authors, or else with those of the task's config."""

    library: str
    published: Mapping[str, Any] | None = None

    @property
    def label(self) -> str:
        name = _LIBRARIES[self.library].name
        return f"{name}, its own settings" if self.published else name

    def command(self, task: Task, seed: int, folder: Path) -> list[str]:
        config, library = task.config(), _LIBRARIES[self.library]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "curve.jsonl").write_text("")
        lesson = dict(
            library=self.library,
            algorithm=config.algo.name,
            settings=self.published or library.translate(config),
            env=config.env.id,
            seed=seed,
            steps=config.stop.env_steps,
            every_steps=config.eval.every_steps,
            episodes=config.eval.episodes,
            goal=task.goal(),
            curve=str(folder / "curve.jsonl"),
        )
        python, script = ROOT / f".venv-{self.library}/bin/python", ROOT / "benchmarks/peers" / library.script
        return [str(python), str(script), json.dumps(lesson)]

    def curve(self, folder: Path) -> Curve:
        rows = map(json.loads, (folder / "curve.jsonl").read_text().splitlines())
        return [(row["env_steps"], row["return"]) for row in rows]


Trainer = Hpcrl | Peer
