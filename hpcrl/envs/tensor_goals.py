"""Calls a tensor env's `compute_reward` or `compute_terminated`, which take batches of goals in tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcrl.core.errors import InputError, user_traceback
from hpcrl.core.failures import cause_of


class TensorRule:
    """One of the two methods. It gives a row of floats for each pair of goals."""

    def __init__(self, name: str, method: Any, device: Any) -> None:
        self._name = name
        self._method = method
        self._device = device

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        goals = (torch.tensor(array, device=self._device) for array in (achieved, desired))
        return self.on_device(*goals).numpy(force=True)

    @torch.no_grad()
    def on_device(self, achieved: Tensor, desired: Tensor) -> Tensor:
        count = len(achieved)
        if count in achieved.shape[1:]:
            # In a square batch, a method that reduces the wrong axis would still return the right shape.
            rows = torch.arange(max(achieved.shape) + 1, device=achieved.device) % count
            return self.on_device(achieved[rows], desired[rows])[:count]
        try:
            values = self._method(achieved, desired, {})
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or cause_of(error) != "code":
                raise
            raise InputError(
                f"{user_traceback(error)}\nThe env's {self._name} raised this. algo.hindsight calls it with "
                "tensors of any number of goals and an empty info, so put all that it needs into the goals."
            ) from None
        if not isinstance(values, Tensor) or values.shape[:1] != (count,):
            came = f"one of shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.60}"
            raise InputError(
                f"For goals of shape {tuple(achieved.shape)}, the tensor env's {self._name} must return a "
                f"tensor with {count:,} rows, but it gave {came}."
            )
        return values.to(achieved.device, torch.float32).reshape(count, -1)
