"""Distributed reinforcement learning on HPC clusters. The names below are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from hpcrl.errors import HpcrlError, InputError, RunError

if TYPE_CHECKING:
    from hpcrl.api import run, submit
    from hpcrl.launch.status import Status
    from hpcrl.policy import Policy, load_policy

__all__ = ["HpcrlError", "InputError", "Policy", "RunError", "Status", "load_policy", "run", "submit"]

# Imported on first use: login nodes must not pay for torch.
_HOMES = {
    "run": "api",
    "submit": "api",
    "Status": "launch.status",
    "Policy": "policy",
    "load_policy": "policy",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hpcrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hpcrl.{_HOMES[name]}"), name)
