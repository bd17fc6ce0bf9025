"""The Source interface: where a learner rank gets its unrolls from."""

from typing import Protocol

from hpcrl.comm.messages import Stats, Weights
from hpcrl.replay import Unrolls


class Source(Protocol):
    """Gives whole unrolls, with rewards and next observations, so that any algorithm can learn from it."""

    def request(self, weights: Weights, env_steps: int) -> None:
        """Is called before each iteration, with the weights to act with and the env steps learned so far."""

    def wait(self, timeout: float) -> bool:
        """Says whether this rank's share of the iteration is here. It may wait so many seconds for that."""

    def take(self) -> tuple[Unrolls, Stats]:
        """Returns that share, and statistics such as the returns of the episodes that have ended."""
