"""What the ranks of a learner group do together. All must make the same calls in the same order."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor, device


class Collective:
    """A group of one rank, which needs no MPI library. `MpiCollective` is a group of several."""

    rank = 0
    size = 1
    seconds = 0.0  # spent in collectives, waiting for slower ranks included
    # If set, it starts a sum in place that goes on in the background, and returns how to wait for it.
    start_sum: Callable[["Tensor"], Callable[[], object]] | None = None

    def require_size(self, size: int) -> None:
        """Refuses a world that is not the plan's."""

    def require_cuda_aware(self, device: "device") -> None:
        """Refuses an MPI library that cannot take GPU buffers."""

    def close(self) -> None:
        pass

    def sum(self, values: np.ndarray) -> np.ndarray:
        return values

    def max(self, values: np.ndarray) -> np.ndarray:
        return values

    def sum_in_place(self, buffer: "Tensor") -> None:
        pass

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank gets every rank's data."""
        return [data]

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's data."""
        return self.gather(b"" if self.rank else data)[0]

    def is_own_error(self, error: BaseException) -> bool:
        """Whether the error means that a rank is gone, which a restart repairs."""
        return False
