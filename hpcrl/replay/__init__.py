"""Experience: the unroll, how it is recorded, and the replay that keeps it."""

from hpcrl.replay.buffer import Replay, Transitions
from hpcrl.replay.recorder import Recorder
from hpcrl.replay.unrolls import Unrolls

__all__ = ["Recorder", "Replay", "Transitions", "Unrolls"]
