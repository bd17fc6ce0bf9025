"""When a result that is fetched from a GPU reaches its user."""

from types import SimpleNamespace

import pytest
import torch

from hpcrl.learning.transfers import Transfers


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_priorities_are_put_off_only_where_timing_may_matter(monkeypatch, is_deterministic):
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=list, synchronize=list))
    transfers, used = Transfers(torch.device("cuda"), is_deterministic=is_deterministic), []
    transfers.fetch(torch.tensor([1.0, 2.0]).as_subclass(OnGpu), used.extend)
    assert used == ([1, 2] if is_deterministic else [])
    transfers.finish()  # as a report does, at any time
    assert used == [1, 2]
