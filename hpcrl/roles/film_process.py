"""Films an episode in a fresh process, for eval.video_every_steps and its start-up check.

Renderers crash, hang, and choose their backend at import. Apart from the evaluator, none of that can reach
its envs, its random generators or the run.
"""

import contextlib
import faulthandler
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from hpcrl.config import Config
from hpcrl.config.validation import as_written, resolved, validate
from hpcrl.core.errors import RunError, explain
from hpcrl.core.processes import describe_exit, exit_with_children, kill_tree, without_launcher_variables
from hpcrl.core.retry import Retry
from hpcrl.core.seeds import child_seed, stream
from hpcrl.envs import Envs
from hpcrl.roles.env_host import end_with
from hpcrl.roles.envs import gpu_for, make_evaluation_envs
from hpcrl.rollout import video
from hpcrl.rollout.actors import Actor, evaluated, script_actor
from hpcrl.store.code import frozen_folder, using_frozen

MAX_STEPS = 5_000
PLAY_SECONDS = 120.0  # after which a video is cut, as training may be waiting for it
_VIDEO, _PROBLEM = "video.mp4", "problem.txt"  # what the process leaves in its folder
_SHOWN_CHARACTERS = 4000


class FilmFailed(RunError):
    """The error for a video that could not be made. Its first unindented line is the cause."""


class _Request(msgspec.Struct):
    """What the process reads from its standard input."""

    config: dict[str, Any]
    weights: bytes | None
    max_steps: int
    device: str | None  # of an env that needs a GPU
    code: str | None  # the folder of the frozen code
    import_path: list[str]


def film_in_process(
    config: Config,
    weights: bytes | None,
    *,
    max_steps: int = MAX_STEPS,
    keep_alive: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
) -> bytes:
    """Returns an .mp4 of an evaluation episode, played by a weights file or else at random.

    It calls `keep_alive` while it waits, and drafts the video in the folder `scratch`.
    """
    code = frozen_folder()
    request = _Request(
        config=as_written(config),
        weights=weights,
        max_steps=min(max_steps, config.eval.max_episode_steps or max_steps),
        device=gpu_for(config.env) if config.env.is_on_gpu else None,
        code=str(code) if code else None,
        import_path=list(map(str, sys.path)),
    )
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        _run(request, folder, config.coordinator.start_seconds + PLAY_SECONDS, keep_alive)
        return (folder / _VIDEO).read_bytes()


def _run(request: _Request, folder: Path, seconds: float, keep_alive: Callable[[], None]) -> None:
    """Starts the process and waits for it. Raises FilmFailed unless it succeeds within `seconds`."""
    # Unlike a pipe, a file never blocks this process.
    with tempfile.TemporaryFile(dir=folder) as stdin, tempfile.TemporaryFile(dir=folder) as output:
        stdin.write(msgspec.msgpack.encode(request))
        stdin.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "hpcrl.roles.film_process", str(folder), str(os.getpid())],
            stdin=stdin,
            stdout=output,
            stderr=output,
            env=without_launcher_variables(os.environ, keep_slurm=True) | {"OMP_NUM_THREADS": "1"},
        )
        try:
            for _ in Retry(0.05).attempts(seconds):
                keep_alive()
                if child.poll() is not None:
                    break
            else:
                raise FilmFailed(f"Filming took over {seconds:g} s. The env may hang in render().")
        finally:
            if child.poll() is None:
                kill_tree(child.pid)
                child.wait()
        if (folder / _PROBLEM).exists():
            raise FilmFailed((folder / _PROBLEM).read_text(encoding="utf-8"))
        if child.returncode:
            output.seek(0)
            said = output.read().decode(errors="replace")[-_SHOWN_CHARACTERS:]
            raise FilmFailed(f"The process that films {describe_exit(child.returncode)}.\n{said}".strip())


def _film(request: _Request, path: Path) -> None:
    config = resolved(validate(request.config))
    rng = stream(config.seed, "video")  # the same for each video, so that only the weights differ
    options: dict[str, Any] = {"device": request.device} if request.device else {}
    envs = make_evaluation_envs(config, 1, seed=child_seed(rng), rendering=True, here=True, **options)
    with contextlib.closing(envs):
        actor = _actor(config, envs, request)
        video.film(actor, envs, rng, path, max_steps=request.max_steps, max_seconds=PLAY_SECONDS)


def _actor(config: Config, envs: Envs, request: _Request) -> Actor:
    if not request.weights:
        return script_actor("random", envs.spec, "eval.video_every_steps")
    # These import torch, which the check does without.
    from hpcrl.league.opponents import set_eval_opponent
    from hpcrl.learning.loading import from_weights
    from hpcrl.learning.network_actor import NetworkActor

    assert request.code
    network = NetworkActor(from_weights(request.weights, config), greedy=True)
    set_eval_opponent(envs, config, network, Path(request.code))
    return evaluated(network, envs.spec, config)


def _main(folder: Path, parent: int) -> None:
    faulthandler.enable(all_threads=False)
    threading.Thread(target=end_with, args=[parent], daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, Linux then kills this process, and no role
        Path("/proc/self/oom_score_adj").write_text("1000")
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Request)
    sys.path[:] = request.import_path
    try:
        video.prepare()
        with using_frozen(Path(request.code)) if request.code else contextlib.nullcontext():
            _film(request, folder / _VIDEO)
    except (Exception, SystemExit) as error:
        (folder / _PROBLEM).write_text(explain(error), encoding="utf-8", errors="replace")
    exit_with_children(0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
