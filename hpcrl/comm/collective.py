"""Defines the collective operations of a learner group. All ranks must call them in the same order."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec import msgpack

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", np.ndarray, "Tensor")


class Collective:
    """The collectives of a group of one rank, which need no MPI. `MpiCollective` serves several ranks."""

    rank = 0
    size = 1
    seconds = 0.0  # spent in collectives, waiting for slower ranks included

    def require_size(self, size: int) -> None:
        """Raises InputError if the group does not have `size` ranks."""

    def close(self) -> None:
        pass

    def sum(self, values: Values) -> Values:
        """Returns the sum over the ranks. A tensor's stays on its device, and goes the way of gradients."""
        return values

    def max(self, values: np.ndarray) -> np.ndarray:
        return values

    def sum_in_place(self, buffer: "Tensor") -> None:
        pass

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]

    def gather(self, value: Any, kind: Any = Any) -> list[Any]:
        """Returns the values of all ranks on every rank, in rank order. msgspec decodes them as `kind`."""
        return [msgpack.decode(part, type=kind) for part in self._gather_bytes(msgpack.encode(value))]

    def broadcast(self, value: Any, kind: Any = Any) -> Any:
        """Returns rank 0's value on every rank. msgspec decodes it as `kind`."""
        return msgpack.decode(self._gather_bytes(b"" if self.rank else msgpack.encode(value))[0], type=kind)
