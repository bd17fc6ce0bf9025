"""What the ranks of a learner group do together. All must make the same calls in the same order."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import msgpack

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

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]

    def gather(self, value: Any, kind: Any = Any) -> list[Any]:
        """Gives every rank every rank's value, which is of a type that msgspec encodes."""
        return [msgpack.decode(part, type=kind) for part in self._gather_bytes(msgpack.encode(value))]

    def broadcast(self, value: Any, kind: Any = Any) -> Any:
        """Gives every rank the value of rank 0."""
        return msgpack.decode(self._gather_bytes(b"" if self.rank else msgpack.encode(value))[0], type=kind)

    def is_own_error(self, error: BaseException) -> bool:
        """Whether the error means that a rank is gone, which a restart repairs."""
        return False
