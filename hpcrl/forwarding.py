"""Keeps the module names of earlier releases working, in imports and in `python -m`.

Job scripts that are already in a queue hold some of these names, and so may users' own code.
"""

import importlib.abc
import importlib.machinery
import importlib.util
from typing import Any

MOVED = {
    "hpcrl.api": "hpcrl.client.api",
    "hpcrl.doctor": "hpcrl.client.doctor",
    "hpcrl.doctor.cluster": "hpcrl.client.doctor.cluster",
    "hpcrl.doctor.probes": "hpcrl.client.doctor.probes",
    "hpcrl.errors": "hpcrl.core.errors",
    "hpcrl.games.making": "hpcrl.games.factory",
    "hpcrl.launch": "hpcrl.platforms",
    "hpcrl.launch.slurm": "hpcrl.platforms.slurm",
    "hpcrl.launch.slurm.element": "hpcrl.platforms.slurm.array_task",
    "hpcrl.launch.slurm.keeper": "hpcrl.platforms.slurm.batch_job",
    "hpcrl.policy": "hpcrl.client.policy",
}
_SOURCE = """
import importlib, runpy
if __name__ == "__main__":
    runpy.run_module({0!r}, run_name="__main__", alter_sys=True)
else:
    __getattr__ = importlib.import_module({0!r}).__getattribute__
"""


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    """An import hook that serves each old name in `MOVED` as a stub that forwards to the new module."""

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None

    def is_package(self, name: str) -> bool:
        return any(other.startswith(f"{name}.") for other in MOVED)

    def get_source(self, name: str) -> str:
        return _SOURCE.format(MOVED[name])
