"""This module holds the code that writes an episode as a video without needing a display."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from hpcrl.core.errors import require
from hpcrl.results.output import replacing, require_kind

MAX_FRAMES = {".mp4": 30_000, ".gif": 1_000}  # a GIF is built in memory


def prepare(path: Path) -> int:
    """Checks that the video can be written, sets up headless rendering, and returns the frame limit."""
    kind = require_kind(path, MAX_FRAMES)
    require("imageio_ffmpeg", "video", "Video")
    # A DISPLAY inherited from the login node is of no use on a compute node. SDL's "dummy" driver would also
    # do without one, but highway-env then draws nothing.
    os.environ |= {
        "SDL_VIDEODRIVER": "offscreen",
        "SDL_AUDIODRIVER": "dummy",
        "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    }
    os.environ.setdefault("MUJOCO_GL", "egl")
    return MAX_FRAMES[kind]


@contextlib.contextmanager
def recording(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends an RGB frame to a video of `rate` frames per second."""
    import imageio.v2 as imageio

    options: dict = (
        {"fps": rate, "macro_block_size": 1}
        if path.suffix.lower() == ".mp4"
        else {"duration": 1000 / rate, "loop": 0}
    )
    with replacing(path) as draft, imageio.get_writer(draft, **options) as writer:
        # H.264 needs an even width and height.
        yield lambda frame: writer.append_data(frame[: len(frame) & ~1, : frame.shape[1] & ~1])
