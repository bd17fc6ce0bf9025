"""An episode as a video, with no display."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from hpcrl.client.results.output import replacing, require_kind
from hpcrl.core.errors import require

MAX_FRAMES = {".mp4": 30_000, ".gif": 1_000}  # a GIF is built in memory


def prepare(path: Path) -> int:
    """Refuses early what could not be written. Returns the most frames that the file may have."""
    kind = require_kind(path, MAX_FRAMES)
    require("imageio_ffmpeg", "video", "Video")
    # A DISPLAY inherited from the login node is of no use on a compute node.
    os.environ |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    os.environ.setdefault("MUJOCO_GL", "egl")
    return MAX_FRAMES[kind]


@contextlib.contextmanager
def recording(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Takes RGB frames, at so many a second."""
    import imageio.v2 as imageio

    options: dict = (
        {"fps": rate, "macro_block_size": 1}
        if path.suffix.lower() == ".mp4"
        else {"duration": 1000 / rate, "loop": 0}
    )
    with replacing(path) as draft, imageio.get_writer(draft, **options) as writer:
        # H.264 needs even sides.
        yield lambda frame: writer.append_data(frame[: len(frame) & ~1, : frame.shape[1] & ~1])
