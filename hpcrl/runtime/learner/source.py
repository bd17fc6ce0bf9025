"""The `Source` interface, through which a learner rank gets its unrolls."""

from typing import Protocol, TypeVar

import torch

from hpcrl.comm.messages import Stats, Weights
from hpcrl.learning.unrolls import Unrolls
from hpcrl.replay import PackedUnrolls

Form = TypeVar("Form", PackedUnrolls, Unrolls, covariant=True)


class Source(Protocol[Form]):
    """A supplier of whole unrolls, with rewards and next observations, which any algorithm can learn from."""

    needs_weights: bool  # if not, `request` gets none, and the model is not copied from the device

    def request(self, weights: Weights, env_steps: int) -> None:
        """Asks for the next iteration's data, given the weights to act with and their player's env steps."""

    def wait(self, timeout: float) -> bool:
        """Returns whether this rank's share of the iteration is ready, waiting up to `timeout` seconds."""

    def take(self) -> tuple[Form, Stats]:
        """Returns this rank's share of the iteration, and statistics such as episode returns."""

    def close(self) -> None:
        """Releases what the source has opened, because a serial run shares the user's process."""


class Unpacking:
    """Turns the packed unrolls of collectors or a dataset into tensors on the rank's device."""

    def __init__(self, source: Source[PackedUnrolls], device: torch.device) -> None:
        self._source = source
        self._device = device
        self.needs_weights = source.needs_weights

    def request(self, weights: Weights, env_steps: int) -> None:
        self._source.request(weights, env_steps)

    def wait(self, timeout: float) -> bool:
        return self._source.wait(timeout)

    def take(self) -> tuple[Unrolls, Stats]:
        packed, stats = self._source.take()
        return Unrolls.from_packed(packed, self._device), stats

    def close(self) -> None:
        self._source.close()
