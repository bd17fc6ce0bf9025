"""Plays an episode and writes it as a video, without needing a display."""

import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from hpcrl.core.errors import require
from hpcrl.core.seeds import GlobalGenerators, child_seed
from hpcrl.envs import Envs
from hpcrl.rollout.actors import Acting, Actor
from hpcrl.rollout.episodes import play_round

MAX_STEPS = {".mp4": 30_000, ".gif": 1_000}  # a GIF is built in memory


def prepare() -> None:
    """Checks that videos can be written, and sets up headless rendering. Call it before making the envs."""
    require("imageio_ffmpeg", "video", "Video")
    # A DISPLAY inherited from the login node is of no use on a compute node. SDL's "dummy" driver would also
    # do without one, but highway-env then draws nothing.
    os.environ |= {
        "SDL_VIDEODRIVER": "offscreen",
        "SDL_AUDIODRIVER": "dummy",
        "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    }
    os.environ.setdefault("MUJOCO_GL", "egl")


def film(
    actor: Actor,
    envs: Envs,
    rng: np.random.Generator,
    path: Path,
    *,
    max_steps: int | None,
    max_seconds: float = math.inf,
    env_steps: int = 0,
) -> None:
    """Films the first env's first episode, or as much of it as the limits allow.

    The envs must have been made for rendering. `max_seconds` counts from the end of the first step, in which
    a simulator may compile. For `env_steps`, see `play_episodes`.
    """
    steps = min(filter(None, [max_steps, MAX_STEPS[path.suffix]]))
    with _writer(path, envs.steps_per_second) as writer, GlobalGenerators(child_seed(rng)):
        envs.on_frame = lambda: writer.append_data(_with_even_sides(envs.render()))
        envs.may_start_midway = False  # or the first episode would not count
        turns = play_round(actor, envs, Acting(rng, env_steps), steps, count=1)
        next(turns)
        deadline = time.monotonic() + max_seconds
        for _ in turns:
            if time.monotonic() > deadline:
                break


def _writer(path: Path, frames_per_second: float) -> Any:
    import imageio.v2 as imageio

    options: dict[str, Any] = {"duration": 1000 / frames_per_second, "loop": 0}
    if path.suffix == ".mp4":
        # By default the encoder starts threads, with frames of their own, for all of a node's cores.
        options = {"fps": frames_per_second, "macro_block_size": 1, "output_params": ["-threads", "1"]}
    return imageio.get_writer(path, **options)


def _with_even_sides(frame: np.ndarray) -> np.ndarray:
    """Crops a frame for H.264, which needs an even width and height."""
    height, width = frame.shape[:2]
    return frame[: height - height % 2, : width - width % 2]
