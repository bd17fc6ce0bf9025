"""Holds the code that finds a run's weights, and copies the weights that a config names into a new run."""

import contextlib
import math
from pathlib import Path
from typing import Any, Literal

from hpcrl.config import Config
from hpcrl.config.credentials import HIDDEN
from hpcrl.config.parts import PRETRAINED, path_and_part
from hpcrl.core.errors import HpcrlError, InputError, RunError
from hpcrl.placement import MAIN_GROUP
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints
from hpcrl.store.copies import mode_of, write_new
from hpcrl.store.metrics import read_rows
from hpcrl.store.migrations import with_first_algo
from hpcrl.store.rundir import RunDir, input_path

Which = Literal["auto", "best", "latest"]
_MAX_PRETRAINED_BYTES = 2 << 30
_TORCH_STARTS = (b"PK", b"\x80")  # torch.save writes a zip file, and used to write a pickle


def weights_of(run: RunDir, which: Which) -> tuple[str, Path]:
    """Returns the kind of weights that was chosen, "best" or "latest", and their file.

    "auto" chooses the best weights if they reached `stop.eval_return`, and otherwise the latest.
    """
    run.require_data()
    best, goal = run.best_weights(MAIN_GROUP), run.config().stop.eval_return
    if which not in ("auto", "best", "latest"):
        raise InputError(f'weights must be "auto", "best" or "latest", not {which!r}.')
    # Training goes on while the evaluator plays, so the weights that met the goal are not the latest.
    met_goal = which == "auto" and goal is not None and best.exists() and _return_of(run, best) >= goal
    if met_goal or (which == "best" and best.exists()):
        return "best", best
    if which == "best":
        raise InputError(f"{run.path} has had no evaluation, so no weights are best. Use the latest.")
    store = Checkpoints(run.checkpoints(MAIN_GROUP))
    manifest, _ = store.latest()
    if not manifest:
        raise InputError(f"{run.path} has no checkpoint yet. Let it train first.")
    league = run.config().league
    # If the checkpoint holds another player, the first learner's latest weights are its newest snapshot.
    if league and manifest.player_state.player != (first := league.learners[0]):
        snapshots = run.snapshot(first).parent.glob(f"{first}-*.safetensors")
        return "latest", max(snapshots, key=lambda path: int(path.stem.rpartition("-")[2]))
    return "latest", store.folder / manifest.model.path


def _return_of(run: RunDir, path: Path) -> float:
    """Returns what the evaluation curve shows for a weights file, or minus infinity if it has no such row."""
    env_steps = weights.read_metadata(path).progress.env_steps
    for row in read_rows(run.metrics, MAIN_GROUP):
        if (row["kind"], row["env_steps"]) == ("eval", env_steps) and row["return"] is not None:
            return row["return"]
    return -math.inf


def weights_at(run: RunDir, env_steps: int) -> Path:
    """Returns the weights that checkpoint.keep_every_steps kept at, or for, that many env steps.

    Weights are kept between iterations, so those for 10,000 steps may be from 10,240.
    """
    run.require_data()
    kept = Checkpoints(run.checkpoints(MAIN_GROUP)).kept()
    if not kept:
        raise InputError(f"{run.path} has kept no earlier weights. Set checkpoint.keep_every_steps for that.")
    if (steps := next((one for one in kept if one >= env_steps), None)) is not None:
        every = weights.read_metadata(kept[steps]).config["checkpoint"]["keep_every_steps"]
        if steps // every * every <= env_steps:
            return kept[steps]
    nearest = sorted(sorted(kept, key=lambda one: abs(one - env_steps))[:6])
    raise InputError(
        f"{run.path} has no weights for {env_steps:,} env steps. The nearest are at: "
        f"{', '.join(map(str, nearest))}."
    )


def trained_settings(run: RunDir) -> dict[str, Any]:
    """Returns the whole `algo` section that the run's newest weights hold, or nothing if it has none."""
    store = Checkpoints(run.checkpoints(MAIN_GROUP))
    for number in store.numbers():
        with contextlib.suppress(RunError, OSError):
            algo = weights.read_metadata(store.folder / store.manifest(number).model.path).config["algo"]
            return {key: value for key, value in with_first_algo(algo).items() if HIDDEN not in repr(value)}
    return {}


def locate(source: str, key: str) -> Path:
    """Returns the weights file that `source` names: a run directory, a checkpoint's folder or a file.

    `key` is the config key to name in an error.
    """
    path = Path(source).expanduser()
    try:
        if RunDir(path).exists() or RunDir.within(path):
            return weights_of(RunDir.open(path), "auto")[1]
        file = path / "model.safetensors" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"{source} is not a run directory, checkpoint or weights file. Check the path.")
        weights.read_metadata(file)
    except HpcrlError as error:
        raise InputError(f"{key}: {error}") from None
    return file


def is_safetensors(file: Path) -> bool:
    return _start_of(file)[8:] == b"{"  # its header, after that header's length


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(9)


def _locate_pretrained(source: str, key: str) -> Path:
    """Returns the file that an entry of `model.pretrained` names. Only torch can tell what is in it."""
    given = path_and_part(source)[0]
    path = Path(given).expanduser()
    file = path / "model.safetensors" if path.is_dir() else path
    if not file.is_file():
        return locate(given, key)
    if file.stat().st_size > _MAX_PRETRAINED_BYTES:
        raise InputError(
            f"{key}: {given} is larger than 2 GiB, which is the limit. Save that part's state_dict() alone."
        )
    if not (is_safetensors(file) or _start_of(file).startswith(_TORCH_STARTS)):
        raise InputError(
            f"{key}: {given} was written neither by torch.save nor by safetensors. Is it the right file, and "
            "was all of it downloaded?"
        )
    return file


def _read_input(source: str, key: str) -> tuple[bytes, int]:
    """Returns the contents and the permissions for a run's copy of the weights that a config key names."""
    try:
        file = _locate_pretrained(source, key) if key.startswith(PRETRAINED) else locate(source, key)
        data = file.read_bytes()
    except PermissionError as error:
        raise InputError(f"{key}: cannot read {source}: {error.strerror}.") from None
    if not key.startswith(PRETRAINED) or _is_from_hpcrl(file):
        # Encoding it again drops the whole config that older files have.
        data = weights.encode(weights.decode(data), weights.metadata(data))
    return data, mode_of(file)


def _is_from_hpcrl(file: Path) -> bool:
    try:
        weights.read_metadata(file)
    except HpcrlError:
        return False
    return True


def differs_from_copy(source: str, key: str, code: Path) -> bool:
    """Returns whether the weights that a config key names have changed since they were copied into `code`."""
    try:
        now, copy = _read_input(source, key)[0], input_path(code, key).read_bytes()
    except (InputError, OSError):  # the run keeps a copy so that the source may go
        return False
    if key.startswith(PRETRAINED):
        return now != copy
    return weights.encode(weights.decode(now)) != weights.encode(weights.decode(copy))


def freeze_inputs(config: Config, code: Path, earlier_code: Path | None = None) -> None:
    """Copies the weights that the config names into the run's frozen code, unless that has them already.

    Copies in `earlier_code` are preferred, because their source may have trained on since, or be gone.
    """
    for key, source in config.inputs.items():
        if input_path(code, key).exists():
            continue
        kept = earlier_code and input_path(earlier_code, key)
        input_path(code, key).parent.mkdir(exist_ok=True)
        if kept and kept.exists():
            write_new(input_path(code, key), kept.read_bytes(), mode_of(kept))
            continue
        write_new(input_path(code, key), *_read_input(source, key))
