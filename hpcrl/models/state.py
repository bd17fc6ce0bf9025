"""Converts a model's state to and from numpy arrays, the form in which it is sent and saved."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.envs import Arrays


def to_arrays(state: Mapping[str, Tensor]) -> Arrays:
    """Returns the tensors as numpy arrays, which may share memory with them."""
    return {name: _array(tensor) for name, tensor in state.items()}


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # NumPy lacks that type, and float32 holds each of its values
        tensor = tensor.float()
    return tensor.detach().cpu().contiguous().numpy()


def load_arrays(model: nn.Module, arrays: Arrays, *, strict: bool = True) -> None:
    model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, strict)
