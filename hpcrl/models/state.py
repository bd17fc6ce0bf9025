"""Converts tensors to and from NumPy arrays, the form in which they are sent and saved."""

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


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns an array as a tensor on the device, and a tensor as it is. On the CPU, memory may be shared.

    A copy to a GPU does not block, so the host can prepare a batch while the GPU works on the last.
    """
    if isinstance(array, Tensor):
        return array
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def load_arrays(model: nn.Module, arrays: Arrays, *, strict: bool = True) -> None:
    model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, strict)
