"""Finds the weights in a run, and gives a new run its own copy of those that its config names."""

import shutil
from pathlib import Path
from typing import Literal

from hpcrl.config import Config
from hpcrl.core.errors import HpcrlError, InputError
from hpcrl.placement import MAIN_GROUP
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.rundir import RunDir, input_path

Which = Literal["auto", "best", "latest"]


def weights_of(run: RunDir, which: Which) -> tuple[str, Path]:
    """Which they are, "best" or "latest", and their file."""
    run.require_data()
    best, goal = run.best_weights(MAIN_GROUP), run.config().stop.eval_return
    if which not in ("auto", "best", "latest"):
        raise InputError(f'weights must be "auto", "best" or "latest", not {which!r}.')
    if which != "latest" and best.exists():
        # Training goes on while the evaluator plays, so the weights that met the goal are not the latest.
        met_goal = goal is not None and (weights.read_metadata(best).eval_return or 0.0) >= goal
        if which == "best" or met_goal:
            return "best", best
    if which == "best":
        raise InputError(f"{run.path} has had no evaluation, so no weights are best. Use the latest.")
    store = Checkpoints(run.checkpoints(MAIN_GROUP))
    manifest, _ = store.latest()
    if not manifest:
        raise InputError(f"{run.path} has no checkpoint yet. Let it train first.")
    league = run.config().league
    # Another player has the turn.
    if league and manifest.player_state.player != (first := league.learners[0]):
        snapshots = run.snapshot(first).parent.glob(f"{first}-*.safetensors")
        return "latest", max(snapshots, key=lambda path: int(path.stem.rpartition("-")[2]))
    return "latest", store.folder / manifest.model.path


def locate(source: str, key: str) -> Path:
    """The weights file of a run directory or of a checkpoint's folder, or such a file itself."""
    path = Path(source).expanduser()
    try:
        if RunDir(path).exists() or RunDir.within(path):
            return weights_of(RunDir.open(path), "auto")[1]
        file = path / "model.safetensors" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"{source} is no run directory, checkpoint or weights file. Check the path.")
        weights.read_metadata(file)
    except HpcrlError as error:
        raise InputError(f"{key}: {error}") from None
    return file


def freeze_inputs(config: Config, code: Path, earlier_code: Path | None = None) -> None:
    """A run that has them already keeps its own: their source may have trained on since, or be gone."""
    for key, source in config.inputs.items():
        kept = earlier_code and input_path(earlier_code, key)
        input_path(code, key).parent.mkdir(exist_ok=True)
        shutil.copyfile(kept if kept and kept.exists() else locate(source, key), input_path(code, key))
