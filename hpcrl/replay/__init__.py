"""Exports unrolls, the unit of experience, and the replay that stores them."""

from hpcrl.replay.buffer import Replay, Transitions
from hpcrl.replay.unrolls import Unrolls

__all__ = ["Replay", "Transitions", "Unrolls"]
