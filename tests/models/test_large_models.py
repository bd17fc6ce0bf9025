"""A model with many weights starts quickly, and its job has memory for it."""

import re
from pathlib import Path

import pytest
import torch

from harness import PPO, in_process
from hpcrl.models.networks import init_weight


@pytest.mark.parametrize(("shape", "is_orthogonal"), [((64, 256), True), ((2100, 2200), False)])
def test_a_wide_layer_has_the_scale_of_an_orthogonal_one(shape, is_orthogonal):
    init_weight(weight := torch.empty(shape), 2.0)
    products = weight[:64] @ weight[:64].T
    assert products.diagonal().mean().item() == pytest.approx(4, rel=0.02)
    assert torch.allclose(products, 4 * torch.eye(64), atol=1e-4) == is_orthogonal


def test_the_job_and_the_elastic_collectors_ask_for_the_models_memory(monkeypatch):
    monkeypatch.setenv("PATH", "")  # without Slurm, which may be installed and not running
    # The actor and the critic have 25 million weights each, which is 191 MiB in all.
    Path("config.py").write_text(f"config = {PPO | dict(model=dict(hidden=[5000, 5000]))!r}")
    command = "submit", "config.py", "--dry-run", "--collector-partition", "cpu"
    checked, unchecked = (
        list(map(int, re.findall(r"--mem=(\d+)M", in_process(*command, *flags).stdout)))
        for flags in ([], ["--no-check"])
    )
    assert [a - b for a, b in zip(checked, unchecked, strict=True)] == [10 * 191, 3 * 191]
