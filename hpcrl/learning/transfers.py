"""Moves work and results between the host and a GPU without making either wait."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Result = TypeVar("Result")


class Transfers:
    """A rank's background thread for the next batch, and its copy to the host that is under way."""

    def __init__(self, device: torch.device, *, is_deterministic: bool) -> None:
        self._device = device
        self._is_deterministic = is_deterministic
        self._prefetcher: ThreadPoolExecutor | None = None
        self._fetching: tuple[torch.cuda.Event, Tensor, Callable[[np.ndarray], None]] | None = None

    def enable_prefetch(self) -> None:
        """Gives `ahead` a background thread, which helps only with long work done mostly outside Python."""
        on_gpu = self._device.type == "cuda"
        self._prefetcher = ThreadPoolExecutor(
            1, "prefetch", lambda: torch.cuda.set_device(self._device) if on_gpu else None
        )

    def disable_prefetch(self) -> None:
        if self._prefetcher:
            self._prefetcher.shutdown()
            self._prefetcher = None

    def ahead(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return self._prefetcher.submit(work).result if self._prefetcher else work

    def fetch(self, tensor: Tensor, use: Callable[[np.ndarray], None]) -> None:
        # A report may finish a fetch at any time, so a deterministic run does not put it off.
        if not tensor.is_cuda or self._is_deterministic:
            use(tensor.numpy(force=True))
            return
        copy = tensor.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        self.finish()
        self._fetching = copied, copy, use

    def finish(self) -> None:
        """Completes any pending `fetch`. The runtime calls it after each iteration and before a save."""
        if self._fetching:
            copied, copy, use = self._fetching
            self._fetching = None
            copied.synchronize()
            use(copy.numpy())
