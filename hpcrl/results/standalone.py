"""A policy as a file that needs torch and nothing of hpcrl."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.algos import Algorithm
from hpcrl.envs import Spec
from hpcrl.results.output import replacing


class _Standalone(nn.Module):
    """From a batch of observations to actions in the env's own range."""

    low: Tensor
    high: Tensor

    def __init__(self, algorithm: Algorithm, spec: Spec) -> None:
        super().__init__()
        self._algorithm = algorithm
        self._spec = spec
        self.model = algorithm.model.to(memory_format=torch.contiguous_format).requires_grad_(False)  # type: ignore[call-overload]
        for name, bounds in ("low", spec.actions.low), ("high", spec.actions.high):
            self.register_buffer(name, torch.from_numpy(np.array(bounds, float)).float())  # None becomes NaN

    def forward(self, observation: Any) -> Tensor:
        actions = self._spec.actions
        best = self._algorithm.best(
            observation if isinstance(observation, dict) else {"observation": observation}
        )
        if actions.choices:
            return best + actions.start
        scaled = torch.where(
            (self.low + self.high).isnan(), best, self.low + (best + 1) / 2 * (self.high - self.low)
        )
        return scaled.fmax(self.low).fmin(self.high).reshape(-1, *actions.shape)


def export_policy(algorithm: Algorithm, spec: Spec, path: Path) -> None:
    """`torch.export.load(path).module()` takes a tensor, or a dict of the leaves of an observation tree."""
    example = {
        name: torch.full((2, *field.shape), field.start, dtype=getattr(torch, field.dtype))
        for name, field in spec.fields.items()
    }
    batch = {0: torch.export.Dim.AUTO}
    inputs: Any = (
        (example, dict.fromkeys(example, batch))
        if "observation" not in example
        else (example["observation"], batch)
    )
    program = torch.export.export(
        _Standalone(copy.deepcopy(algorithm), spec), (inputs[0],), dynamic_shapes=(inputs[1],)
    )
    with replacing(path) as draft, draft.open("wb") as file:
        torch.export.save(program, file)
