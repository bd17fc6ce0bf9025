"""An error in a tensor env's `compute_reward` is put down to the env, unless the GPU is at fault."""

import pytest
import torch

from hpcrl import InputError
from hpcrl.envs.tensor_goals import TensorRule


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (KeyError("distance"), InputError),
        (RuntimeError("The size of tensor a (2) must match the size of tensor b (3)"), InputError),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), RuntimeError),
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
    ],
)
def test_errors_are_sorted_by_their_cause_also_with_torch_2_6(error, raised, monkeypatch):
    monkeypatch.delattr(torch, "AcceleratorError", raising=False)

    def compute_reward(*_):
        raise error

    with pytest.raises(raised):
        TensorRule("compute_reward", compute_reward, "cpu").on_device(torch.zeros(2, 3), torch.zeros(2, 3))
