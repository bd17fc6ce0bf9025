"""hpcrl runs distributed reinforcement learning on HPC clusters."""

import importlib
from typing import TYPE_CHECKING, Any

from hpcrl.core.errors import HpcrlError, InputError, RunError
from hpcrl.core.installation import explaining_missing

if TYPE_CHECKING:
    from hpcrl.callbacks.callback import Callback
    from hpcrl.client.api import metrics, resume, run, status, stop, submit, tune, wait
    from hpcrl.compat.rsl_rl import task_config
    from hpcrl.platforms.run_status import Status
    from hpcrl.results.policy import Policy, load_policy

    __version__: str

__all__ = [
    "Callback",
    "HpcrlError",
    "InputError",
    "Policy",
    "RunError",
    "Status",
    "load_policy",
    "metrics",
    "resume",
    "run",
    "status",
    "stop",
    "submit",
    "task_config",
    "tune",
    "wait",
]

# These are imported on first use, so that commands on a login node need not load torch.
_MODULES = {
    **dict.fromkeys(
        ["run", "submit", "tune", "resume", "status", "wait", "stop", "metrics", "Status"], "client.api"
    ),
    **dict.fromkeys(["Policy", "load_policy"], "results.policy"),
    "Callback": "callbacks.callback",
    "task_config": "compat.rsl_rl",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib import metadata  # which is slow to import

        try:
            return metadata.version("hpcrl")
        except metadata.PackageNotFoundError:  # a checkout that is only on the path
            return "0+unknown"
    if name not in _MODULES:
        raise AttributeError(f"module 'hpcrl' has no attribute {name!r}")
    with explaining_missing(f"hpcrl.{name}"):
        return getattr(importlib.import_module(f"hpcrl.{_MODULES[name]}"), name)
