"""Experience: the unroll, and the replay that keeps it."""

from hpcrl.replay.buffer import Replay, Transitions
from hpcrl.replay.unrolls import Unrolls

__all__ = ["Replay", "Transitions", "Unrolls"]
