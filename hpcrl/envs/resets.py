"""Tells from a batched env's flags whether it resets itself when an episode ends."""

import numpy as np
import torch
from torch import Tensor

from hpcrl.core.errors import SpaceError

_FLAGS = ("terminated", "truncated")
# So many repeats of a flag, and not one longer episode after it, are too many to be chance.
_MAX_REPEATS = 200


class ResetWatch:
    """Refuses an env whose flag stays set once an episode has ended.

    Episodes of one step are allowed. The sign of a missing reset is that an env's first episode was longer,
    and no later one of any env ever is.
    """

    def __init__(self, envs: int, device: torch.device) -> None:
        self._envs = envs
        self._device = device
        self._resets_after = np.zeros(len(_FLAGS), bool)  # by flag: whether a longer episode has followed it
        self.restart()

    def restart(self) -> None:
        """Must be called when all envs are reset from outside."""
        self._last = torch.zeros(len(_FLAGS), 1, self._envs, dtype=torch.bool, device=self._device)
        self._has_gone_on = torch.zeros(self._envs, dtype=torch.bool, device=self._device)
        self._repeats = np.zeros(len(_FLAGS), np.int64)

    def add(self, flags: Tensor) -> None:
        """Takes the next steps' terminated and truncated flags, [2, steps, envs]. It reads four counts."""
        if self._resets_after.all():
            return
        goes_on = ~(flags[0] | flags[1])
        before = torch.cat([self._last, flags[:, :-1]], 1)
        before[0].logical_and_(~before[1])  # an env may reset at its time limit, and only there
        has_gone_on = self._has_gone_on | (goes_on.cumsum(0) > 0)
        counts = torch.stack([before & goes_on, before & flags & has_gone_on]).sum((2, 3)).numpy(force=True)
        self._resets_after |= counts[0] > 0
        self._repeats += counts[1]
        self._last = flags[:, -1:].clone()
        self._has_gone_on = has_gone_on[-1]
        for flag, repeats, resets in zip(_FLAGS, self._repeats, self._resets_after, strict=True):
            if repeats >= _MAX_REPEATS and not resets:
                raise SpaceError(
                    f"The tensor env does not reset itself: once `{flag}` was true, it stayed true. "
                    "Make step() reset each env whose episode ends, and return its next first observation."
                )
